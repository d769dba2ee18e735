"""Random ops, as the source text that a user would write.

Ops grow from the result backwards: a read picks its indices first, and then gets a tensor of exactly the size that
they reach, so that any step beyond them meets a guard page.
"""

import math
from typing import NamedTuple

FLOATS = ["float32"] * 6 + ["float16", "bfloat16", "float64"]
INTEGERS = ["int32", "int32", "uint8", "int8", "int16", "uint16", "uint32", "int64", "uint64"]
EXTENTS = [2, 1, 3, 3, 4, 5, 7, 8, 8, 11, 13, 16, 17, 24, 31, 37]
TAPS = [2, 1, 3, 3, 4, 5, 7, 9, 16, 19]
MOST_POINTS = 6000
SUM_AT_PEAK = "tw.where(a[0] >= b[0], a[1], 0) + tw.where(b[0] >= a[0], b[1], 0)"
COMBINERS = [  # the term, the dtypes of its values (None for any), the combiner and its identity
    ("({}, {})", [None, None], "(a[0] + b[0], a[1] + b[1])", "(0, 0)"),
    ("({}, {})", [None, "int32"], "(a[0] + b[0], tw.maximum(a[1], b[1]))", "(0, -2**31)"),
    ("({} % 3, {})", ["int32", None], f"(tw.maximum(a[0], b[0]), {SUM_AT_PEAK})", "(-1, 0)"),
    ("{}", ["int32"], "a ^ b", "0"),
    ("{}", ["int32"], "a + b + a * b", "0"),
    ("{}", ["int32"], "a + b + a * b * {outer}", "0"),
]
LARGE_EXTENTS, LARGE_TAPS, LARGE_POINTS = [200, 480, 1080, 1921, 4099], [199, 577, 4608, 20011, 1000003], 3_000_000


class Size(NamedTuple):
    text: str
    value: int

    @property
    def fixed(self):
        return self.text.isdigit()


class Axis(NamedTuple):
    name: str
    extent: Size


class Tensor(NamedTuple):
    name: str
    shape: tuple
    dtype: str


def fixed(value):
    return Size(str(max(value, 0)), max(value, 0))


def listed(items):
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def extents(axes):
    return listed(axis.extent.text for axis in axes)


def function(axes, body):
    return f"lambda {', '.join(axis.name for axis in axes)}: {body}"


