"""Whether an entry of a schedule file is for a call, and how surely."""

from __future__ import annotations

import enum
import re

from tilewright.dsl import digest
from tilewright.dsl.cached import cached_property
from tilewright.dsl.digest_1 import digest_1
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Constant, Program, topological
from tilewright.runtime.targets import OpenClTarget, Target
from tilewright.schedules.file import Entry, Match


class Fit(enum.IntEnum):
    """Greater is better. The first two are not used."""

    NONE = enum.auto()
    CHANGED = enum.auto()  # the same call of an op that its author has edited since
    REWRITTEN = enum.auto()  # the same call, tuned by a release in which our part of the op was written otherwise
    RENAMED = enum.auto()  # the same work, but stages or axes have other names
    EXACT = enum.auto()


def format_spec(described: Spec) -> str:
    """As the command line takes it."""
    has_words = any(isinstance(size, str) and (len(size) > 1 or size == "x") for size in described.shape)
    shape = ("," if has_words else "x").join(map(str, described.shape)) or "()"
    quantisation = f":{described.scale}:{described.zero_point}" if isinstance(described.scale, float) else ""
    return f"{shape}:{described.dtype.name}{quantisation}"


class Call:
    """A compilation, as entries describe one. A direct call looks each time, so each part waits until it is needed."""

    def __init__(self, program: Program, target: Target, precision: str) -> None:
        self.program, self.target, self.precision = program, target, precision

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        inputs = zip(self.program.inputs, self.program.input_specs, strict=True)
        return tuple(f"{array.name}={format_spec(described)}" for array, described in inputs)

    @cached_property
    def constants(self) -> tuple[str, ...]:
        constants = [array for array in topological(self.program.outputs) if isinstance(array, Constant)]
        return tuple(f"{array.name}={format_spec(Spec(array.shape, array.dtype))}" for array in constants)

    @cached_property
    def _attributes(self) -> dict[str, str]:
        given = {key: value for key, value in self.program.attributes.items() if value is not None}
        return {key: re.sub(r" at 0x[0-9a-f]+", "", f"{key}={value!r}") for key, value in given.items()}

    @cached_property
    def _digest(self) -> digest.Digest:
        return digest.digest(self.program)

    @cached_property
    def _digest_1(self) -> str:
        return digest_1(self.program)

    @property
    def match(self) -> Match:
        """What the tuner writes."""
        attributes = ", ".join(self._attributes.values())
        return Match(self.target.family, self.precision, self.inputs, self.constants, attributes, str(self._digest))

    def _has_attributes(self, text: str) -> bool:
        """An attribute that `text` lacks may have been added to the op since, and must be at its default."""
        defaulted = self.program.provenance.defaulted
        spelled = [each for key, each in self._attributes.items() if key not in defaulted or f" {key}=" in f" {text}"]
        return text == ", ".join(spelled)

    def _is_same_call(self, entry: Entry) -> bool:
        """Constants that the op makes for itself belong to its definition."""

        def passed(constants: tuple[str, ...]) -> set[str]:
            return {each for each in constants if each.partition("=")[0] in self.program.provenance.tensors}

        given = entry.match
        if entry.op != self.program.name or given.inputs != self.inputs:
            return False
        return passed(given.constants) == passed(self.constants) and self._has_attributes(given.attributes)

    def _fit_of_tuned(self, entry: Entry) -> Fit:
        stored = digest.Digest.parse(entry.match.structure)
        if stored.version == 1 and stored.work == self._digest_1:
            return Fit.EXACT
        if stored.version > 1 and stored.work == self._digest.work:
            return Fit.EXACT if stored.names == self._digest.names else Fit.RENAMED
        if not self._is_same_call(entry):
            return Fit.NONE
        is_ours_to_rewrite = self.program.provenance.author != "user"
        return Fit.REWRITTEN if is_ours_to_rewrite and stored.version < digest.VERSION else Fit.CHANGED

    def fit(self, entry: Entry) -> Fit:
        given, target = entry.match, self.target
        kinds = ["opencl", target.name.partition(":")[0]] if isinstance(target, OpenClTarget) else ["cpu"]
        if given.target not in ("", *kinds, target.family, target.name.lower()):
            return Fit.NONE
        if given.precision not in ("", self.precision):
            return Fit.NONE
        if given.structure:
            return self._fit_of_tuned(entry)
        tensors_fit = set(given.inputs) <= set(self.inputs) and set(given.constants) <= set(self.constants)
        attributes_fit = not given.attributes or self._has_attributes(given.attributes)
        return Fit.EXACT if entry.op == self.program.name and tensors_fit and attributes_fit else Fit.NONE
