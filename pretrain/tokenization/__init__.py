"""Train a tokenizer, or extend one."""
