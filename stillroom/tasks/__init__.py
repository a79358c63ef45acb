"""Task types: their examples, validation, heads, losses and metrics."""
