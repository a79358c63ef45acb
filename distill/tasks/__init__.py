"""Distillation of a fine-tuned model."""
