"""Random ops of the kinds that a GPU has special sketches for: matrix products, convolutions and attention."""

DTYPES = ["float16", "float16", "bfloat16", "float32", "float32"]
OPERANDS = ["{}", "{}", "{}", "{}", "tw.maximum({}, 0)"]
RESULTS = ["{}", "{}", "tw.maximum({} + 1, 0)", "({} * 0.5).astype('float16')"]


class _Sizes(dict):
    """The values of those sizes that the op leaves open."""

    def __init__(self, random):
        self.random, self.is_symbolic = random, not random.randrange(4)

    def pick(self, name, values, may_vary=True):
        value = self.random.choice(values)
        if self.is_symbolic and may_vary and self.random.randrange(2):
            self[name] = value if self.random.randrange(16) else 0
            return name
        return value


def _spelled(*extents):
    return ", ".join(f"tw.size({n!r})" if isinstance(n, str) else str(n) for n in extents)


def _matrix_product(random, sizes, dtype):
    pick, constant = random.choice, random.choice([None, None, "a", "b", "b"])
    rows = sizes.pick("M", [1, 2, 3, 8, 13, 40, 64, 72, 130], constant != "a")
    columns = sizes.pick("N", [1, 8, 16, 24, 37, 64, 96, 136], constant != "b")
    depth = sizes.pick("K", [5, 16, 32, 50, 64, 136, 256, 512, 1024], constant is None)
    batch, factors, tensors = pick([1, 1, 2]), [], []
    for name, line, extent in ("a", "i", rows), ("b", "j", columns):
        axes = [(line, extent), ("k", depth)][:: pick([1, -1])]
        axes = [("n", batch), *axes] if random.randrange(2) else axes
        at = [f"at[{x} % 9] % {n}" if isinstance(n, int) and not random.randrange(20) else x for x, n in axes]
        factors.append(pick(OPERANDS).format(f"{name}[{', '.join(at)}]") + ".astype('float32')")
        tensors.append((tuple(dict(axes).values()), dtype, name == constant))
    result = pick(RESULTS).format(f"tw.sum(lambda k: {' * '.join(factors)}, {_spelled(depth)})")
    return (
        f"def fuzzed(a, b, at):\n    return tw.compute(({_spelled(batch, rows, columns)}), lambda n, i, j: {result})\n",
        [*tensors, ((9,), "int32", False)],
    )


def _convolution(random, sizes, dtype):
    pick = random.choice
    op, layout, taps = pick(["conv2d", "deconv2d"]), pick(["NHWC", "NHWC", "NCHW"]), pick([1, 2, 3, 3, 4])
    inputs, outputs = pick([3, 8, 16, 40, 64]), pick([8, 16, 20, 64])
    batch, plane = sizes.pick("N", [1, 2, 3]), (pick([4, 5, 8]), pick([4, 7, 8]))
    image = (batch, *plane, inputs) if layout == "NHWC" else (batch, inputs, *plane)
    weights = (*(outputs, inputs)[:: 1 if op == "conv2d" else -1], taps, taps)
    settings = f"stride={pick([1, 2, 2])}, padding={random.randrange((taps + 1) // 2)}, layout={layout!r}"
    source = f"def fuzzed(x, w, b):\n    return tw.ops.{op}(x, w, b, {settings}, activation={pick([None, 'relu'])!r})\n"
    return source, [(image, dtype, False), (weights, dtype, random.randrange(4) > 0), ((outputs,), dtype, True)]


def _attention(random, sizes, dtype):
    pick = random.choice
    heads, group = pick([1, 2]), pick([1, 1, 2])
    rows, keys = sizes.pick("S", [16, 20, 64, 70, 130]), sizes.pick("T", [16, 31, 64, 100, 160, 300])
    features, columns = pick([4, 8, 16, 20, 32, 64]), pick([3, 8, 16, 24, 64])
    shapes = [(heads * group, rows, features), (heads, keys, features), (heads, keys, columns)]
    tensors = [(shape, dtype, False) for shape in shapes] + [((rows, keys), pick(["bool", dtype]), False)]
    if not random.randrange(4):
        arguments = f"{pick(['None', 'None', 'm'])}, causal={pick([False, True])}"
        return f"def fuzzed(q, k, v, m):\n    return tw.ops.attention(q, k, v, {arguments})\n", tensors
    visible = pick(["j <= i", "j <= i", "j < i", "(j <= i + 3) & (j > i - 20)", "j % 3 != 1", "m[i, j] > 0", "j < 12"])
    style, score = (
        pick(["all", "all", "where", "where", "masked"]),
        pick(["{} * 0.125", "{} * 0.25 + m[i, j]", "{} / 16", "({} + 3000) * 0.3"]),
    )
    score = score.format(f"tw.sum(lambda c: q[a, i, c] * k[a // {group}, j, c], {features})")
    score = f"tw.where({visible}, {score}, -np.inf)" if style == "masked" else score
    over = _spelled(keys) + f", where=lambda j: {visible}" * (style == "where")
    shift = pick(["top[a, i]", "top[a, i]", "tw.maximum(top[a, i], 0)", "0"])
    weight = pick([f"tw.exp(s[a, i, j] - {shift})"] * 4 + ["tw.maximum(s[a, i, j], 0)"])
    value = f"v[a // {group}, j, e]"
    result = pick(
        [
            f"tw.sum(lambda j: p[a, i, j] * {value}, {over}) / z[a, i]",
            f"tw.sum(lambda j: p[a, i, j] / z[a, i] * {value}, {over})",
            f"tw.sum(lambda j: p[a, i, j] * {value}, {over})",
        ]
    )
    shape = _spelled(heads * group, rows)
    source = f"""def fuzzed(q, k, v, m):
    s = tw.compute(({shape}, {_spelled(keys)}), lambda a, i, j: {score})
    top = tw.compute(({shape}), lambda a, i: tw.max(lambda j: s[a, i, j], {over}))
    p = tw.compute(s.shape, lambda a, i, j: {weight})
    z = tw.compute(({shape}), lambda a, i: tw.sum(lambda j: p[a, i, j], {over}))
    return tw.compute(({shape}, {columns}), lambda a, i, e: {result})
"""
    return source, tensors


def product_op(random):
    """Its source, tensors and sizes, and the precision to compile it with."""
    sizes, dtype = _Sizes(random), random.choice(DTYPES)
    source, tensors = random.choice([_matrix_product, _convolution, _attention])(random, sizes, dtype)
    return source, tensors, dict(sizes), "tf32" if dtype == "float32" and random.randrange(3) else "exact"
