"""Resumable `stillroom predict`: the inputs are split into parts, and each part becomes one output file."""
