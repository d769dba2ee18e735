"""Schedule files for the tests."""

from tilewright.schedules import directives as d

BLUR = """\
version = 1

[[schedule]]  # mine
op = "blur"
stages.out = [
  { split = "i", by = 32, into = ["strip", "row"] },  # { not = "a table" }
  { split = "j", by = 8, into = ["column", "lane"], tail = "shift" },
  { parallel = "strip" },
]
stages."inner.rows" = [{ compute_at = "out.strip" }]
"""
STAGES = {
    "out": (d.Split("i", 32, ("strip", "row")), d.Split("j", 8, ("column", "lane"), "shift"), d.Parallel("strip")),
    "inner.rows": (d.ComputeAt("out.strip"),),
}


def write(tmp_path, text):
    path = tmp_path / "mes réglages.toml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path
