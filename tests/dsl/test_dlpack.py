"""Tensors that speak only DLPack."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright.dsl.dlpack import opened
from tilewright.dsl.dtypes import DTYPES

double = tw.op(lambda x: x + x)


class Producer:
    """A bfloat16 tensor of another library."""

    def __init__(self, array, versioned=True):
        self._bits, self._versioned = array.view(np.uint16), versioned

    def __dlpack__(self, **options):
        if options and not self._versioned:
            raise TypeError("this version takes no keywords")
        capsule = self._bits.__dlpack__(**options)
        opened(capsule)[0].code = 4
        return capsule

    def __dlpack_device__(self):
        return self._bits.__dlpack_device__()


@pytest.mark.parametrize("versioned", [True, False])
def test_bfloat16_as_an_input_and_as_a_constant(run, versioned):
    x = np.array([1.5, -2, 1e30], DTYPES["bfloat16"])[::-1]
    assert_same(run(double, Producer(x, versioned)), x + x)
    assert_same(double.reference(tw.const(Producer(x, versioned))), x + x)


def test_bfloat16_as_an_output():
    x, out = np.ones((2, 3), DTYPES["bfloat16"])
    double(x, out=Producer(out))
    assert out.tolist() == [2, 2, 2]


@pytest.mark.slow
def test_pytorch_describes_bfloat16_so():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    only_dlpack = type("OnlyDlpack", (), {"__dlpack__": staticmethod(tensor.__dlpack__)})()
    assert double(only_dlpack).tolist() == [3, -4]
