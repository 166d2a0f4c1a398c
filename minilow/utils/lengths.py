"""Lengths that are not known until the call, and the arithmetic that shape rules do on them."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

Shape = tuple[Any, ...]  # of ints and Lengths
_VAST = 2**62


@dataclasses.dataclass(frozen=True, repr=False)
class Length:
    """factor·symbol + offset, where the symbol is 1 or more. What has no such form is UNKNOWN."""

    symbol: str | None
    factor: int = 1
    offset: int = 0

    def _changed(self, factor: int, offset: int) -> Length:
        return Length(self.symbol, factor, offset) if self.symbol else UNKNOWN

    def __add__(self, other: int | Length) -> Length:
        if not isinstance(other, Length):
            return self._changed(self.factor, self.offset + other)
        same = other.symbol == self.symbol
        return self._changed(self.factor + other.factor, self.offset + other.offset) if same else UNKNOWN

    def __sub__(self, n: int) -> Length:
        return self + -n

    def __mul__(self, n: int | Length) -> Length:
        return UNKNOWN if isinstance(n, Length) else self._changed(self.factor * n, self.offset * n)

    def __floordiv__(self, n: int) -> Length:
        return UNKNOWN if self.factor % n else self._changed(self.factor // n, self.offset // n)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        multiple = (self.symbol or "?") if self.factor == 1 else f"{self.factor}·{self.symbol}"
        return f"{multiple}{self.offset:+}" if self.offset else multiple


BATCH = Length("batch")
UNKNOWN = Length(None)


def is_known(shape: Shape) -> bool:
    return not any(isinstance(n, Length) for n in shape)


def least(n: int | Length) -> int:
    """Return the smallest that a length can be."""
    return n.factor + n.offset if isinstance(n, Length) else n


def may_equal(a: Shape, b: Shape) -> bool:
    """Return whether two shapes are equal, or have lengths that only the call can compare."""
    return a == b or len(a) == len(b) and all(m == n or UNKNOWN in (m, n) for m, n in zip(a, b))


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to, by NumPy's rules."""
    if len(set(shapes)) == 1:
        return shapes[0]
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        decided = set(lengths) - {1, UNKNOWN}
        if len(decided) > 1:
            raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
        otherwise = UNKNOWN if UNKNOWN in lengths else 1
        result.append(decided.pop() if decided else otherwise)
    return tuple(reversed(result))


def quotient(n: Any, m: Any) -> Any:
    """Return n / m, which must be whole at every call."""
    if UNKNOWN in (n, m):
        return UNKNOWN
    result = least(n) // least(m) if isinstance(m, Length) else n // m
    if result * m != n:
        raise ValueError(f"the length {n} must be a multiple of {m}")
    return result


def sliced(n: int | Length, part: slice) -> int | Length:
    """Return the length of a slice of an axis."""
    shortest = len(range(least(n))[part])
    longest = len(range(_VAST)[part])
    if not isinstance(n, Length) or shortest == longest:
        return shortest
    dropped = least(n) - shortest
    return n - dropped if dropped == _VAST - longest else UNKNOWN
