"""LLVM IR to object code, and object code into this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, overload

from llvmlite import binding
from llvmlite.binding.newpassmanagers import NewPassManager

from tilewright.runtime.cpus import llvm_features
from tilewright.runtime.exclusive import exclusive
from tilewright.runtime.targets import CpuTarget

_LOADS_PER_JIT = 128  # a JIT keeps some 9 KB of each library until it goes itself
_library_numbers = itertools.count()
_loaded: dict[weakref.ref[Library], tuple[Any, Any]] = {}  # llvmlite's tracker of the code, and the JIT that holds it
_unused: list[weakref.ref[Library]] = []


class Library:
    """Loaded code. Once this object has gone, the next load unloads it: a `__del__` could run at any moment."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]


@functools.cache
def _machine(target: CpuTarget) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=llvm_features(target), opt=2, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def parsed(source: str | bytes, *others: str | bytes) -> Iterator[Any]:
    """The llvmlite module of text or bitcode, with `others` linked in. Invalid IR raises RuntimeError."""

    def parse(ir: str | bytes) -> Any:
        module = (binding.parse_assembly if isinstance(ir, str) else binding.parse_bitcode)(ir, context)
        try:
            module.verify()  # compiling invalid IR would kill the process
        except RuntimeError:
            module.close()
            raise
        return module

    # A context keeps every type and constant it has seen, so each module gets its own.
    with exclusive(), binding.create_context() as context, parse(source) as module:
        for other in others:
            linked = parse(other)
            linked.triple, linked.data_layout = module.triple, module.data_layout
            module.link_in(linked)
        yield module


def _optimise(module: Any, machine: Any) -> None:
    # Level 2 takes up to twice as long on unrolled code, and its kernels are no faster.
    with binding.create_pipeline_tuning_options(speed_level=1) as options:
        # Schedules decide what is vectorised and unrolled.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with binding.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            NewPassManager._dispose(passes)  # llvmlite's own close() frees nothing: 80 KB a module
            passes.detach()


def compile_module(module: Any, target: CpuTarget, *, assembly: bool = False) -> Any:
    """Optimise a module from `parsed`, and return its object code or its assembly."""
    machine = _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    _optimise(module, machine)
    return machine.emit_assembly(module) if assembly else machine.emit_object(module)


@overload
def compile_ir(text: str | bytes, target: CpuTarget, *, assembly: Literal[False] = False) -> bytes: ...
@overload
def compile_ir(text: str | bytes, target: CpuTarget, *, assembly: Literal[True]) -> str: ...
@exclusive()
def compile_ir(text: str | bytes, target: CpuTarget, *, assembly: bool = False) -> Any:
    """Position-independent object code, or assembly. The IR needs no triple, data layout or CPU attributes."""
    with parsed(text) as module:
        return compile_module(module, target, assembly=assembly)


@exclusive()
def as_bitcode(ir: str | bytes) -> bytes:
    """Later versions of LLVM promise to read bitcode, but not text."""
    if isinstance(ir, bytes):
        return ir
    with parsed(ir) as module:
        return bytes(module.as_bitcode())


@exclusive()
def as_text(ir: str | bytes) -> str:
    if isinstance(ir, str):
        return ir
    with parsed(ir) as module:
        return str(module)


@functools.lru_cache(1)
def _jit(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # JITLink keeps an object's sections together, as the small code model needs however full the address space is.
    return binding.create_lljit_compiler(use_jit_link=True)


@exclusive()
def load_object(object_code: bytes, symbols: Sequence[str], others: Iterable[bytes] = ()) -> Library:
    """Link code for this machine against the process. Raises RuntimeError if it is damaged or a symbol is missing."""
    while _unused:
        tracker, jit = _loaded.pop(_unused.pop())
        tracker.close()
    builder = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for other in others:
        builder.add_object_img(other)
    for symbol in symbols:
        builder.export_symbol(symbol)
    number = next(_library_numbers)
    jit = _jit(number // _LOADS_PER_JIT)
    tracker = builder.link(jit, f"tilewright{number}")
    library = Library({symbol: tracker[symbol] for symbol in symbols})
    _loaded[weakref.ref(library, _unused.append)] = tracker, jit
    return library
