"""Removes markup, mail boilerplate and personal data from text. Imports no torch, Ray or transformers."""
