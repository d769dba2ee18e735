"""Running the generated OpenCL C through CUDA, as the PTX that NVIDIA's OpenCL compiler makes of it."""
