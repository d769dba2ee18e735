"""Tilewright."""

from tilewright.dsl.errors import Error

__all__ = ["Error"]
