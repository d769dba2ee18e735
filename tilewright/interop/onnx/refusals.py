"""Why a model is refused, in a few lines however large it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewright.dsl.errors import Error

CUT_ADVICE = (
    "To run a part of the model without these nodes, cut it out: tw.from_onnx(model, inputs=[...], outputs=[...])"
)
_MOST_CAUSES = 6
_MOST_NAMED = 3  # with more operators than this for one cause, they are only counted


class Refusals:
    def __init__(self) -> None:
        self._names: dict[str, dict[str, list[str]]] = {}  # by cause, then by operator

    def __bool__(self) -> bool:
        return bool(self._names)

    def add(self, what: str, name: str, cause: str) -> None:
        self._names.setdefault(cause, {}).setdefault(what, []).append(name)

    @contextlib.contextmanager
    def noting(self, what: str, name: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.add(what, name, error.message)

    def lines(self) -> list[str]:
        causes = list(self._names.items())
        lines = []
        for cause, groups in causes[:_MOST_CAUSES]:
            named = len(groups) <= _MOST_NAMED
            lines.append(f"{', '.join(_counted(what, names, named) for what, names in groups.items())}: {cause}")
        rest: dict[str, list[str]] = {}
        for _, groups in causes[_MOST_CAUSES:]:
            for what, names in groups.items():
                rest.setdefault(what, []).extend(names)
        if rest:
            lines.append(f"{', '.join(_counted(what, names, False) for what, names in rest.items())}: other causes")
        return lines


def _counted(what: str, names: list[str], named: bool) -> str:
    if not named:
        return f"{what} ({len(names)})"
    return f"{what} {names[0]!r}" if len(names) == 1 else f"{what} ({len(names)}, from {names[0]!r} on)"
