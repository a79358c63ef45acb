"""Turns input files into cleaned documents and token shards."""
