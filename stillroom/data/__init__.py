"""File readers, cleaning and redaction."""
