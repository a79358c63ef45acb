"""Measures and compares the models of a run, and renders the report."""
