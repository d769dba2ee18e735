"""The manual's Python blocks run, and its links lead somewhere."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, request):
    code = "\n".join(python_blocks(page))
    for package in {"torch", "onnx"} & set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)):
        need(importlib.util.find_spec(package), f"{package} is not installed")
    if re.search(r'"opencl"|to_device', code):
        request.getfixturevalue("opencl")
    script = tmp_path / "page.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}", "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = [link for link in re.findall(r"\]\(([^)#\s]+)", prose) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []
