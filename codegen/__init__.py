"""From stages and a schedule to one loop IR, and from there to LLVM IR or OpenCL C."""
