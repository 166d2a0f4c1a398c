"""From an integer sum to the next layer's bit or code, exactly as evaluation rounds it, but with no floats.

The code rises or falls with the sum, so bisection on the float stages finds where it steps. A few steps are
kept as thresholds. Many lie along a line, but for the few sums that float rounding moves, which are listed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minilow.inference.graph.bisection import first_passing
from minilow.interchange.c import stages
from minilow.interchange.c.source import CFile, loop
from minilow.interchange.c.stages import Stage

_SHIFT = 48  # fraction bits of a line, whose codes then fit int64 many times over
_LINE_BYTES, _EXCEPTION_BYTES, _THRESHOLD_BYTES = 24, 5, 4  # for each channel

Codes = Callable[[np.ndarray], np.ndarray]


def _steps(codes: Codes, count: int, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Return (count, channels): the least sums that reach the codes 1 to `count`, or else `most` + 1."""
    wanted = np.arange(1, count + 1)[:, None]
    return first_passing(lambda sums: codes(sums) >= wanted, least - 1 + 0 * wanted, most + 1 + 0 * wanted)


def exactly(source: CFile, after: Sequence[Stage], count: int, reach: int) -> list[str]:
    """Return the lines that set `code`, from 0 to `count`, from `sum`, which is at most `reach` in size."""
    falls = stages.falling(after)
    sign = np.where(falls, -1, 1)

    def codes(sums: np.ndarray) -> np.ndarray:
        return np.nan_to_num(stages.in_numpy(after, (sign * sums).astype(np.float32))).astype(np.int64)

    most = np.full(codes(np.zeros((1, 1), int)).shape[1], reach)
    steps = _steps(codes, count, -most, most)
    lines = [f"if ({source.per_channel('falls', falls)}) sum = -sum;"] if falls.any() else []
    if count == 1:
        return [
            *lines,
            f"const int32_t code = sum >= {source.per_channel('threshold', steps[0].astype('i4'))};",
        ]
    if line := _along_line(source, codes, steps, reach, sign, *stages.as_line(after)):
        return lines + line
    table = source.per_channel("thresholds", steps.T.astype(np.int32), "code")
    return [*lines, "int32_t code = 0;", f"while (code < {count} && sum >= {table}) code++;"]


def _along_line(
    source: CFile,
    codes: Codes,
    steps: np.ndarray,
    reach: int,
    sign: np.ndarray,
    slope: np.ndarray,
    intercept: np.ndarray,
) -> list[str] | None:
    """Return None if thresholds take less room."""
    inside = (-reach < steps) & (steps <= reach)  # beyond the first and the last of these, nothing changes
    first = np.where(inside, steps - 1, reach).min(axis=0)
    last = np.maximum(np.where(inside, steps, -reach).max(axis=0), first)
    slope = sign * slope * (last > first)
    start = np.where(last > first, slope * first + intercept, codes(first[None])[0])
    if not (abs(start) + abs(slope) * (last - first) < 2 ** (62 - _SHIFT)).all():
        return None
    multiplier, offset = (np.rint(np.ldexp(each, _SHIFT)).astype(np.int64) for each in (slope, start))

    def line(sums: np.ndarray) -> np.ndarray:
        return np.maximum((sums - first) * multiplier + offset, 0) >> _SHIFT

    gaps = np.sort([steps.clip(first, last + 1), _steps(line, len(steps), first, last)], axis=0)
    room = (len(steps) * _THRESHOLD_BYTES - _LINE_BYTES) // _EXCEPTION_BYTES
    if (gaps[1] - gaps[0]).sum(axis=0).max() > room + len(steps):
        return None
    wrong = [
        {*(n for begin, end in ends.T for n in range(begin, end)), bottom, top}
        for ends, bottom, top in zip(gaps.transpose(2, 0, 1), first, last)
    ]
    width = max(map(len, wrong))
    sums = np.array([sorted(each) + [min(each)] * (width - len(each)) for each in wrong]).T
    differs = codes(sums) != line(sums)
    differing_first = np.argsort(~differs, axis=0, kind="stable")
    sums = np.take_along_axis(sums, differing_first, 0)[: differs.sum(axis=0).max()]
    if len(sums) > room:
        return None
    terms = {
        "first": first.astype("i4"),
        "last": last.astype("i4"),
        "multiplier": multiplier,
        "offset": offset,
    }
    low, high, times, plus = (source.per_channel(*term) for term in terms.items())
    lines = [
        f"sum = sum < {low} ? {low} : sum > {high} ? {high} : sum;",
        f"const int64_t line = ((int64_t)sum - {low}) * {times} + {plus};",
        f"int32_t code = line < 0 ? 0 : (int32_t)(line >> {_SHIFT});",
    ]
    if not len(sums):
        return lines
    odd_sum = source.per_channel("odd_sums", sums.T.astype(np.int32), "k")
    odd_code = source.per_channel("odd_codes", codes(sums).T.astype(np.uint8), "k")
    return lines + loop("k", len(sums), [f"if (sum == {odd_sum}) code = {odd_code};"])
