"""`stillroom labels`: which texts to label next, and which labels to check."""
