"""Build once, load anywhere: an application needs the kernel file, and neither the op nor the compiler.

Run without arguments, this builds the file and then starts itself as the application. For C, see c_app/.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw


def build(path):
    taps = np.float32([0.25, 0.75, 0.75, 0.25])
    bilinear = tw.const(np.tile(np.outer(taps, taps), (3, 1, 1, 1)))  # goes into the file
    frames = tw.spec((1, 3, "H", "W"))
    tw.compile(tw.ops.deconv2d, frames, bilinear, stride=2, padding=1, groups=3).save(path)


def application(path):
    upscale = tw.load(path)
    print(upscale.inputs, "->", upscale.outputs, "with stride", upscale.attributes["stride"])
    screen = np.empty((1, 3, 360, 640), np.float32)
    for brightness in (0.25, 0.5, 1.0):
        upscale(np.full((1, 3, 180, 320), brightness, np.float32), out=screen)
        assert (screen[..., 1:-1, 1:-1] == brightness).all()
    assert "tilewright.codegen" not in sys.modules


if __name__ == "__main__":
    if len(sys.argv) > 1:
        application(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder) / "upscale.twk")
            subprocess.run([sys.executable, __file__, Path(folder) / "upscale.twk"], check=True)
