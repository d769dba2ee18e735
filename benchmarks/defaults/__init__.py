"""Random kernels that have no peer. Their default schedules are set against plain loops and against the tuner."""
