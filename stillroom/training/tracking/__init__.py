"""Reports training progress to Weights & Biases and the terminal."""
