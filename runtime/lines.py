"""Where stages were written. This is kept apart from code and digests, so that moving an op changes neither."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence


def _is_line(place: str) -> bool:
    """As opposed to a node of a model."""
    return re.search(r":\d+$", place) is not None


def without_folder(place: str) -> str:
    return os.path.basename(place) if _is_line(place) else place


def place_of(stage: str, fused: Sequence[str], lines: Mapping[str, str]) -> str:
    """Its own line. The stage of a model goes by all the nodes that it computes, since none is more its own."""
    own = lines.get(stage, "")
    return own if _is_line(own) else " + ".join(dict.fromkeys(lines[name] for name in (*fused, stage) if name in lines))


def with_lines(axes: str, lines: Mapping[str, str]) -> str:
    """The text of `source("axes")`, with a last line for each stage that says where it was written."""
    result = []
    for stage in re.split(r"^(?=stage )", axes, flags=re.MULTILINE):
        name = re.match(r"stage (.*?)( \((scatter|scan).*\))?$", stage, re.MULTILINE)
        result += [stage, f"    written at: {lines[name[1]]}\n" if name and name[1] in lines else ""]
    return "".join(result)
