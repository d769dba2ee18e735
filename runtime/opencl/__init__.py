"""Running kernels on OpenCL devices. Importing a module of this package imports pyopencl."""
