"""Serves a bundle over HTTP. This package does not import torch, transformers or Ray."""
