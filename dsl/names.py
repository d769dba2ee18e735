"""The names that the compiler makes up. Schedule files refer to them, so they must not change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator


class Names:
    """Names in use, in the order in which they were taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        """Take `wanted` or, if that is in use, the first of `wanted_2`, `wanted_3` and so on that is not."""
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 1
        return name

    def __iter__(self) -> Iterator[str]:
        return iter(self._repeats)
