"""An installed copy does the main job away from the checkout: declare, tune from the command line, load, run."""

import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest

from tests.support import ROOT, need

pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheel(folder):
    run("git", "clone", "--quiet", ROOT, folder / "clone", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", folder / "clone", cwd=folder)
    (wheel,) = folder.glob("*.whl")
    assert all(name.startswith("tilewright") for name in zipfile.ZipFile(wheel).namelist())
    return wheel


@pytest.mark.parametrize("source", [from_wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_installed_copy_does_the_main_job(source, tmp_path):
    need(shutil.which("git") and (ROOT / ".git").exists(), "this is not a git checkout")
    site = tmp_path / "site"
    run(
        sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source(tmp_path), cwd=tmp_path
    )
    shipped = {path.name for path in (ROOT / "schedules").glob("*.toml")}
    assert {path.name for path in (site / "tilewright" / "schedules").glob("*.toml")} == shipped
    (tmp_path / "mine.py").write_text(
        textwrap.dedent("""
            import tilewright as tw

            @tw.op
            def spread(x, w, *, stride):
                (ci, length), (_, co, k) = x.shape, w.shape
                return tw.scatter(
                    (co, (length - 1) * stride + k),
                    over=(ci, length, co, k),
                    at=lambda i, p, o, t: (o, p * stride + t),
                    value=lambda i, p, o, t: x[i, p] * w[i, o, t],
                )
        """)
    )
    job = ["mine.py:spread", "--arg", "x=8x100", "--arg", "w=8x6x4", "--set", "stride=2"]
    use = textwrap.dedent(f"""
        import numpy as np, tilewright as tw, mine
        assert tw.__file__.startswith({str(site)!r}), tw.__file__
        x, w = np.random.rand(8, 100).astype("float32"), np.random.rand(8, 6, 4).astype("float32")
        np.testing.assert_allclose(tw.load("k.twk")(x, w), mine.spread.reference(x, w, stride=2), rtol=1e-5)
    """)
    for command in (
        [site / "bin" / "tilewright", "tune", *job, "--budget", "4", "--output", "mine.toml"],
        [site / "bin" / "tilewright", "build", *job, "--schedule", "mine.toml", "--output", "k.twk"],
        ["-c", use],
    ):
        run(sys.executable, *command, cwd=tmp_path, PYTHONPATH=str(site))
