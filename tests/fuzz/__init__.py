"""Random ops under random schedules, checked against the NumPy evaluator. `python -m tests.fuzz --help` runs many."""
