"""Random image pipelines: stencils on each other's results, with every kind of edge, and changes of resolution."""

from typing import NamedTuple


class Image(NamedTuple):
    name: str
    planes: int  # 0 if it has no such axis
    height: str
    width: str


def _read(image, row, column, edge):
    plane = "k, " if image.planes else ""
    if edge == "clamp":
        row, column = f"tw.clip({row}, 0, {image.height} - 1)", f"tw.clip({column}, 0, {image.width} - 1)"
    read = f"{image.name}[{plane}{row}, {column}]"
    if edge == "zero":
        inside = f"({row} >= 0) & ({row} < {image.height}) & ({column} >= 0) & ({column} < {image.width})"
        return f"tw.where({inside}, {read}, 0)"
    return read


def _stage(random, images, name):
    source = images[-1]
    kind = random.choice(["valid", "valid", "same", "same", "same", "down", "up", "sum"])
    edge = "" if kind == "valid" else random.choice(["clamp", "clamp", "zero"])
    height, width, row, column = source.height, source.width, "i", "j"
    reach = random.choice([0, 1, 2, 2, 4])
    offsets = range(-reach, reach + 1)
    if kind == "valid":
        height, width, offsets = f"({height} - {reach})", f"({width} - {reach})", range(reach + 1)
    elif kind == "down":
        height, row = f"({height} // 2)", "2 * i"
    elif kind == "up":
        height, row = f"({height} * 2)", "i // 2"
    terms = []
    for weight in range(2, random.randint(3, 5)):
        at = f"{row} + {random.choice(offsets)}", f"{column} + {random.choice(offsets)}"
        terms.append(f"{weight} * {_read(source, *at, edge)}")
    if kind == "sum":
        terms[0] = f"tw.sum(lambda r: {_read(source, 'i + r - 1', 'j', edge)}, {reach + 2})"
    if not random.randrange(3):  # a stage that is read at two depths of the pipeline
        terms.append(_read(random.choice(images), "i", "j", "clamp"))
    planes = max(source.planes, random.choice([0, 0, 0, 3]))
    body = " + ".join(terms)
    if planes:
        line = f"tw.compute(({planes}, {height}, {width}), lambda k, i, j: {body}, name={name!r})"
    else:
        line = f"tw.compute(({height}, {width}), lambda i, j: {body}, name={name!r})"
    return Image(name, planes, height, width), f"{name} = {line}"


def random_pipeline(random):
    """As `random_op`. Integers wrap, so any order of evaluation gives the same values."""
    sizes = {"H": random.choice([9, 17, 24, 41, 70]), "W": random.choice([18, 33, 64, 150, 300])}
    is_symbolic = not random.randrange(3)
    images = [Image("image", random.choice([0, 0, 0, 3]), "h", "w")]
    lines = ["def fuzzed(image):", "h, w = image.shape[-2:]"]
    for number in range(random.randint(2, 5)):
        image, line = _stage(random, images, f"s{number}")
        images.append(image)
        lines += [f"tw.require(({image.height} > 0) & ({image.width} > 0))", line]
    shape = (*[3] * bool(images[0].planes), *(sizes if is_symbolic else sizes.values()))
    source = "\n    ".join([*lines, f"return {images[-1].name}"])
    return source, [(shape, random.choice(["int32", "int32", "uint16"]), False)], sizes if is_symbolic else {}
