"""Running kernels on OpenCL devices. Importing this package imports pyopencl."""

import os
import tempfile

import platformdirs
import pyopencl

# For a group of two items PoCL 3 copies the code instead of looping, and that can abort the process around barriers.
os.environ.setdefault("POCL_FULL_REPLICATION_THRESHOLD", "1")

# pyopencl keeps a database in the user's cache folder, and fails to make any kernel if it cannot write there.
try:
    with tempfile.TemporaryFile(dir=platformdirs.user_cache_dir("pytools", ensure_exists=True), buffering=0) as probe:
        probe.write(bytes(2**16))
except OSError:
    pyopencl._PYOPENCL_NO_CACHE = True
