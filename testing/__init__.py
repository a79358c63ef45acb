"""Data generators, launchers and local servers that both the tests and the benchmarks use. Not installed."""
