"""A gather for CPUs whose own is slow or missing: one load for each lane, with no branch."""

from __future__ import annotations

import functools

from tilewright.codegen.llvm.values import Builder, Type, Value


def load_by_lanes(builder: Builder, kind: Type, origin: Value, offsets: Value, size: int | None) -> Value:
    """From a buffer of `size` elements, if that is known."""
    if size and size <= 256 and offsets.type.element == "i32":  # those of a view are wider, and may reach further
        offsets = builder.convert("trunc", offsets, "i8")
    name, definition = _function(kind, offsets.type)
    builder.declarations[definition] = None
    loaded = builder.make(kind, f"call {kind} {name}({origin}, {offsets})")
    _use_now(builder, loaded)
    return loaded


def _use_now(builder: Builder, vector: Value) -> None:
    """Or LLVM puts the vector together only after the next branch, and spills every element until then."""
    builder.declarations["declare void @llvm.fake.use(...)"] = None
    lanes, bits = vector.type.lanes, int(Type(vector.type.element).suffix[1:])
    width = 8 * (builder.target.vector_bytes if lanes * bits > 128 else 16) // bits
    for start in range(0, lanes, width):  # it crashes on anything but whole registers
        register = builder.shuffle([vector], [lane if lane < lanes else -1 for lane in range(start, start + width)])
        builder.do(f"call void (...) @llvm.fake.use({register})")


@functools.cache
def _function(kind: Type, offsets: Type) -> tuple[str, str]:
    name, element = f"@tw.masked.gather.{kind.suffix}.{offsets.suffix}", kind.element
    lines, vector = _scalars(offsets), "poison"
    for lane in range(kind.lanes):
        lines += [
            f"%place{lane} = getelementptr {element}, ptr %origin, i64 %offset{lane}",
            f"%element{lane} = load {element}, ptr %place{lane}, align 1",
            f"%vector{lane} = insertelement {kind} {vector}, {element} %element{lane}, i32 {lane}",
        ]
        vector = f"%vector{lane}"
    heading = f"define internal {kind} {name}(ptr %origin, {offsets} %offsets) alwaysinline #0 {{"
    return name, "\n  ".join([heading, *lines, f"ret {kind} {vector}"]) + "\n}"


def _scalars(offsets: Type) -> list[str]:
    """Moves from vector registers are scarce, so narrow offsets, which are never negative, leave 64 bits at a time."""
    bits, lanes = int(offsets.element[1:]), range(offsets.lanes)
    if bits == 64:
        return [f"%offset{lane} = extractelement {offsets} %offsets, i32 {lane}" for lane in lanes]
    per_word, count = 64 // bits, max(1 << (offsets.lanes - 1).bit_length(), 128 // bits)
    whole, words = Type(offsets.element, count), Type("i64", count // per_word)
    picks = ", ".join(f"i32 {min(lane, offsets.lanes)}" for lane in range(count))
    lines = [
        f"%whole = shufflevector {offsets} %offsets, {offsets} zeroinitializer, {whole.of('i32')} <{picks}>",
        f"%words = bitcast {whole} %whole to {words}",
    ]
    for word in range(-(-offsets.lanes // per_word)):
        # Where LLVM 22 knows some bits of a word, its x86 back end can drop the mask below. This hides them for free.
        lines += [
            f"%known{word} = extractelement {words} %words, i32 {word}",
            f'%word{word} = call i64 asm "", "=r,0"(i64 %known{word}) nounwind willreturn memory(none)',
        ]
    for lane in lanes:
        lines += [
            f"%shifted{lane} = lshr i64 %word{lane // per_word}, {lane % per_word * bits}",
            f"%offset{lane} = and i64 %shifted{lane}, {2**bits - 1}",
        ]
    return lines
