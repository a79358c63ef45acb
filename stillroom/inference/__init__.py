"""The predictor and its backends. Running a local bundle needs no torch, transformers or Ray."""
