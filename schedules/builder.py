"""`tw.Schedule`: the directives of a schedule file, as chained calls."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.schedules import shorthand
from tilewright.schedules.directives import Directive, StageDirectives
from tilewright.schedules.file import Entry, directive_keys, format_schedule, make_directive
from tilewright.schedules.toml_text import convert


class Schedule:
    """Directives for the stages of one op. Each call adds to the stage last named, at first `out`.

    Options are the keys of the same directive in a file. `op` is needed only to save the schedule.
    """

    def __init__(self, op: Any = None) -> None:
        self._op = _name_of(op)
        self._stages: dict[str, tuple[Directive, ...]] = {}
        self._stage = "out"

    def stage(self, name: str) -> Schedule:
        """The same schedule, with later calls going to the stage `name`."""
        view = Schedule(self._op)
        view._stages, view._stage = self._stages, convert(name, str, "the name of a stage", user_line())
        self._stages.setdefault(name, ())
        return view

    def _add(self, name: str, subject: Any, /, **options: Any) -> Schedule:
        known = shorthand.OPTIONS if name in shorthand.SHORTHANDS else list(directive_keys(name))[1:]
        for key in options.keys() - known:
            raise Error(f"{name} has no option {key!r}. {suggest(key, known)}", user_line())
        values = {name: subject, **options}
        if shorthand.is_shorthand(name, options):
            added = shorthand.expand(name, values, user_line())
        else:
            added = (make_directive(name, values, user_line()),)
        self._stages[self._stage] = self._stages.get(self._stage, ()) + added
        return self

    def split(self, loop: str, by: int, **options: Any) -> Schedule:
        """Make `loop` an outer loop around one of `by` iterations. Options: `into`, `tail`."""
        return self._add("split", loop, by=by, **options)

    def fuse(self, *loops: str | Sequence[str], **options: Any) -> Schedule:
        """Make one loop of several, given outermost first. Option: `into`."""
        return self._add("fuse", loops[0] if len(loops) == 1 else loops, **options)

    def reorder(self, *loops: str | Sequence[str]) -> Schedule:
        """Nest `loops` in this order, from the outside in."""
        return self._add("reorder", loops[0] if len(loops) == 1 else loops)

    def tile(self, *loops: str | int | Sequence[str] | Sequence[int], **options: Any) -> Schedule:
        """Split `loops`, given outermost first, and nest all the outer loops around all the inner ones.

        The sizes follow the loops, as in `tile("i", "j", 8, 32)`, or are the option `by`. Others: `into`, `tail`.
        """
        given = [each for part in loops for each in (part if isinstance(part, list | tuple) else [part])]
        names = list(itertools.takewhile(lambda each: isinstance(each, str), given))
        if sizes := given[len(names) :]:
            if "by" in options:
                raise Error("tile takes its sizes after the loops or as `by`, but not both", user_line())
            options["by"] = sizes
        return self._add("tile", names[0] if len(names) == 1 else names, **options)

    def unroll(self, loop: str, by: int | None = None, **options: Any) -> Schedule:
        """Write out every iteration of `loop` or, with `by`, that many at a time. Options then: `into`, `tail`."""
        return self._add("unroll", loop, **_factor(by), **options)

    def vectorize(self, loop: str, by: int | None = None, **options: Any) -> Schedule:
        """Make `loop` one vector or, with `by`, vectors of that many lanes. Options then: `into`, `tail`."""
        return self._add("vectorize", loop, **_factor(by), **options)

    def parallel(self, loop: str, by: int | None = None, **options: Any) -> Schedule:
        """Spread `loop` over threads or, with `by`, tasks of that many iterations. Options then: `into`, `tail`."""
        return self._add("parallel", loop, **_factor(by), **options)

    def bind(self, loop: str, to: str, **options: Any) -> Schedule:
        """Spread `loop` over OpenCL work-groups (`to="group"`) or work-items (`to="item"`)."""
        return self._add("bind", loop, to=to, **options)

    def inline(self, enabled: bool = True) -> Schedule:
        """Compute the stage wherever it is read or, with False, keep it as a whole tensor."""
        return self._add("inline", enabled)

    def innermost(self, dimension: str) -> Schedule:
        """Store this intermediate with `dimension`, named by its axis, last in memory."""
        return self._add("innermost", dimension)

    def compute_at(self, place: str, **options: Any) -> Schedule:
        """Compute what is needed of the stage inside `place`, a consumer's loop written as "stage.loop"."""
        return self._add("compute_at", place, **options)

    def store_at(self, place: str) -> Schedule:
        """Keep a sliding window of the stage at `place`, which lies just around the loop of its `compute_at`."""
        return self._add("store_at", place)

    def pack(self, tensor: str, **options: Any) -> Schedule:
        """Read `tensor` through a copy. Options: `at`, `layout`, `last`, `narrow`, `whole`, `image`."""
        return self._add("pack", tensor, **options)

    def accumulate(self, loop: str, **options: Any) -> Schedule:
        """Gather the terms from `loop` inward in fresh accumulators."""
        return self._add("accumulate", loop, **options)

    def split_reduction(self, axis: str, parts: int, **options: Any) -> Schedule:
        """Compute `parts` partial results along `axis` in a stage of their own."""
        return self._add("split_reduction", axis, parts=parts, **options)

    def winograd(self, *tile: int, **options: Any) -> Schedule:
        """Use fewer products, with a `tile` size for each sliding window. Options: `rows`, `panel`."""
        return self._add("winograd", tile, **options)

    def fuse_reductions(self, enabled: bool = True) -> Schedule:
        """Run the stage's reductions over the same extents in one pass."""
        return self._add("fuse_reductions", enabled)

    def hoist_reductions(self, enabled: bool = True) -> Schedule:
        """Make the stage's other long reductions stages of their own."""
        return self._add("hoist_reductions", enabled)

    def narrow_weights(self, enabled: bool = True) -> Schedule:
        """Unpack a float product's weights inside it, rather than in stages before it."""
        return self._add("narrow_weights", enabled)

    def skip_masked(self, enabled: bool = True) -> Schedule:
        """Leave out the terms that a mask of -inf on positions makes neutral."""
        return self._add("skip_masked", enabled)

    def fuse_chain(self, enabled: bool = True) -> Schedule:
        """Take in the scores that a factor of this product is made from, and the reductions along their rows."""
        return self._add("fuse_chain", enabled)

    def inline_lookups(self, enabled: bool = True) -> Schedule:
        """Let consumers that look up only a few elements of the stage compute those themselves."""
        return self._add("inline_lookups", enabled)

    def dot_product(self, axis: str) -> Schedule:
        """Take several terms of an integer sum of products at a time, along `axis`."""
        return self._add("dot_product", axis)

    def partition(self, loop: str, **options: Any) -> Schedule:
        """Run the interior of `loop` without the checks that its borders need."""
        return self._add("partition", loop, **options)

    def prefetch(self, tensor: str, at: str, **options: Any) -> Schedule:
        """Ask for what a later step of `at` touches in `tensor`. Options: `distance`, `ahead`, `spread`."""
        return self._add("prefetch", tensor, at=at, **options)

    def share(self, tensor: str, at: str, **options: Any) -> Schedule:
        """Stage `tensor` in a work-group's local memory. Options: `layout`, `pad`, `double`, `buffers`."""
        return self._add("share", tensor, at=at, **options)

    def reduce_across(self, loop: str, **options: Any) -> Schedule:
        """Spread the reduction loop `loop` over work-items, and combine their totals."""
        return self._add("reduce_across", loop, **options)

    def atomic(self, enabled: bool = True) -> Schedule:
        """Update a scatter's targets atomically, so that all of its loops can be bound."""
        return self._add("atomic", enabled)

    def tensor_cores(self, at: str, **options: Any) -> Schedule:
        """Multiply the operands shared at `at` on NVIDIA's tensor cores. Option: `warps`."""
        return self._add("tensor_cores", at, **options)

    def tile_chain(self, at: str, **options: Any) -> Schedule:
        """Take a fused chain through a tile of its keys in each iteration of `at`. Option: `buffers`."""
        return self._add("tile_chain", at, **options)

    def save(self, path: str | os.PathLike[str], op: Any = None) -> None:
        """Write the schedule as the entry for `op` (an op or its name), keeping the rest of the file."""
        from tilewright.schedules.update import write_entry

        name = _name_of(op) or self._op
        if not name:
            raise Error("a schedule file names the op of each entry: call save(path, op)", user_line())
        write_entry(path, Entry(name, self._stages))

    def __copy__(self) -> Schedule:
        """Directives that are added to the copy leave the original alone."""
        twin = Schedule(self._op)
        twin._stages, twin._stage = dict(self._stages), self._stage
        return twin

    def __str__(self) -> str:
        return format_schedule(self._op or "op", self._stages)

    def __repr__(self) -> str:
        return f"<tilewright schedule of the stages {list(self._stages)}>"


def _factor(by: int | None) -> dict[str, int]:
    return {} if by is None else {"by": by}


def _name_of(op: Any) -> str:
    return op if isinstance(op, str) else getattr(op, "__name__", "")


def directives_of(schedule: Schedule) -> StageDirectives:
    return dict(schedule._stages)
