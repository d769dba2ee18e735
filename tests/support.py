"""Helpers shared by the tests."""

import cProfile
import gc
import os
import pstats
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def need(condition, reason):
    """Skip on a user's machine that lacks something; CI installs everything, so there it is a failure."""
    if not condition:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(f"{reason}, and CI may not skip this test")
        pytest.skip(reason)


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def calls_made(action):
    """A measure of work that does not depend on the machine."""
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls
