"""`stillroom publish`: uploads a model or a bundle, with its card, to the Hugging Face Hub or to W&B."""
