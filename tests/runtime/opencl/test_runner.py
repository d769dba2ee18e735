"""The order of calls on queues that do not keep it themselves."""

import time

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw

UNORDERED = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


@pytest.mark.parametrize("writer", ["a call", "the user", "a call on another queue"])
def test_a_write_does_not_overtake_an_earlier_read(opencl, writer):
    add = tw.compile(tw.ops.add, tw.spec((64,)), tw.spec((64,)), target=opencl)
    context = tw.to_device(np.ones(1, np.float32)).context
    if not context.devices[0].queue_properties & UNORDERED:
        pytest.skip("the device has no out-of-order queues")
    queue = cl.CommandQueue(context, properties=UNORDERED)
    x, late, other = (cl.array.to_device(queue, np.full(64, value, np.float32)) for value in (1, 0, 50))
    add(other, other, out=add(other, other)).get()
    if writer == "a call on another queue":
        x, other = x.with_queue(None), other.with_queue(cl.CommandQueue(context))
    late.add_event(gate := cl.UserEvent(context))
    try:
        first = add(x, late)
        if writer == "the user":
            cl.enqueue_copy(queue, x.data, other.data)
        else:
            add(other, other, out=x)
        queue.flush()
        other.queue.flush()
        time.sleep(0.1)  # room for the write to run early, if nothing holds it
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(first.get(), 1)
    assert_array_equal(x.get(other.queue), 50 if writer == "the user" else 100)
