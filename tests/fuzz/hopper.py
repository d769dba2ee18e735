"""A stand-in for one of NVIDIA's Hopper cards: the inline PTX of a kernel is rewritten as OpenCL C for any device.

It follows NVIDIA's description of each instruction, and shares nothing with the compiler. An asynchronous copy spoils
its target at once and arrives only when it is waited for. Products finish at once, so no wait for one is checked.
"""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from tilewright.runtime.target_names import resolve_target

_SIZES = {"uchar": 1, "char": 1, "ushort": 2, "short": 2, "uint": 4, "int": 4, "float": 4}
_KINDS = {"f16": 0, "bf16": 1, "tf32": 2}
_HELPERS = r"""
#define TW_UNCOVERS_HOPPER
typedef struct { uint at[256], size[256], batch[256], count, batches; __global const uchar *from[256]; } em_copies;
#define EM_ITEM ((int)get_local_id(0))
#define EM_MEET barrier(CLK_LOCAL_MEM_FENCE)

float em_element(uint word, int position, int kind) {
    ushort bits = word >> 16 * position;
    if (kind == 2) return as_float(word & 0xFFFFE000);
    return kind == 1 ? as_float((uint)bits << 16) : vload_half(0, (half *)&bits);
}

uint em_rounded(float x, int kind) {
    ushort bits;
    vstore_half_rte(x, 0, (half *)&bits);
    int lost = kind == 1 ? 16 : 13;
    uint word = isnan(x) ? 0x7FFFFFFF : as_uint(x) + (1 << lost - 1) - 1 + (as_uint(x) >> lost & 1);
    return kind == 0 ? bits : kind == 1 ? word >> 16 : word & 0xFFFFE000;
}

void em_start(em_copies *copies, __local uchar *memory, uint at, __global const void *from, uint size, uint taken) {
    for (uint n = 0; n < size; n++) memory[at + n] = 0xFF;
    if (at % size || taken && (ulong)from % size) return;
    uint n = copies->count++;
    copies->at[n] = at, copies->size[n] = size, copies->batch[n] = copies->batches, copies->from[n] = taken ? from : 0;
}

void em_arrive(em_copies *copies, __local uchar *memory, uint pending) {
    uint left = 0;
    copies->batches++;
    for (uint n = 0; n < copies->count; n++) {
        if (copies->batch[n] + pending < copies->batches) {
            for (uint b = 0; b < copies->size[n]; b++)
                memory[copies->at[n] + b] = copies->from[n] ? copies->from[n][b] : 0;
        } else {
            copies->at[left] = copies->at[n], copies->size[left] = copies->size[n];
            copies->batch[left] = copies->batch[n], copies->from[left++] = copies->from[n];
        }
    }
    copies->count = left;
}

float em_described(__local uchar *memory, ulong descriptor, int transposed, int line, int term, int kind) {
    uint size = kind == 2 ? 4 : 2, width = 256 >> (descriptor >> 62), at = (descriptor & 0x3FFF) << 4;
    uint leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    if (transposed) at += line * size % width + line * size / width * leading + term % 8 * width + term / 8 * stride;
    else at += line % 8 * width + line / 8 * stride + term * size;
    at ^= (at >> 7 & width / 16 - 1) << 4;
    return em_element(*(__local uint *)(memory + (at & ~3)), at / 2 % 2, kind);
}

// Of a warp's 16 rows. `words` holds `stride` of them for each item of the group.
float em_held(__local uint *words, int stride, int row, int term, int kind) {
    int each = kind == 2 ? 1 : 2, item = EM_ITEM / 32 * 32 + row % 8 * 4 + term / each % 4;
    return em_element(words[item * stride + row / 8 + term / (4 * each) * 2], term % each, kind);
}

__attribute__((noinline)) float em_wgmma(__local uchar *memory, __local uint *words, int stride, ulong left,
                                         int turned_left, ulong right, int turned_right, int number, int kind) {
    int row = EM_ITEM % 32 / 4 + number / 2 % 2 * 8, column = number / 4 * 8 + EM_ITEM % 4 * 2 + number % 2;
    float total = 0;
    for (int term = 0; term < (kind == 2 ? 8 : 16); term++) {
        float a = stride ? em_held(words, stride, row, term, kind)
                         : em_described(memory, left, turned_left, EM_ITEM / 32 % 4 * 16 + row, term, kind);
        total += a * em_described(memory, right, turned_right, column, term, kind);
    }
    return total;
}

// Each item has four words of the left operand, and then two of the right.
__attribute__((noinline)) float em_mma(__local uint *words, int number, int kind) {
    int row = EM_ITEM % 32 / 4 + number / 2 * 8, column = EM_ITEM % 4 * 2 + number % 2, each = kind == 2 ? 1 : 2;
    float total = 0;
    for (int term = 0; term < 8 * each; term++) {
        uint word = words[(EM_ITEM / 32 * 32 + column * 4 + term / each % 4) * 6 + 4 + term / (4 * each)];
        total += em_held(words, 6, row, term, kind) * em_element(word, term % each, kind);
    }
    return total;
}
"""


def stand_in():
    """The OpenCL device at hand, as if it were a small Hopper card."""
    can = {"large_local_bytes": 226 << 10, "has_async_copies": True, "has_wgmma": True, "nvidia_capability": 90}
    return replace(resolve_target("opencl"), is_gpu=True, compute_units=2, local_bytes=48 << 10, **can)


