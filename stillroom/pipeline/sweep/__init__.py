"""`stillroom sweep`: trains a recipe with several combinations of values, and ranks them on validation data."""
