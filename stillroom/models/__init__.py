"""Hugging Face transformers models, run on packed sequences without padding."""