class Writer:
    def __init__(self, random, large):
        self.random, self.pick, self.large = random, random.choice, large
        self.most_points = LARGE_POINTS if large else MOST_POINTS
        self.lines, self.tensors, self.arguments, self.sizes = [], [], [], {}
        self.symbolic = self.chance(0.3)
        self.stages_left = self.pick([0, 1, 1, 2, 3])
        self.reductions_left = 3
        self.usual = self.dtype()
        self.count = 0

    def chance(self, probability):
        return self.random.randrange(100) >= 100 - 100 * probability

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def dtype(self):
        return self.pick(FLOATS * 2 + INTEGERS + ["bool"])

    def symbol(self, value):
        name = self.name("n")
        self.sizes[name] = value
        self.lines.append(f"{name} = tw.size({name!r})")
        return Size(name, value)

    def size(self, choices, room):
        if self.large and self.chance(0.7):
            choices = LARGE_TAPS if choices is TAPS else LARGE_EXTENTS
        value = 0 if self.chance(0.03) else self.pick([n for n in choices if n <= room] or [1])
        if not (self.symbolic and self.chance(0.5)):
            return fixed(value)
        known = [Size(*each) for each in self.sizes.items() if each[1] <= room]
        if known and self.chance(0.12):  # so that one loop being empty says something about another
            name, whole = self.pick(known)
            less = self.pick([whole, min(whole, 2)])
            return Size(f"({name} - {less})", whole - less)
        return self.pick(known) if known and self.chance(0.3) else self.symbol(value)

    def derived(self, text, value, parts):
        if all(part.fixed for part in parts):
            return fixed(value)
        return Size(f"tw.maximum({text}, 0)" if value < 0 or self.chance(0.1) else f"({text})", max(value, 0))

    def axes(self, prefix, count, choices, around=()):
        axes = []
        for _ in range(count):
            room = self.most_points // math.prod(max(axis.extent.value, 1) for axis in [*around, *axes])
            axes.append(Axis(self.name(prefix), self.size(choices, room)))
        return axes

    # Indices

    def affine(self, axes):
        """An index that starts at 0 or above, and the extent that just holds it."""
        if len(axes) == 1 and self.chance(0.6):
            return axes[0]
        sizes = [axis.extent for axis in axes]
        if len(axes) == 2 and self.chance(0.15):
            (i, m), (j, n) = axes
            return f"{i} * {n.text} + {j}", self.derived(f"{m.text} * {n.text}", m.value * n.value, sizes)
        offset = self.pick([0, 0, 0, 1, 2])
        terms, last, value = [str(offset)] * (offset > 0 or not axes), [str(offset)], offset
        for name, extent in axes:
            step = self.pick([1, 1, 1, 1, 2, 2, 3, 4])
            term = f"({extent.text} - 1 - {name})" if self.chance(0.12) else name
            terms.append(term if step == 1 else f"{step} * {term}")
            last.append(f"{step} * ({extent.text} - 1)")
            value += step * (extent.value - 1)
        index, last = " + ".join(terms), " + ".join(last)
        by = self.pick([2, 2, 3, 4, 5])
        if self.chance(0.15):
            return f"({index}) // {by}", self.derived(f"({last}) // {by} + 1", value // by + 1, sizes)
        if self.chance(0.06):
            return f"({index}) % {by}", fixed(by)
        return index, self.derived(f"{last} + 1", value + 1, sizes)

    def index(self, axes, depth=2):
        """Any index at all."""
        if not depth or self.chance(0.25):
            if not axes or self.chance(0.15):
                return self.pick(["1", "0", "2", "3", "(-1)", "5", *self.sizes])
            return self.pick(axes).name
        a, b = self.index(axes, depth - 1), self.index(axes, depth - 1)
        by = self.pick([2, 2, 3, 4, 5, 8, -2, -3])
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {by})", f"({a} // {by})", f"({a} % {by})", f"({a} - {by})"]
        rare = [f"tw.minimum({a}, {b})", f"tw.maximum({a}, {b})", f"abs({a})", f"({a} * {b})"]
        rare += [f"tw.where({a} < {by}, {a}, {b})"]
        rare += [f"({a} {self.pick(['//', '%'])} ({self.pick(axes).name} + {b}))"] if axes else []
        return self.pick(forms * 3 + rare)

    def position(self, axes):
        """An index, perhaps loaded from a tensor."""
        if self.chance(0.12):
            if len(axes) > 1 and self.chance(0.4):  # a run from a loaded start
                return f"({self.read(axes[:-1], self.pick(['int32', 'int64']), 0)} + {axes[-1].name})"
            return self.read(axes, self.pick(INTEGERS), 0)
        return self.index(axes, self.pick([1, 2, 3]))

    def condition(self, axes, depth):
        if self.chance(0.2):
            return f"({self.condition(axes, depth - 1)} {self.pick('&|')} {self.condition(axes, 0)})"
        compare = self.pick(["<", "<=", ">", ">=", "==", "!="])
        if self.chance(0.3):
            dtype = self.usual if self.chance(0.7) else self.dtype()
            return f"({self.value(axes, dtype, depth - 1)} {compare} {self.operand(axes, dtype, 0)})"
        if self.chance(0.25):
            return f"({self.index(axes, 1)} % {self.pick([2, 3, 4])} == {self.pick([0, 0, 1])})"
        return f"({self.index(axes)} {compare} {self.index(axes, 1)})"

    # Tensors

    def tensor(self, shape, dtype, depth):
        if self.stages_left and depth and self.chance(0.7):
            self.stages_left -= 1
            return self.stage(shape, dtype)
        if shape and depth and self.chance(0.15):
            text = self.shorthand(list(shape), dtype)
            self.tensors.append(Tensor(self.name("w"), tuple(shape), dtype))
            self.lines.append(f"{self.tensors[-1].name} = {text}")
            return self.tensors[-1]
        given = []
        for size in shape:
            plain = size if size.fixed or size.text in self.sizes else self.symbol(size.value)
            if plain is not size:
                self.lines.append(f"tw.require({plain.text} {self.pick(['==', '>='])} {size.text})")
            given.append(plain.value if plain.fixed else plain.text)
        constant = all(size.fixed for size in shape) and self.chance(0.25)
        self.tensors.append(Tensor(self.name("x"), tuple(shape), dtype))
        self.arguments.append((self.tensors[-1].name, tuple(given), dtype, constant))
        return self.tensors[-1]

    def shorthand(self, shape, dtype):
        """An operation on whole tensors whose result has this shape."""
        at, extra = self.random.randrange(len(shape)), self.size([2, 1, 3, 5], 5)
        before, size, after = shape[:at], shape[at], shape[at + 1 :]

        def source(*sizes):
            return self.tensor(sizes, dtype, 1).name

        match self.pick(["slice", "slice", "transpose", "reshape", "reduce", "product"]):
            case "slice":
                step = self.pick([1, 2, -1, -3])
                longer = self.derived(f"{abs(step)} * {size.text} + 2", abs(step) * size.value + 2, [size])
                return f"{source(*before, longer, *after)}[{':, ' * at}{'1:-1' if step > 0 else '-2:0'}:{step}]"
            case "transpose":
                return f"{source(*shape[::-1])}.T"
            case "reshape":
                return f"{source(*after, size, *before)}.reshape({listed(each.text for each in shape)})"
            case "reduce":
                kind = self.pick(["sum", "mean", "max", "min"])
                return f"{source(*before, extra, size, *after)}.{kind}({at}).astype({dtype!r})"
        return f"{source(*shape[:-1], extra)} @ {source(extra, shape[-1])}"

    def read(self, axes, dtype, depth):
        stored = dtype if self.chance(0.85) else self.dtype()
        if self.tensors and self.chance(0.35):
            tensor = self.pick(self.tensors[::-1])
            text, stored = self.read_again(tensor, axes), tensor.dtype
        elif self.chance(0.15):
            shape = [axis.extent for axis in self.axes("i", self.pick([1, 2]), EXTENTS)]
            text = self.read_again(self.tensor(shape, stored, depth), axes)
        else:
            text = self.read_fitted(self.grouped([axis for axis in axes if not self.chance(0.2)]), stored, depth)
        return text if stored == dtype else f"{text}.astype({dtype!r})"

    def grouped(self, axes):
        """The axes in groups of one or two, each of which makes one index."""
        axes, groups = list(axes), []
        while axes:
            groups.append([axes.pop(self.random.randrange(len(axes)) if self.chance(0.2) else 0)])
            if axes and self.chance(0.3):
                groups[-1].append(axes.pop())
        return groups

    def read_fitted(self, groups, dtype, depth):
        indices, shape, padded = [], [], False
        for group in groups:
            index, size = self.affine(group)
            if self.chance(0.3 if len(group) > 1 else 0.06):
                before, after, padded = self.pick([1, 0, 2]), self.pick([1, 0, 2]), True
                index = f"{index} - {before}"
                size = self.derived(f"{size.text} - {before + after}", size.value - before - after, [size])
            indices.append(index)
            shape.append(size)
        if math.prod(size.value for size in shape) > 8 * self.most_points:
            shape, padded = [fixed(min(size.value, 5)) for size in shape], True
        name = self.tensor(shape, dtype, depth).name
        return self.get(name, indices, dtype) if padded else f"{name}[{listed(indices)}]"

    def get(self, name, indices, dtype):
        return f"{name}.get({listed(indices)}, {self.pick([0, 0, 0, 1]) if dtype != 'bool' else False})"

    def read_again(self, tensor, axes):
        """A read of a tensor whose size owes nothing to these axes."""
        indices, loose = [], False
        for size in tensor.shape:
            alike = [axis.name for axis in axes if axis.extent == size]
            index = self.pick(alike) if alike and self.chance(0.8) else self.position(axes)
            if index in alike and self.chance(0.7):
                pass
            elif size.value and self.chance(0.5):
                index = self.pick([f"{index} % {size.text}", f"tw.clip({index}, 0, {size.text} - 1)"])
            elif not ("[" in index and self.chance(0.5)):  # a loaded index may be left to the check at run time
                index, loose = f"{index} + {self.pick([0, 1, 2])}" if "[" in index else f"{index} - 1", True
            indices.append(index)
        if not loose:
            return f"{tensor.name}[{listed(indices)}]"
        if self.chance(0.8):
            return self.get(tensor.name, indices, tensor.dtype)
        pairs = zip(indices, tensor.shape, strict=True)
        outside = " | ".join(f"({index} < 0) | ({index} >= {size.text})" for index, size in pairs)
        return f"tw.where({outside}, {tensor.name}.dtype.type(1), {tensor.name}[{listed(indices)}])"

    # Values

    def operand(self, axes, dtype, depth):
        if dtype == "bool" or not self.chance(0.35):
            return self.value(axes, dtype, depth)
        if "float" in dtype and self.chance(0.25):
            index = self.index(axes, 1)
            choice = f"tw.where({self.condition(axes, 0)}, 0.1, 0.7)"
            return self.pick([index, f"(0.1 * {index})", f"({index} / 3)", f"tw.exp({index} / 9)", choice])
        return self.pick(["2", "1", "0", "3", "7"] + ["0.5", "(-1.5)"] * ("float" in dtype))

    def value(self, axes, dtype, depth):
        if depth <= 0 or self.chance(0.2):
            if axes and self.chance(0.06):
                return f"({self.pick(axes).name} + {self.index(axes)}).astype({dtype!r})"
            return self.read(axes, dtype, 1)
        if self.reductions_left and self.chance(0.12):
            return self.reduction(axes, dtype, depth - 1)
        if self.chance(0.08):
            return f"{self.value(axes, self.dtype(), depth - 1)}.astype({dtype!r})"
        if dtype in ("int32", "uint32") and self.chance(0.03):
            return f"tw.bitcast({self.read_fitted([[axis] for axis in axes], 'float32', 0)}, {dtype!r})"
        first = self.value(axes, dtype, depth - 1)
        if self.chance(0.2):
            return f"tw.where({self.condition(axes, depth - 1)}, {first}, {self.operand(axes, dtype, depth - 1)})"
        if self.chance(0.01):
            return f"tw.checked({first}, {self.condition(axes, 0)}, 'refused')"
        if dtype == "bool":
            return f"(~{first} {self.pick('&|^')} {self.condition(axes, depth - 1)})"
        if self.chance(0.2):
            maths = ["floor", "ceil", "rint", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos"]
            maths += ["rsqrt", "expm1", "log1p", "erfc"]
            return self.pick(["-", "abs", *([f"tw.{f}" for f in maths] if "float" in dtype else "~")]) + f"({first})"
        second = self.operand(axes, dtype, depth - 1)
        op = self.pick([*"++-**", "maximum", "minimum", *(["/"] if "float" in dtype else "&|^")])
        rare = ["//", "%", "**", *(["arctan2"] if "float" in dtype else ["<<", ">>"])]
        op = self.pick(rare) if self.chance(0.1) else op
        return f"tw.{op}({first}, {second})" if op.isidentifier() else f"({first} {op} {second})"

    def product(self, axes, taps, dtype):
        """The term of a contraction: each operand moves with its own share of the axes, and some taps slide."""
        left, right = [], []
        for axis in axes:
            for side in self.pick([[left], [right], [left], [right], [left, right]]):
                side.append([axis])
        for tap in taps:
            right.insert(self.random.randint(0, len(right)), [tap])
            sliding = [group for group in left if len(group) == 1 and group[0] in axes]
            if sliding and self.chance(0.5):
                sliding[-1].append(tap)
            else:
                left.insert(self.random.randint(0, len(left)), [tap])
        if dtype == "int32" and self.chance(0.8):
            return " * ".join(self.quantised(side, axes) for side in (left, right))
        if "float" in dtype and taps and self.chance(0.15):
            return f"{self.read_fitted(left, dtype, 1)} * {self.unpacked([axis for (axis,) in right], taps, dtype)}"
        return " * ".join(self.read_fitted(side, dtype, 1) for side in (left, right))

    def unpacked(self, axes, taps, dtype):
        """A weight of 4 or 8 bits times the scale of its group, in place or from a stage of its own."""
        along, own = self.pick(taps), self.chance(0.4)

        def read(stored, by):
            n = along.extent
            count = self.derived(f"({n.text} + {by - 1}) // {by}", -(-n.value // by), [n])
            name = self.tensor([count if axis is along else axis.extent for axis in axes], stored, 0).name
            return f"{name}[{listed(f'{axis.name} // {by}' if axis is along else axis.name for axis in axes)}]"

        code = read("int8", 1) if self.chance(0.4) else f"({read('uint8', 2)} >> 4 * ({along.name} % 2) & 15)"
        value = f"({code}.astype({dtype!r}) * {read(dtype, self.pick([2, 4, 8]))})"
        if own:
            return f"tw.compute({extents(axes)}, {function(axes, value)})[{listed(axis.name for axis in axes)}]"
        return value

    def quantised(self, groups, axes):
        """A narrow integer as int32, perhaps less a zero point: a number, or one for each point of some axes."""
        value = self.read_fitted(groups, self.pick(["int8", "uint8"] * 3 + ["int16"]), 1) + ".astype('int32')"
        if self.chance(0.2):
            some = [[axis] for axis in axes if self.chance(0.4)]
            return f"({value} - {self.read_fitted(some, self.pick(['int8', 'uint8']), 0)}.astype('int32'))"
        return self.pick([value, value, f"({value} - 3)", f"({value} + 128)", f"({value} & 15)"])

    def reduction(self, axes, dtype, depth):
        self.reductions_left -= 1
        taps = self.axes("r", self.pick([1, 1, 2, 2, 3]), TAPS, axes)
        kinds = ["sum"] * 6 + ["max", "max", "min", "prod"] + ["argmax", "argmin"] * (1 + ("int" in dtype))
        kind = "reduce" if dtype != "bool" and self.chance(0.15) else self.pick(kinds)
        over = self.dependent_extents(axes, taps) if self.chance(0.2) else extents(taps)
        if kind == "reduce":
            return self.own_reduction(axes, taps, over, dtype, depth)
        if kind == "sum" and self.chance(0.6):
            term = self.product(axes, taps, "int32" if self.chance(0.1) else dtype)
        else:
            term = self.value([*axes, *taps], self.usual if kind.startswith("arg") else dtype, depth)
        where = f", where={function(taps, self.condition([*axes, *taps], 0))}" if self.chance(0.25) else ""
        return f"tw.{kind}({function(taps, term)}, {over}{where}).astype({dtype!r})"

    def dependent_extents(self, axes, taps):
        """Each at most the tap's own extent, or now and then one more, for a check to refuse. Some are negative."""
        texts = [tap.extent.text for tap in taps]
        at = self.random.randrange(len(taps))
        if self.chance(0.5):
            texts[at] = f"tw.minimum({self.index(axes)}, {texts[at]})"
        else:
            loaded = self.read(axes, self.pick(["int32", "int64", "uint8", "int8"]), 0)
            texts[at] = f"({loaded}.astype('int64') % ({texts[at]} + {self.pick([2, 2, 2, 2, 3])}) - 1)"
        return listed(texts)

    def own_reduction(self, axes, taps, over, dtype, depth):
        """Combiners that are exact in any order, or that only add floats."""
        term, kinds, combine, init = self.pick(COMBINERS)
        gathered = "float32" if "float16" in dtype else dtype
        term = term.format(*[self.value([*axes, *taps], each or gathered, depth) for each in kinds])
        combine = combine.format(outer=self.value(axes, "int32", 0)) if "{" in combine else combine
        where = f", where={function(taps, self.condition([*axes, *taps], 0))}" if self.chance(0.25) else ""
        text = f"tw.reduce({function(taps, term)}, {over}, combine=lambda a, b: {combine}, init={init}{where})"
        if init.startswith("("):
            text = self.pick([f"{text}[0]", f"{text}[1]", f"(lambda t: t[0] - t[1])({text})"])
        return f"{text}.astype({dtype!r})"

    # Stages

    def stage(self, shape, dtype):
        """Of any shape, if `shape` is None."""
        name = self.name("s")
        if dtype != "bool" and self.chance(0.28):
            shape, text = self.scatter(shape, dtype)
        elif dtype != "bool" and shape != () and shape != [] and self.chance(0.25):
            return self.scan(name, shape, dtype)
        else:
            axes = [Axis(self.name("i"), size) for size in shape or ()]
            axes = self.axes("i", self.pick([2, 1, 1, 2, 2, 3, 3, 4, 0]), EXTENTS) if shape is None else axes
            shape, body = [axis.extent for axis in axes], self.body(axes, dtype)
            text = f"tw.compute({extents(axes)}, {function(axes, body)}"
        self.lines.append(f"{name} = {text}, name={name!r})")
        self.tensors.append(Tensor(name, tuple(shape), dtype))
        return self.tensors[-1]

    def scan(self, name, shape, dtype):
        axes = [Axis(self.name("i"), size) for size in shape or ()] or self.axes("i", self.pick([2, 1, 2, 3]), EXTENTS)
        along = self.random.randrange(len(axes))
        cells, count = axes[:along] + axes[along + 1 :], self.pick([1, 1, 1, 2])
        states = [
            Tensor(f"prev[{n}]" if count > 1 else "prev", tuple(x.extent for x in cells), dtype) for n in range(count)
        ]
        steps = [self.step(axes, cells, self.pick(states), dtype) for _ in states]
        starts = [str(self.start([axis.extent for axis in cells], dtype)) for _ in states]
        step, init = (listed(each) if count > 1 else each[0] for each in (steps, starts))
        text = f"tw.scan({extents(axes)}, lambda prev, {function(axes, step)[7:]}, axis={along}, init={init}, "
        text += f"reverse={self.chance(0.3)}, dtype={dtype!r}, name={name!r})"
        self.lines.append(f"{name} = {text}{self.pick(['[0]', '[1]']) if count > 1 else ''}")
        self.tensors.append(Tensor(name, tuple(axis.extent for axis in axes), dtype))
        return self.tensors[-1]

    def step(self, axes, cells, state, dtype):
        """Of a scan: the state at this cell, at another, or summed over a dimension; and then something new."""
        at = [axis.name for axis in cells]
        earlier = f"{state.name}[{listed(at)}]"
        if cells and self.chance(0.2):
            earlier = self.read_again(state, axes)
        elif cells and self.chance(0.2):
            dim, tap = self.random.randrange(len(cells)), self.name("r")
            tap, at[dim] = Axis(tap, cells[dim].extent), tap
            term = f"{state.name}[{listed(at)}] * {self.read_fitted([[tap], [cells[dim]]], dtype, 0)}"
            earlier = f"tw.sum({function([tap], term)}, {extents([tap])}).astype({dtype!r})"
            earlier = f"tw.tanh({earlier} / 8)" if "float" in dtype else earlier
        new = self.value(axes, dtype, self.pick([0, 0, 1, 2]))
        forms = [f"{earlier} + {new}"] * 3 + [f"tw.maximum({earlier}, {new})", f"{new} - {earlier}"]
        forms += [f"{earlier} * {0.5 if 'float' in dtype else 3} + {new}"] * 2
        return self.pick(
            [*forms, f"tw.where({self.condition(axes, 0)}, {new}, {earlier})"] if self.chance(0.2) else forms
        )

    def body(self, axes, dtype):
        if self.reductions_left and self.chance(0.12):  # too long a text to come up often by itself
            self.reductions_left -= 1
            taps = self.axes("r", self.pick([1, 1, 2]), TAPS, axes)
            return f"tw.sum({function(taps, self.product(axes, taps, 'int32'))}, {extents(taps)}).astype({dtype!r})"
        if not (self.reductions_left and self.chance(0.45)):
            return self.value(axes, dtype, self.pick([0, 1, 1, 2, 2, 3]))
        total = self.reduction(axes, dtype, self.pick([0, 0, 1, 2]))
        if dtype == "bool" or self.chance(0.6):
            return total
        other = self.operand(axes, dtype, 0)
        return self.pick([f"{total} + {other}", f"tw.where({self.condition(axes, 0)}, {total}, {other})"])

    def start(self, shape, dtype):
        """The `init` of a scatter."""
        if self.chance(0.6):
            return self.pick([0, 0, 0, 1, 3])
        read = [each for each in self.tensors if each.shape == tuple(shape) and each.dtype == dtype]
        if read and self.chance(0.7):
            return self.pick(read).name
        return self.tensor(shape[self.pick([0, 0, 0, 1]) :], dtype, self.pick([0, 0, 1])).name

    def scatter(self, shape, dtype):
        points = self.axes("p", self.pick([1, 2, 2, 3]), EXTENTS[:-3])
        taps = self.axes("t", self.pick([1, 0, 1, 2]), TAPS[:6], points)
        over = points + taps
        groups = [[point] for point in points]
        for group in groups[::-1][: self.random.randint(0, len(taps))]:
            group.append(taps.pop())
        groups = groups if shape is None else (groups + [[]] * len(shape))[: len(shape)]
        at, reached = [], []
        for group in groups:
            index, size = self.affine(group)
            crop = self.pick([0, 0, 0, 1, 2])
            at.append(self.position(over) if self.chance(0.2) else f"{index} - {crop}" if crop else index)
            reached.append(self.derived(f"{size.text} - {2 * crop}", size.value - 2 * crop, [size]))
        if shape is None:
            small = math.prod(size.value for size in reached) < 8 * self.most_points
            shape = reached if small else [fixed(7)] * len(reached)
        combine = self.pick(["add", "add", "add", "max", "min", "set", "set"])
        if combine == "add" and self.chance(0.6):
            value = self.product(points, over[len(points) :], dtype)
        else:
            value = self.value(over, dtype, self.pick([0, 0, 1, 2]))
        if self.chance(0.3):
            self.random.shuffle(over)
        options = [f"combine={combine!r}", f"init={self.start(shape, dtype)}"]
        options += [f"dtype={dtype!r}"] * ("float16" not in dtype)
        options += [f"where={function(over, self.condition(over, 0))}"] if self.chance(0.2) else []
        options += ["outside='error'"] * self.chance(0.06)
        parts = [listed(size.text for size in shape), extents(over), function(over, listed(at)), function(over, value)]
        return shape, f"tw.scatter({', '.join(parts + options)}"


def random_op(random, large=False):
    """The source of a function `fuzzed`; its tensors, as (shape, dtype, whether constant); and the sizes to run."""
    writer = Writer(random, large)
    results = [writer.stage(None, writer.usual).name]
    if writer.chance(0.1):
        earlier = [tensor.name for tensor in writer.tensors[:-1] if tensor.name.startswith("s")]
        results.append(writer.pick(earlier) if earlier else writer.stage(None, writer.dtype()).name)
    lines = [*writer.lines, f"return {', '.join(results)}"]
    header = f"def fuzzed({', '.join(name for name, *_ in writer.arguments)}):"
    return "\n    ".join([header, *lines]), [tuple(rest) for _, *rest in writer.arguments], writer.sizes
