"""Random sums of products with sliding windows, and random ways to compute them by Winograd's rewrite."""

from tilewright.compiler import graph_of
from tilewright.schedules import directives as d
from tilewright.schedules.rewrites import with_rewrites
from tilewright.schedules.winograd.sketch import winograd_sketch

PIXELS = ["{}", "{}", "{}", "({} * 0.5 + 1)", "tw.maximum({}, 0)"]
RESULTS = [
    "{}",
    "{}",
    "tw.maximum({} + c, 0)",
    "tw.tanh({})",
    "tw.where(y0 % 3 == 1, 7, {})",
    "tw.where(y0 > 1, {}, 7)",
]


def _window(random, y, k, taps, count):
    """The image's index, the condition for a term to count, and about how long the image is."""
    stride, gap = random.choice([1, 1, 1, 2, 3]), random.choice([1, 1, 1, 2, 3])
    start = random.randrange(3)
    if stride > 1 and random.randrange(2):
        return f"({y} + {start} - {k}) // {stride}", f"(({y} + {start} - {k}) % {stride} == 0)", count // stride + 1
    sign = random.choice("++-")
    return f"{stride} * {y} {sign} {gap} * {k} - {start}", "", stride * count + random.randrange(gap * taps)


def windowed_op(random):
    """Its source, tensors and sizes."""
    pick, rank, sizes = random.choice, random.choice([1, 1, 2, 2, 2, 3]), {}
    is_symbolic, dtype = not random.randrange(3), pick(["float32"] * 4 + ["float64", "float16"])

    def size(name, value, may_vary=True):
        if is_symbolic and may_vary and random.randrange(2):
            sizes[name] = value if random.randrange(12) else 0
            return name
        return value

    def spelled(extents):
        return "(" + "".join(f"tw.size({n!r}), " if isinstance(n, str) else f"{n}, " for n in extents) + ")"

    is_constant, groups = random.randrange(3) > 0, pick([1, 1, 1, 2, 3])
    taps = [pick([2, 3, 3, 4, 5, 7, 9][: 9 - 2 * rank]) for _ in range(rank)]
    counts = [pick([2, 3, 5, 8, 13, 17][: 7 - rank]) for _ in range(rank)]
    ys, ks = [f"y{dim}" for dim in range(rank)], [f"k{dim}" for dim in range(rank)]
    indices, tests, lengths = zip(
        *[_window(random, *each) for each in zip(ys, ks, taps, counts, strict=True)], strict=True
    )
    taps = [size(f"K{dim}", n, not is_constant and rank == 1) for dim, n in enumerate(taps)]
    depth = size("I", pick([1, 3, 16, 21]), not is_constant and groups == 1)
    width = size("C", pick([1, 2, 8, 19, 35]) * groups, not is_constant and groups == 1)
    batch, channel = size("N", pick([1, 1, 2, 3])), "i" if groups == 1 else f"c // {width // groups} * {depth} + i"

    def laid_out(first, middle, plane, is_last):
        return [first, *plane, middle] if is_last else [first, middle, *plane]

    image_last, result_last = random.randrange(2), random.randrange(2)
    plane = [size(f"H{dim}", n) for dim, n in enumerate(lengths)]
    image = laid_out(batch, depth if groups == 1 else depth * groups, plane, image_last)
    pixel = f"x.get(({', '.join(laid_out('n', channel, indices, image_last))}), {pick([0, 0, 0, 1.5])})"
    factors = [pick(PIXELS).format(pixel), f"w[c, i, {', '.join(ks)}]"]
    term = " * ".join(f"{each}.astype('float32')" if dtype == "float16" else each for each in factors[:: pick([1, -1])])
    tests = [*filter(None, tests), *pick([[], [], [], ["(k0 != 1)"], ["(i + k0 != 2)"], ["(y0 + k0 > 2)"]])]
    where = f", where=lambda i, {', '.join(ks)}: {' & '.join(tests)}" if tests else ""
    total = f"tw.sum(lambda i, {', '.join(ks)}: {term}, over={spelled([depth, *taps])}{where})"
    shape = laid_out(batch, width, [size(f"Y{dim}", n) for dim, n in enumerate(counts)], result_last)
    axes = ", ".join(laid_out("n", "c", ys, result_last))
    source = (
        f"def fuzzed(x, w):\n    return tw.compute({spelled(shape)}, lambda {axes}: {pick(RESULTS).format(total)})\n"
    )
    return source, [(tuple(image), dtype, False), ((width, depth, *taps), dtype, is_constant)], sizes


def winograd_schedule(random, program, target):
    """The rewrite wherever it applies, whatever it costs: with the tuner's choices, or with only a tile given."""
    graph, chosen = graph_of(program, target, {}, "fast"), {}
    for stage in graph.stages:
        sketch = winograd_sketch(stage, graph, target)
        for _ in range(10 if sketch else 0):
            if found := sketch.directives({key: random.choice(values) for key, values in sketch.space.items()}):
                only_tile = {stage.name: (d.Winograd(found[stage.name][0].tile),)}
                chosen |= found if random.randrange(4) else only_tile
                break
    return with_rewrites(chosen, graph.rewrites)
