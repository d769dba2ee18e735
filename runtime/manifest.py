"""Artifacts as JSON and blobs: the contents of a kernel file of format version 1.

Files outlive this code, so every key is spelled out here and none follows the name of a field. Indices and conditions
share subexpressions; they are stored once, in a table of nodes that refer to earlier ones by position.

A file lists the features that it needs, so that a reader which lacks one can tell a newer file from a damaged one.
Whatever an earlier reader would misread or ignore to its harm must be named in `FEATURES`, and noted by the encoder.
"""

from __future__ import annotations

import hashlib
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dsl import conditions, index
from tilewright.dsl.dtypes import DTYPES
from tilewright.dsl.index import Atom, Cond, Index, Var
from tilewright.dsl.spec import Quantisation, Spec, extents
from tilewright.runtime.artifact import (
    FRAME_VERSION,
    OLDEST_FRAME,
    Artifact,
    CpuCode,
    CudaCode,
    InPlace,
    Launch,
    OpenClCode,
    Signature,
    StepNote,
)
from tilewright.runtime.lines import without_folder
from tilewright.runtime.memory import HostArray
from tilewright.runtime.targets import CpuTarget, CudaTarget, OpenClTarget

_NODES: dict[str, tuple[type, Callable[..., Any]]] = {
    "div": (index.Div, operator.floordiv),
    "mod": (index.Mod, operator.mod),
    "min": (index.Min, index.minimum),
    "max": (index.Max, index.maximum),
    "product": (index.Product, lambda *factors: index.product(factors)),
    "choice": (index.Choice, index.choice),
    ">=0": (conditions.NonNegative, conditions.non_negative),
    "==0": (conditions.IsZero, conditions.is_zero),
    "!=0": (conditions.NonZero, lambda value: conditions.negate(conditions.is_zero(value))),
    "all": (conditions.AllOf, lambda *parts: conditions.all_of(parts)),
    "any": (conditions.AnyOf, lambda *parts: conditions.any_of(parts)),
}
_NODE_NAMES = {kind: name for name, (kind, _) in _NODES.items()}
_ANY_TEXT = "surrogatepass"  # a name made from a file name that is not UTF-8 holds lone surrogates
_CPU_KEYS = "name family triple cpu features vector_bytes vector_registers l1_bytes l2_bytes"
_OPENCL_KEYS = (
    "name family device driver is_gpu compute_units max_group_size local_bytes max_allocation_bytes has_fp64 "
    "max_image_size nvidia_capability"
)
_PROBED_KEYS = ("large_local_bytes", "has_async_copies", "has_wgmma")  # which earlier files lack
FEATURES = frozenset(
    ["code:cpu", "cpu:parts", "code:opencl", "code:cuda", "opencl:images", "opencl:check_values", "call:in_place"]
    + ["opencl:hopper"]
    + [f"frame:{version}" for version in range(1, FRAME_VERSION + 1)]
    + [f"node:{name}" for name in ("size", "sum", *_NODES)]
    + [f"dtype:{name}" for name in DTYPES]
)


