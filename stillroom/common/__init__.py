"""Storage, locks, errors and the settings base class."""
