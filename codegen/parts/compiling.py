"""From the nest of one stage to an object whose entry point takes a frame, with the stage's arrays as its buffers."""

from __future__ import annotations

import hashlib
import io
import multiprocessing
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.legalise import legalise
from tilewright.codegen.llvm.emit import Code, emit_part, module_text
from tilewright.codegen.lower.checks import Failure
from tilewright.codegen.lower.indices import Speller
from tilewright.codegen.lower.steps import shape_of
from tilewright.codegen.lower.storage import Memory
from tilewright.codegen.lower.vectorise import Vectoriser
from tilewright.codegen.nest import Nest
from tilewright.dsl.errors import blame
from tilewright.dsl.expr import Array
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, Var
from tilewright.dsl.limits import MAX_EXPRESSION_DEPTH
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Constant
from tilewright.runtime import cache
from tilewright.runtime.llvm import compile_ir
from tilewright.runtime.support import thread_count
from tilewright.runtime.switches import collector_paused
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.plan.arrays import Local

_WORTH_PROCESSES = 8  # parts; each process first has to import the compiler


class Job(NamedTuple):
    name: str
    nest: Nest
    arrays: tuple[Array, ...]  # that outlive the nest
    sizes: tuple[Var, ...]
    required: Cond  # of the sizes
    target: CpuTarget


class Part(NamedTuple):
    symbol: str
    code: Code
    object_code: bytes
    shared_scratch: Index
    worker_scratch: Index
    failures: tuple[Failure, ...]


def with_external(text: str, symbols: Sequence[str]) -> str:
    """In the text of a whole kernel these functions are internal; between its objects they cannot be."""
    for symbol in symbols:
        text = text.replace(f"define internal i32 @{symbol}(", f"define i32 @{symbol}(")
    return text


def _compile(job: Job, symbol: str) -> Part:
    facts, can = Facts().assume(job.required), job.target.can
    memory, speller = Memory(Graph((), (), (), facts), can), Speller(can.narrow_indices)
    memory.take(job.arrays)
    sizes = tuple((var, speller.define(var)) for var in job.sizes)
    vectoriser = Vectoriser(memory, speller, can)
    with blame(job.name):
        step = vectoriser.step(job.name, job.nest, facts, None)
    settled, slots = memory.finish()
    step = replace(step, positions={("scratch", slot): position for slot, position in settled.items()})
    module = ir.Module(job.name, (step,), sizes, (), sum(slots, ZERO), memory.worker_bytes, ())
    code = emit_part(legalise(module, job.target), job.target, symbol)
    object_code = compile_ir(with_external(module_text(job.target, code), [symbol]), job.target)
    return Part(symbol, code, object_code, module.shared_scratch, module.worker_scratch, tuple(vectoriser.failures))


class _WithoutData(pickle.Pickler):
    """An array would bring along its weights, or all the stages before it."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, np.ndarray):
            return np.broadcast_to, (0, thing.shape)
        if isinstance(thing, Array) and not isinstance(thing, Constant | Local):
            return Array, (thing.name, thing.shape, thing.dtype)
        return NotImplemented


def _pickled(job: Job) -> bytes:
    file = io.BytesIO()
    _WithoutData(file).dump(job)
    return file.getvalue()


def _compile_pickled(job: bytes, symbol: str) -> Part:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 12 * MAX_EXPRESSION_DEPTH))
    with collector_paused():
        return _compile(pickle.loads(job), symbol)


def _compile_all(jobs: Mapping[str, Job]) -> list[Part]:
    processes = min(thread_count(), len(jobs) // 2)
    may_start = not multiprocessing.current_process().daemon and not getattr(sys, "frozen", False)
    if processes < 2 or len(jobs) < _WORTH_PROCESSES or not may_start:
        return [_compile(job, symbol) for symbol, job in jobs.items()]
    import loky  # unlike those of multiprocessing, its workers do not run the user's script again

    # The longest go first, so that the processes end together.
    work = sorted(((_pickled(job), symbol) for symbol, job in jobs.items()), key=lambda each: -len(each[0]))
    # A pool that was kept for the next op would hang in a forked child, which lacks its threads.
    with loky.ProcessPoolExecutor(processes, env={"OPENBLAS_NUM_THREADS": "1"}) as pool:
        return list(pool.map(_compile_pickled, *zip(*work, strict=True)))


def _symbol(job: Job, graph: Graph, compiler: str) -> str:
    """Equal for jobs that give the same code, whatever their names and weights, and in every process."""
    hardware = [sorted(value) if isinstance(value, frozenset) else value for value in vars(job.target).values()]
    shape = shape_of((job.arrays, job.nest, job.sizes, job.required), graph)
    return "tw_part_" + hashlib.sha256(repr((compiler, hardware, shape)).encode()).hexdigest()[:32]


def compile_parts(jobs: Sequence[Job], graph: Graph, compiler: str | None) -> list[Part]:
    """A part for each job. `compiler` identifies this one in the cache, which is not used without it."""
    symbols = [_symbol(job, graph, compiler or "") for job in jobs]
    distinct = dict(reversed(list(zip(symbols, jobs, strict=True))))  # the first of equal jobs gives its name
    parts = {symbol: part for symbol in distinct if compiler and (part := _fetch(symbol))}
    for part in _compile_all({symbol: job for symbol, job in distinct.items() if symbol not in parts}):
        parts[part.symbol] = part
        if compiler:
            cache.store_bytes(part.symbol, pickle.dumps(part))
    return [parts[symbol] for symbol in symbols]


def _fetch(symbol: str) -> Part | None:
    """The cache is trusted as it is for machine code, and its checksum catches damage."""
    content = cache.fetch_bytes(symbol)
    return None if content is None else pickle.loads(content)
