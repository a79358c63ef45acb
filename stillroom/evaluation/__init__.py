"""`stillroom evaluate`: scores one model on a file, or compares two."""
