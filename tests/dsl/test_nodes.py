"""The table of shared nodes."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.processes import in_child, while_another_thread_holds
from tests.support import need
from tilewright.declare import program_of
from tilewright.dsl import nodes
from tilewright.dsl.expr import Call, Read
from tilewright.dsl.fingerprint import contents
from tilewright.dsl.index import ZERO, Index, as_index, fresh_var, size_var
from tilewright.dsl.tensors import Constant

MANY_COMPILES = """
import gc, mmap, numpy as np, tilewright as tw

def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

for step in range(1300):
    before = resident() if step == 300 else None if step < 300 else before
    kernel = tw.compile(tw.op(lambda x: x + step), tw.spec((9 + step,), "int32"))
    assert kernel(np.ones(9 + step, np.int32))[-1] == step + 1
print(resident() - before)
"""


@pytest.mark.slow
def test_a_thousand_compiles_keep_under_50_megabytes():
    need(Path("/proc/self/statm").exists(), "memory use is read from /proc")
    result = subprocess.run([sys.executable, "-c", MANY_COMPILES], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 50e6


def test_a_copy_or_a_pickle_of_a_node_is_the_node():
    index = (fresh_var("i").index * size_var("n").index + 3) // 4
    for node in index, Call("add", (index, ZERO)):
        assert node is copy.copy(node) is copy.deepcopy(node) is pickle.loads(pickle.dumps(node))


def test_nodes_whose_fields_hash_alike_stay_apart():
    assert hash(-1) == hash(-2)
    terms = ((fresh_var("i"), 1),)
    first, second = Index(terms, -1), Index(terms, -2)
    assert first is not second and Index(terms, -1) is first
    del first
    assert Index(terms, -1).offset == -1 and Index(terms, -2) is second


def test_the_table_keeps_the_living_and_nothing_of_the_dead():
    kept, array = as_index(10**15), Constant("w", (), np.dtype("int8"), np.zeros((), "int8"))
    Call("neg", (Read(array, ()),))
    watched = weakref.ref(array)
    del array
    assert watched() is None
    gc.collect()
    room = Index._table.room
    for offset in range(5 * room):
        as_index(10**14 + offset)
    assert len(Index._table) <= 2 * room and as_index(10**15) is kept


def test_threads_that_build_the_same_node_get_one():
    barrier = threading.Barrier(2)

    class Slow(nodes.Node):
        def __init__(self, field):
            barrier.wait(10)

    built = []
    threads = [threading.Thread(target=lambda: built.append(Slow(1))) for _ in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert built[0] is built[1]


def test_a_child_forked_while_a_node_is_built_can_build_its_own():
    with while_another_thread_holds(nodes._creating):
        assert in_child(lambda: fresh_var("i").name) == "i"


def test_axes_of_other_processes_keep_their_order_and_meet_none_of_ours():
    theirs = in_child(lambda: [fresh_var("i") for _ in range(1000)][::100])
    ours = fresh_var("i")
    assert sorted([ours, *theirs], key=lambda var: var.order) == [*theirs, ours]
    assert in_child(lambda: fresh_var("i")) is not in_child(lambda: fresh_var("i"))


def test_a_program_from_another_process_is_the_same_program():
    def traced():
        return program_of(tw.ops.deconv2d, tw.spec(("n", 2, "h", 5)), tw.spec((2, 3, 3, 3)), stride=2)

    assert contents(in_child(traced)) == contents(traced())
