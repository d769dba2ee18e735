"""Let the tuner search for a schedule, and keep it in a file."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright import ops

if __name__ == "__main__":  # candidates run in other processes
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 32, 28, 28), dtype=np.float32)
    w = tw.const(rng.standard_normal((32, 16, 4, 4), dtype=np.float32))  # constants are packed when compiling
    attributes = {"stride": 2, "padding": 1, "activation": "relu"}

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "mine.toml"
        tw.tune(ops.deconv2d, x, w, budget=8, options={"output": file}, **attributes)
        print(file.read_text())
        kernels = {
            "default": tw.compile(ops.deconv2d, x, w, **attributes),
            "tuned": tw.compile(ops.deconv2d, x, w, schedule=file, **attributes),
        }

    want = ops.deconv2d.reference(x, w, **attributes)
    for name, kernel in kernels.items():
        y = kernel(x)
        np.testing.assert_allclose(y, want, atol=1e-3)
        seconds = min(timeit.repeat(lambda kernel=kernel, y=y: kernel(x, out=y), number=1, repeat=200))
        print(f"{name}: {seconds * 1e6:.0f} us")
