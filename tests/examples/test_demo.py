import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, need


@pytest.mark.slow
def test_the_demo_enlarges_the_users_picture(tmp_path):
    need(importlib.util.find_spec("PIL"), "Pillow is not installed")
    from PIL import Image

    picture = Image.fromarray(np.random.default_rng(0).integers(64, 192, (30, 40, 3), np.uint8))
    picture.save(tmp_path / "mon image.png")
    command = [sys.executable, ROOT / "examples/demo.py", "mon image.png", "--budget", "3"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    got, want = Image.open(tmp_path / "demo-output/upscaled.png"), picture.resize((80, 60), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(np.asarray(got, int)[4:-4, 4:-4], np.asarray(want, int)[4:-4, 4:-4], atol=1)
