"""Chainer's way of checking a Function's inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def run(label: str, check: Callable[[Any], None], arrays: Sequence[Any]) -> None:
    """Call a Function's `check_type_forward` on its input arrays."""
    check(arrays)
