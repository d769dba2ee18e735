"""Every change that a function could notice is seen, and what cannot be watched is doubt."""

import textwrap

import pytest

from tilewright.watch import watch

PRELUDE = """
import dataclasses, functools, math, operator, os, random, time, types, typing
import numpy as np
import tilewright as tw

def close_over(value):
    def change(new):
        nonlocal value
        value = new
    return (lambda x: x * value), change

class Layer:
    shift = 1
    def __init__(self):
        self.gains = [2]
    @property
    def gain(self):
        return self.gains[0] + k
    def __call__(self, x):
        return x * self.gain + self.shift

@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 2.0

k = 1
"""

CHANGES = {
    "global": ("f = lambda x: x * k", "k = 2"),
    "equal of another type": ("f = lambda x: x * k", "k = 1.0"),
    "deleted global": ("f = lambda x: x * k", "del k"),
    "global of an inner lambda": ("f = lambda x: tw.compute(3, lambda i: [x[i] * k for _ in range(2)][0])", "k = 2"),
    "shadowed builtin": ("f = lambda x: abs(x)", "abs = operator.neg"),
    "cell": ("f, change = close_over(2)", "change(3)"),
    "cell of a helper": ("g, change = close_over(2); f = lambda x: g(x)", "change(3)"),
    "global of an op": ("g = tw.op(lambda x: x * k); f = lambda x: g(x)", "k = 2"),
    "global of a gradient": ("g = tw.grad(tw.op(lambda x: x * k)); f = lambda x: g(x, x)", "k = 2"),
    "attribute of an op": ("g = tw.op(lambda x: x); g.k = [1]; f = lambda x: x * g.k[0]", "g.k[0] = 2"),
    "code": ("f = lambda x: x", "f.__code__ = (lambda x: -x).__code__"),
    "default": ("f = lambda x, k=[1]: x * k[0]", "f.__defaults__[0][0] = 2"),
    "keyword default": ("f = lambda x, *, k=1: x * k", "f.__kwdefaults__['k'] = 2"),
    "attribute of a function": ("f = lambda x: x * f.k; f.k = 1", "f.k = 2"),
    "nested element": ("d = {'a': ([1],)}; f = lambda x: x * d['a'][0][0]", "d['a'][0][0] = 2"),
    "new key": ("d = {}; f = lambda x: x * d.get('a', 1)", "d['a'] = 2"),
    "renamed key": ("d = {'a': 1}; f = lambda x: x * d.get('a', 5)", "d['b'] = d.pop('a')"),
    "set": ("s = {1}; f = lambda x: x * len(s)", "s.add(2)"),
    "array": ("w = np.zeros(9); f = lambda x: x * tw.const(np.exp(w))", "w[4] = -0.0"),
    "array under a view": ("w = np.ones(9); v = w[::2]; f = lambda x: x * tw.const(v)", "w[4] = 2"),
    "dtype of an array": ("w = np.ones(4, 'f'); f = lambda x: x * tw.const(w)", "w.dtype = 'i'"),
    "constant": ("w = tw.const([1.0]); f = lambda x: tw.ops.relu(x * w * math.pi)", "w = tw.const([2.0])"),
    "module": ("m = types.ModuleType('m'); m.k = 1; m.file = os; f = lambda x: x * m.k", "m.k = 2"),
    "namespace": ("n = types.SimpleNamespace(k=1, file=os); f = lambda x: x * n.k", "n.k = 2"),
    "passed namespace": ("n = types.SimpleNamespace(k=1); f = lambda x: (lambda m: x * m.k)(n)", "n.k = 2"),
    "named tuple": ("n = typing.NamedTuple('N', [('k', list)])([1]); f = lambda x: x * n.k[0]", "n.k[0] = 2"),
    "class": ("f = lambda x: x + Layer.shift", "Layer.shift = 2"),
    "class through an instance": ("n = Layer(); f = lambda x: x + n.shift", "Layer.shift = 2"),
    "instance over its class": ("n = Layer(); f = lambda x: x + n.shift", "n.shift = 2"),
    "behind a property": ("n = Layer(); f = lambda x: x * n.gain", "k = 2"),
    "callable object": ("f = Layer()", "f.gains[0] = 3"),
    "bound method": ("n = Layer(); f = n.__call__", "Layer.shift = 2"),
    "slot": ("s = Settings(); f = lambda x: x * s.gain", "s.gain = 3.0"),
    "passed slot": ("f = functools.partial(lambda x, s: x * s.gain, s=Settings())", "f.keywords['s'].gain = 3.0"),
    "decorated": ("g = lambda x: x * k; f = functools.wraps(tw.exp)(lambda x: g(x))", "k = 2"),
}

DOUBTS = [
    "f = lambda x: x * random.random()",
    "f = lambda x: x * np.random.rand()",
    "r = np.random.default_rng(); f = lambda x: x * r.random()",
    "r = random.Random(); f = lambda x: x * r.random()",
    "f = lambda x: x * time.time()",
    "f = lambda x: x * int(os.environ['K'])",
    "f = lambda x: x * int(os.getenv('K'))",
    "f = lambda x: x * int(open('k').read())",
    "f = lambda x: x * tw.const(np.load('k.npy'))",
    "f = lambda x: tw.from_onnx('k.onnx')(x)",
    "f = lambda x: x * globals()['k']",
    "f = lambda x: x * eval('k')",
    "f = lambda x: x * f.__globals__['k']",
    "f = lambda x: getattr(np, 'pi') * x",
    "f = lambda x: (lambda module: module.pi)(np) * x",
    "f = lambda x: print(x) or x",
    "f = lambda x: Layer()(x)",
    "f = lambda x: x * undefined",
    "import weakref; gone = weakref.proxy(Layer()); f = lambda x: x if k else gone.gain",
    "many = dict.fromkeys(range(5000)); f = lambda x: x * len(many)",
    "many = (*range(5000), [1]); f = lambda x: x * many[-1][0]",
    "steps = iter([1, 2]); f = lambda x: x * next(steps)",
    "v = np.ones(4)[:1]; f = lambda x: x * v.base[3]",
    "v = np.array([[1]], object); f = lambda x: x * v[0, 0]",
    "v = np.zeros(2**23, 'b'); f = lambda x: x * v[0]",
    "g = np.frompyfunc(lambda v: k, 1, 1); f = lambda x: x * g(0)",
    "g = functools.cache(lambda: k); f = lambda x: x * g()",
    "Layer.gain = property(lambda self: random.random()); n = Layer(); f = lambda x: x * n.gain",
    "Layer.__getattr__ = lambda self, name: time.time(); n = Layer(); f = lambda x: x * n.now",
    """
    def f(x):
        from random import random
        return x * random()
    """,
]


def module_with(source):
    namespace = {"__name__": __name__}
    exec(PRELUDE + textwrap.dedent(source), namespace)
    return namespace


@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(source, change):
    namespace = module_with(source)
    watching = watch([namespace["f"]])
    exec("unrelated = 1", namespace)
    assert watching.sees_no_change()
    exec(change, namespace)
    assert not watching.sees_no_change()


@pytest.mark.parametrize("source", DOUBTS)
def test_what_cannot_be_watched_is_doubt(source):
    assert watch([module_with(source)["f"]]) is None
