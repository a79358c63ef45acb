"""The training loop and its supervision. It is independent of any model or objective."""
