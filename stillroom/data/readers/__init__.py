"""Readers that turn files of every supported format into rows and documents. They do not import Ray."""
