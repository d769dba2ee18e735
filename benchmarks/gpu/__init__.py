"""The benchmarks on a GPU: the layers, half precision and whole networks, and users' kernels."""