def _encode_value(value: Any) -> Any:
    """An attribute. JSON's lists stand for tuples; what is not plain data is kept as its text, for information."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, list):
        return {"list": _encode_value(tuple(value))}
    if isinstance(value, Mapping):
        return {"dict": _encode_value(tuple(value.items()))}
    return getattr(value, "__name__", None) or str(value)


def _decode_value(value: Any) -> Any:
    if isinstance(value, dict):
        return list(_decode_value(value["list"])) if "list" in value else dict(_decode_value(value["dict"]))
    return tuple(map(_decode_value, value)) if isinstance(value, list) else value


class Encoder:
    def __init__(self) -> None:
        self.nodes: list[list[Any]] = []
        self.blobs: list[memoryview] = []  # of the constants themselves, which may be large
        self._numbers: dict[bytes, int] = {}  # by digest, so that equal blobs are stored once
        self.needs: set[str] = set()
        self._positions: dict[Index | Atom | Cond, int] = {}

    def _blob(self, data: bytes | memoryview) -> int:
        number = self._numbers.setdefault(hashlib.sha256(data).digest(), len(self.blobs))
        if number == len(self.blobs):
            self.blobs.append(memoryview(data))
        return number

    def _needed(self, kind: str, name: str) -> str:
        self.needs.add(f"{kind}:{name}")
        return name

    def _compressed(self, data: bytes | str) -> int:
        return self._blob(zlib.compress(data.encode(errors=_ANY_TEXT) if isinstance(data, str) else data, 1))

    def _node(self, node: Index | Atom | Cond) -> int:
        if node not in self._positions:
            entry: list[Any]
            if isinstance(node, Var):
                entry = ["size", node.name]
            elif isinstance(node, Index):
                entry = ["sum", node.offset, *([self._node(atom), k] for atom, k in node.terms)]
            elif isinstance(node, conditions.Comparison):
                entry = [_NODE_NAMES[type(node)], self._node(node.index)]
            else:
                assert isinstance(node, Atom | conditions.Junction)
                entry = [_NODE_NAMES[type(node)], *map(self._node, node.parts)]
            self._needed("node", entry[0])
            self._positions[node] = len(self.nodes)
            self.nodes.append(entry)
        return self._positions[node]

    def _tensors(self, names: Sequence[str], specs: Sequence[Spec]) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "shape": [self._node(extent) for extent in extents(described)],
                "dtype": self._needed("dtype", described.dtype.name),
                "quantisation": _encode_value((described.scale, described.zero_point, described.axis)),
            }
            for name, described in zip(names, specs, strict=True)
        ]

    def _code(self, code: CpuCode | OpenClCode) -> dict[str, Any]:
        if isinstance(code, CpuCode):
            target = {key: getattr(code.target, key) for key in _CPU_KEYS.split()}
            self._needed("frame", str(OLDEST_FRAME))
            if code.parts:
                self._needed("cpu", "parts")
            return {
                "kind": self._needed("code", "cpu"),
                "target": target | {"features": sorted(code.target.features)},
                "strided": code.strided,
                "object": self._blob(code.object_code),
                "parts": {symbol: self._blob(part) for symbol, part in code.parts.items()},
                "shared_scratch": self._node(code.shared_scratch),
                "worker_scratch": self._node(code.worker_scratch),
                "llvm_text" if isinstance(code.llvm_ir, str) else "llvm_bitcode": self._compressed(code.llvm_ir),
            }
        if code.images:
            self._needed("opencl", "images")
        if code.needs_hopper:
            self._needed("opencl", "hopper")
        return {
            "kind": self._needed("code", "cuda" if isinstance(code, CudaCode) else "opencl"),
            **({"ptx": self._compressed(code.ptx)} if isinstance(code, CudaCode) else {}),
            "target": {key: getattr(code.target, key) for key in (*_OPENCL_KEYS.split(), *_PROBED_KEYS)},
            "source": self._compressed(code.source),
            "launches": [
                [launch.kernel, launch.buffers, launch.checks, self._node(launch.groups), launch.group_size]
                for launch in code.launches
            ],
            "temporaries": [self._node(size) for size in code.temporaries],
            "images": sorted(code.images),
            "narrow_kernels": code.narrow_kernels,
            "reach": [self._node(bound) for bound in code.reach],
        }

    def _constant(self, data: HostArray) -> dict[str, Any]:
        little_endian = data.astype(data.dtype.newbyteorder("<"), copy=False)
        dtype = self._needed("dtype", data.dtype.name)
        return {"dtype": dtype, "shape": data.shape, "data": self._blob(little_endian.ravel().view(np.uint8).data)}

    def _step(self, step: StepNote) -> dict[str, Any]:
        return {
            "stage": step.stage,
            "origin": step.origin,
            "fused": step.fused,
            "operations": None if step.operations is None else self._node(step.operations),
            "traffic": self._node(step.traffic),
        }

    def artifact(self, artifact: Artifact) -> dict[str, Any]:
        signature = artifact.signature
        if any(artifact.value_dtypes) and not isinstance(artifact.code, CpuCode):
            self._needed("opencl", "check_values")
        if artifact.in_place:
            self._needed("call", "in_place")
        return {
            "name": signature.name,
            "inputs": self._tensors(signature.input_names, signature.inputs),
            "outputs": self._tensors(signature.output_names, signature.outputs),
            "returns_tuple": signature.returns_tuple,
            "sizes": [var.name for var in signature.sizes],
            "requirements": [[self._node(cond), message] for cond, message in signature.requirements],
            "attributes": {name: _encode_value(value) for name, value in signature.attributes.items()},
            "code": self._code(artifact.code),
            "constants": [self._constant(data) for data in artifact.constants],
            "failures": artifact.failures,
            "value_dtypes": artifact.value_dtypes,
            "schedule": artifact.schedule,
            "schedule_origin": artifact.schedule_origin,
            "sources": {kind: self._compressed(text) for kind, text in artifact.sources.items()},
            "in_place": [[each.input, each.output, each.copy] for each in artifact.in_place],
            "steps": artifact.steps and [self._step(step) for step in artifact.steps],
            "lines": {name: without_folder(place) for name, place in artifact.lines.items()},
        }


class Decoder:
    def __init__(self, nodes: Sequence[Sequence[Any]], blobs: Sequence[HostArray]) -> None:
        self._blobs = blobs
        self._nodes: list[Any] = []
        for kind, *fields in nodes:
            if kind == "size":
                self._nodes.append(index.size_var(*fields).index)
            elif kind == "sum":
                self._nodes.append(sum((self._nodes[n] * k for n, k in fields[1:]), index.as_index(fields[0])))
            else:
                self._nodes.append(_NODES[kind][1](*(self._nodes[n] for n in fields)))

    def _expanded(self, blob: int) -> bytes:
        return zlib.decompress(self._blobs[blob].data)

    def _text(self, blob: int) -> str:
        return self._expanded(blob).decode(errors=_ANY_TEXT)

    def _spec(self, entry: Mapping[str, Any]) -> Spec:
        shape = tuple(self._nodes[n] for n in entry["shape"])
        return Spec(shape, DTYPES[entry["dtype"]], Quantisation(*_decode_value(entry["quantisation"])))

    def _code(self, entry: Mapping[str, Any]) -> CpuCode | OpenClCode:
        keys = _CPU_KEYS if entry["kind"] == "cpu" else _OPENCL_KEYS
        target: Any = {key: entry["target"][key] for key in keys.split()}  # a later release may say more
        if entry["kind"] == "cpu":
            return CpuCode(
                CpuTarget(**target | {"features": frozenset(target["features"])}),
                entry["strided"],
                self._blobs[entry["object"]].tobytes(),
                self._nodes[entry["shared_scratch"]],
                self._nodes[entry["worker_scratch"]],
                self._text(entry["llvm_text"]) if "llvm_text" in entry else self._expanded(entry["llvm_bitcode"]),
                {symbol: self._blobs[blob].tobytes() for symbol, blob in entry.get("parts", {}).items()},
            )
        kind = CudaTarget if entry["kind"] == "cuda" else OpenClTarget
        target |= {key: entry["target"][key] for key in _PROBED_KEYS if key in entry["target"]}
        code = OpenClCode(
            kind(**target | {"max_image_size": tuple(target["max_image_size"])}),
            self._text(entry["source"]),
            tuple(
                Launch(kernel, tuple(buffers), checks, self._nodes[groups], group_size)
                for kernel, buffers, checks, groups, group_size in entry["launches"]
            ),
            tuple(self._nodes[n] for n in entry["temporaries"]),
            frozenset(entry["images"]),
            tuple(entry.get("narrow_kernels", ())),
            tuple(self._nodes[n] for n in entry.get("reach", ())),
        )
        return CudaCode(**vars(code), ptx=self._text(entry["ptx"])) if kind is CudaTarget else code

    def _step(self, entry: Mapping[str, Any]) -> StepNote:
        operations = None if entry["operations"] is None else self._nodes[entry["operations"]]
        return StepNote(
            entry["stage"], entry["origin"], tuple(entry["fused"]), operations, self._nodes[entry["traffic"]]
        )

    def artifact(self, entry: Mapping[str, Any]) -> Artifact:
        signature = Signature(
            entry["name"],
            tuple(tensor["name"] for tensor in entry["inputs"]),
            tuple(map(self._spec, entry["inputs"])),
            tuple(tensor["name"] for tensor in entry["outputs"]),
            tuple(map(self._spec, entry["outputs"])),
            entry["returns_tuple"],
            tuple(map(index.size_var, entry["sizes"])),
            tuple((self._nodes[cond], message) for cond, message in entry["requirements"]),
            {name: _decode_value(value) for name, value in entry["attributes"].items()},
        )
        return Artifact(
            signature,
            self._code(entry["code"]),
            tuple(self._blobs[c["data"]].view(DTYPES[c["dtype"]]).reshape(c["shape"]) for c in entry["constants"]),
            tuple(entry["failures"]),
            entry["schedule"],
            entry["schedule_origin"],
            {kind: self._text(blob) for kind, blob in entry["sources"].items()},
            tuple(InPlace(*each) for each in entry.get("in_place", ())),
            None if entry.get("steps") is None else tuple(map(self._step, entry["steps"])),
            dict(entry.get("lines", {})),
            tuple(entry.get("value_dtypes", ())),
        )
