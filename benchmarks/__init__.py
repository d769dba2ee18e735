"""Tilewright beside the libraries that it is meant to replace. Run `python -m benchmarks --help`."""
