"""Reductions across a work-group."""

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize("items", [1, 64, 256])
def test_a_maximum_across_a_work_group(items, opencl):
    from tilewright.runtime.opencl.devices import all_devices, flaw_of

    greatest = tw.op(lambda x: tw.max(lambda r: x[r], x.shape[0]))
    schedule = tw.Schedule().split("r", items).reduce_across("r_inner")
    for position in [position for position, device in enumerate(all_devices()) if not flaw_of(device)]:
        assert greatest(-np.arange(1, 301, dtype=np.float32), schedule=schedule, target=f"opencl:{position}") == -1
