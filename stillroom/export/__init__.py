"""Exports a model directory as an ONNX bundle."""
