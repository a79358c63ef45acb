"""Shows the tokens, predictions, attention and word senses of a model."""
