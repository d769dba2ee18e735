"""Kernels as users first write them, untuned, each beside its peers. Each set is a module with a list `TASKS`."""
