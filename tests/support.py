"""Helpers shared by the tests."""

import os

import pytest


def need(condition, reason):
    """Skip on a user's machine that lacks something; CI installs everything, so there it is a failure."""
    if not condition:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(f"{reason}, and CI may not skip this test")
        pytest.skip(reason)
