"""The recipe, the runner and the list of stages."""
