"""Images of one row, small enough to work out by hand."""

import numpy as np


def row(values, dtype="float32"):
    """One image of height 1, with a channel for each list."""
    return np.array(values, dtype, ndmin=2)[None, :, None]


def wide(value):
    return 1, value
