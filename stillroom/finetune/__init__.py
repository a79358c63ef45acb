"""The fine-tuning objective and its batches."""
