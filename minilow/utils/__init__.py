"""Helpers for people who write their own functions."""

from minilow.utils import conv, type_check

__all__ = ["conv", "type_check"]