def _operands(text):
    """The expressions in `"r"(a), "l"(f(b))`."""
    found = []
    for match in re.finditer(r'"[+=]?[rlfh]"\(', text):
        depth, end = 1, match.end()
        while depth:
            depth, end = depth + (text[end] == "(") - (text[end] == ")"), end + 1
        found.append(text[match.end() - 1 : end])
    return found


def _products(instructions, values):
    """Fragments in registers are first laid out for all items to see."""
    words, lines = [], []
    for kind, rest in re.findall(r"wgmma\.mma_async\.\S+\.(\w+) ([^;]*);", instructions):
        totals, left, right, adds, _, _, *turned = re.findall(r"\{.*?\}|[^ ,]+", rest)
        first, held = len(words), [values[int(n)] for n in re.findall(r"\d+", left)]
        words += held * left.startswith("{")
        turned = [0, 0, *turned][-2:]
        operands = f"em_words + {first}, EM_WORDS, 0" if left.startswith("{") else f"em_words, 0, {held[0]}"
        operands += f", {turned[0]}, {values[int(right[1:])]}, {turned[1]}"
        for number, total in enumerate(values[int(n)] for n in re.findall(r"\d+", totals)):
            before = total if adds == "1" else "0"
            lines.append(f"{total} = {before} + em_wgmma(em_memory, {operands}, {number}, {_KINDS[kind]});")
    shown = [f"em_words[EM_ITEM * EM_WORDS + {n}] = {word};" for n, word in enumerate(words)]
    return " ".join([*shown, "EM_MEET;", *lines, "EM_MEET;"] if words else lines).replace("EM_WORDS", str(len(words)))


def _statement(match):
    instructions, values = match[0].partition('" :')[0], _operands(match[0])
    if "wgmma" in instructions or "fence.proxy" in instructions:
        return _products(instructions, values)
    if found := re.search(r"cp\.async\.c[ag]\S* \[%0\], \[%1\], (\d+)", instructions):
        return f"em_start(&em_queue, em_memory, {values[0]}, {values[1]}, {found[1]}, {values[2]});"
    if found := re.search(r"cp\.async\.commit_group; cp\.async\.wait_group (\d+)", instructions):
        return f"em_arrive(&em_queue, em_memory, {found[1]});"
    if found := re.search(r"cvt\.rn\.(f16|bf16|tf32)", instructions):
        parts = [f"em_rounded({value}, {_KINDS[found[1]]}) << {16 * n}" for n, value in enumerate(values[1:])]
        assert len(parts) == 1 or "%2, %1" in instructions  # the first source goes to the upper half
        return f"{values[0]} = {' | '.join(parts)};"
    if found := re.search(r"mma\.sync\S+\.(\w+)\.f32 ", instructions):
        shown = [f"em_words[EM_ITEM * 6 + {n}] = {word};" for n, word in enumerate(values[4:])]
        added = [f"{total} += em_mma(em_words, {n}, {_KINDS[found[1]]});" for n, total in enumerate(values[:4])]
        return " ".join([*shown, "EM_MEET;", *added, "EM_MEET;"])
    if "bar.warp.sync" in instructions:
        return "EM_MEET;"
    if "shfl.sync.bfly" in instructions:
        shown, taken = f"em_words[EM_ITEM] = as_uint({values[1]});", f"as_float(em_words[EM_ITEM ^ {values[2]}])"
        return f"{shown} EM_MEET; {values[0]} = {taken}; EM_MEET;"
    if found := re.search(r"max\.NaN\.(\w+)", instructions):
        a, b = (x if found[1] == "f32" else f"em_element({x}, 0, {_KINDS[found[1]]})" for x in values[1:])
        return f"{values[0]} = isnan({a}) || {a} > {b} ? {values[1]} : {values[2]};"
    assert "ex2.approx" in instructions, f"the stand-in lacks {instructions}"
    return f"{values[0]} = exp2({values[1]});"


def _kernel(text):
    """Local arrays become parts of one, in which their addresses count from 0."""
    used = 1024

    def place(match):
        nonlocal used
        kind, name, count, alignment = match.groups()
        start = used + -used % int(alignment)
        used = start + int(count) * _SIZES.get(kind, 8)
        return f"__local {kind} *{name} = (__local {kind} *)(em_memory + {start});"

    text = re.sub(r"__local (\w+) (\w+)\[(\d+)\] __attribute__\(\(aligned\((\d+)\)\)\);", place, text)
    text = re.sub(r"(?s)\basm(?: volatile)?\(.*?\);\n", lambda match: _statement(match) + "\n", text)
    text = text.replace("(uint)(ulong)(", "(uint)(-(ulong)em_memory) + (uint)(ulong)(")
    text = re.sub(r"\(\((uint\)\(-\(ulong\)em_memory\) .*)\) >> 4\)", r"(((\1)) >> 4)", text)
    items = int(re.search(r"reqd_work_group_size\((\d+)", text)[1])
    words = max(map(int, re.findall(r"EM_ITEM \* (\d+)", text)), default=1)
    declared = f"__local uchar em_memory[{used}] __attribute__((aligned(16))); __local uint em_words[{items * words}];"
    return text.replace(") {\n", f") {{\n{declared} em_copies em_queue; em_queue.count = em_queue.batches = 0;\n", 1)


def portable(source):
    preamble, *kernels = re.split(r"(?m)^(?=(?:__)?kernel )", source)
    return _HELPERS + preamble + "".join(map(_kernel, kernels))


@contextmanager
def standing_in():
    from tilewright.runtime.opencl import launcher, programs

    def build(context, device, source):
        return programs.build_program(context, device, portable(source) if "asm" in source else source)

    with mock.patch.object(launcher, "build_program", build):
        yield
