"""From integers to the next layer's bit or code, exactly as evaluation rounds them, but with no floats.

A code rises or falls with a sum, so bisection on the float stages finds where it steps. A few steps are
kept as thresholds. Many lie along a line in fixed point. The floats round a few sums next to a tie the other
way, and those are listed. The list is searched only where the line comes that near to a tie.

Each function returns the lines that set `code`, which counts from 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minilow.inference.graph.bisection import first_passing
from minilow.interchange.c import stages
from minilow.interchange.c.source import CFile, affine, block
from minilow.interchange.c.stages import Stage

Codes = Callable[[np.ndarray], np.ndarray]
Span = tuple[int, int]

_FEW = 3  # thresholds, which are no slower than a line
_MOST_LISTED = 1024  # for a sum of two bytes
_NEVER = 2  # as the parity of the ties that go down


def _codes(after: Sequence[Stage], values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(stages.in_numpy(after, values.astype(np.float32))).astype(np.int64)


def _steps(codes: Codes, count: int, reach: np.ndarray) -> np.ndarray:
    """Return (count, channels): the least sums from −reach on that give 1 to `count`, or else reach + 1."""
    wanted = np.arange(1, count + 1)[:, None]
    beyond = np.tile(reach + 1, (count, 1))
    return first_passing(lambda sums: codes(sums) >= wanted, -beyond, beyond)


def of_level(source: CFile, after: Sequence[Stage], span: Span) -> list[str]:
    """For a `sum` that has few values, and uniform stages of any kind."""
    table = _codes(after, np.arange(span[0], span[1] + 1)).astype(np.uint8)
    return [f"const int32_t code = {source.array('table', table)}[{affine('sum', 1, -span[0])}];"]


def of_sum(source: CFile, after: Sequence[Stage], count: int, reach: int, offset: np.ndarray) -> list[str]:
    """For monotone stages on `sum` + offset, where the sum is at most `reach` in size."""
    falls = stages.falling(after)
    sign = np.where(falls, -1, 1)

    def codes(sums: np.ndarray) -> np.ndarray:
        return _codes(after, sign * sums + offset)

    channels = codes(np.zeros((1, 1), int)).shape[1]  # 1 if all are rounded alike
    steps = _steps(codes, count, np.full(channels, reach))
    if count > _FEW:
        slope, intercept = stages.as_line(after)
        if lines := _along_line(source, codes, steps, reach, sign, slope, intercept + slope * offset):
            return lines
    lines = [f"if ({source.per_channel('falls', falls)}) sum = -sum;"] if falls.any() else []
    if count == 1:
        threshold = source.per_channel("threshold", steps[0].astype(np.int32))
        return [*lines, f"const int32_t code = sum >= {threshold};"]
    table = source.row("thresholds", steps.T.astype(np.int32))
    return [*lines, f"const int32_t code = thresholds_reached(sum, {table}, {count});"]


def _floor(line: np.ndarray, shift: int, odd_ties: int) -> np.ndarray:
    """Return what `settle` gives, but for its list. Only a fraction's first 32 bits count."""
    whole = line >> shift
    fraction = line - (whole << shift)
    is_tie = (fraction >> max(shift - 32, 0)) == 0
    return whole - (is_tie & (whole % 2 == odd_ties))


def _along_line(
    source: CFile,
    codes: Codes,
    steps: np.ndarray,
    reach: int,
    sign: np.ndarray,
    slope: np.ndarray,
    intercept: np.ndarray,
) -> list[str] | None:
    """`codes` and `steps` are those of sign·sum. Return None if thresholds take less room."""
    count, channels = steps.shape
    least, greatest = codes(np.array([[-reach], [reach]]))
    span = int(least.min()), int(greatest.max())
    is_constant = greatest <= least
    slope = np.where(is_constant, 0, slope)
    intercept = np.where(is_constant, least + 0.5, intercept)
    extent = (abs(slope) * reach + abs(intercept)).max()
    if not extent < 2**30:
        return None
    # The multipliers must fit 32 bits, and the line 64.
    shift = int(min(30 - np.log2(max(abs(slope).max(), 2**-30)), 61 - np.log2(extent + 1)))
    multiplier = np.rint(np.ldexp(slope, shift)).astype(np.int64)
    # The multiplier's own rounding counts least from the middle of the sums that matter.
    middle = sign * ((steps[0].clip(-reach, reach) + steps[-1].clip(-reach, reach)) // 2)
    start = np.rint(np.ldexp(slope * middle + intercept, shift)).astype(np.int64) - multiplier * middle

    def line(sums: np.ndarray) -> np.ndarray:
        return sign * sums * multiplier + start

    def own_steps(odd_ties: int) -> np.ndarray:
        def own_codes(sums: np.ndarray) -> np.ndarray:
            return _floor(line(sums), shift, odd_ties).clip(*span)

        return _steps(own_codes, count, np.full(channels, reach))

    # The line is wrong for the sums between its own steps and the model's. Take the ties that leave fewest.
    gaps = {odd_ties: np.sort([steps, own_steps(odd_ties)], axis=0) for odd_ties in (_NEVER, 0, 1)}
    odd_ties = min(gaps, key=lambda each: np.ptp(gaps[each], axis=0).sum())
    begins, ends = gaps[odd_ties]
    widest = (count + 4) / abs(slope[multiplier != 0]).min(initial=1)  # of the sums between the clamps
    thresholds_are_smaller = (ends - begins).sum() > (count - _FEW) * channels
    keys_could_collide = min(widest, 2 * reach + 1) * channels > 2**32
    if thresholds_are_smaller or keys_could_collide:
        return None
    wrong = {(n, c) for k, c in np.argwhere(ends > begins) for n in range(begins[k, c], ends[k, c])}
    rising, channel = np.array(sorted(wrong), np.int64).reshape(-1, 2).T
    sums = rising * np.broadcast_to(sign, channels)[channel]
    wanted = np.array([codes(np.array([[n]]))[0, c] for n, c in zip(rising, channel)], np.int64)
    found = sums * multiplier[channel] + start[channel]
    keys = sums * channels + channel
    if (ties := _ties(source, found, wanted, shift, span, odd_ties, keys)) is None:
        return None
    address, margin = ties
    times = source.per_channel("multipliers", multiplier.astype(np.int32))
    plus = source.per_channel("starts", start + margin)
    key = f"(uint32_t)sum * {channels}u + (uint32_t)c" if channels > 1 else "(uint32_t)sum"
    return [
        f"const int64_t line = (int64_t)sum * {times} + {plus};",
        *_settled(address, margin, shift, key, span),
    ]


def _ties(
    source: CFile,
    lines: np.ndarray,
    wanted: np.ndarray,
    shift: int,
    span: Span,
    odd_ties: int,
    keys: np.ndarray,
) -> tuple[str, int] | None:
    """Return the address of Ties that make these values of a line give the `wanted` codes, and a margin.

    That is in the line's units. Return None if a value is not next to a tie.
    """
    if not len(lines) and odd_ties == _NEVER:
        return "", 0
    unit = 1 << max(shift - 32, 0)
    one = 1 << shift
    above = (lines + one // 2) >> shift
    margin = (int(abs(lines - (above << shift)).max(initial=0)) // unit + 2) * unit
    other = 2 * above - 1 - _floor(lines, shift, odd_ties)
    if margin >= one // 4 or (other.clip(*span) != wanted).any():
        return None
    listed = source.array("near_ties", np.sort(keys.astype(np.uint32))) if len(keys) else 0
    return source.structure("Ties", [f"{(margin << 32) >> shift}u", odd_ties, len(keys), listed]), margin


def _settled(ties: str, margin: int, shift: int, key: str, span: Span) -> list[str]:
    """Take `line`, which includes the margin, to `code`."""
    lines = [f"int32_t code = (int32_t)(line >> {shift});"]
    if ties:
        fraction = f"(uint32_t)(line >> {shift - 32})" if shift >= 32 else f"(uint32_t)line << {32 - shift}"
        near = f"RARELY(fraction < {(margin << 33) >> shift}u)"
        lines.append(f"const uint32_t fraction = {fraction};")
        lines.append(f"if ({near}) code = settle({ties}, code, fraction, {key});")
    return [*lines, f"code = clamp(code, {span[0]}, {span[1]});"]


def of_two_levels(
    source: CFile, after: Sequence[Stage], left: np.ndarray, right: np.ndarray
) -> list[str] | None:
    """For the float sum left[first] + right[second], where those two variables count from 0.

    Return None unless the codes lie on a plane, as they do if both sides have even steps.
    """
    if not stages.are_uniform(after):
        return None
    wanted = _codes(after, left[:, None] + right)
    span = int(wanted.min()), int(wanted.max())
    slope, intercept = (each.item() for each in stages.as_line(after))
    down, of_left = np.polyfit(range(len(left)), left.astype(float), 1)
    across, of_right = np.polyfit(range(len(right)), right.astype(float), 1)
    terms = np.array([slope * down, slope * across, slope * (of_left + of_right) + intercept])
    extent = abs(terms) @ [len(left), len(right), 1] + 1
    if not extent < 2**14:
        return None
    shift = int(31 - np.log2(extent))
    of_first, of_second, start = np.rint(np.ldexp(terms, shift)).astype(np.int64)
    line = np.arange(len(left))[:, None] * of_first + np.arange(len(right)) * of_second + start
    errors = {odd_ties: _floor(line, shift, odd_ties).clip(*span) != wanted for odd_ties in (_NEVER, 0, 1)}
    odd_ties = min(errors, key=lambda each: errors[each].sum())
    wrong = errors[odd_ties]
    keys = np.argwhere(wrong) @ [256, 1]
    if len(keys) > _MOST_LISTED:
        return None
    ties = _ties(source, line[wrong], wanted[wrong], shift, span, odd_ties, keys)
    if ties is None:
        return None
    address, margin = ties
    plane = f"const int32_t line = first * {of_first} + second * {of_second} + {start + margin};"
    return [
        plane.replace("+ -", "- "),
        *_settled(address, margin, shift, "(uint32_t)(first << 8 | second)", span),
    ]


def of_average(
    source: CFile, after: Sequence[Stage], step: float, span: Span, terms: int, in_floats: list[str]
) -> list[str] | None:
    """For the float sum of so many `terms`, each `step` times an integer within `span`. `sum` is theirs.

    Near a tie, the order of the terms decides, so there the lines `in_floats` set v to the code.
    Return None unless the codes lie along a line.
    """
    if not stages.are_uniform(after) or terms > 2**12:
        return None
    sums = np.arange(terms * min(span[0], 0), terms * max(span[1], 0) + 1)
    slope, intercept = (each.item() for each in stages.as_line(after))
    extent = abs(slope * step * sums).max() + abs(intercept) + 1
    if not extent < 2**20:
        return None
    shift = int(min(30 - np.log2(max(abs(slope * step), 2**-30)), 40))
    one = 1 << shift
    multiplier = round(slope * step * one)
    start = round(intercept * one)
    # The float sum is within `doubt` of the exact one: half a unit in the last place for each partial sum.
    doubt = (terms + 5) / 2 * 2**-24 * abs(step) * terms * max(map(abs, span))
    low, high = (_codes(after, step * sums + each) for each in (-doubt, doubt))
    ends = int(min(low.min(), high.min())), int(max(low.max(), high.max()))
    line = sums * multiplier + start
    codes = (line >> shift).clip(*ends)
    unsure = line[(codes != low) | (codes != high)]
    nearest_ties = (unsure + one // 2) // one * one
    margin = int(abs(unsure - nearest_ties).max(initial=-1)) + 1
    if margin >= one // 4:
        return None
    lines = [
        f"const int64_t line = (int64_t)sum * {multiplier} + {start + margin};".replace("+ -", "- "),
        f"int32_t code = clamp((int32_t)(line >> {shift}), {ends[0]}, {ends[1]});",
    ]
    if margin:
        near = f"if (RARELY((line & {one - 1}) < {2 * margin}))"
        lines += block(near, [*in_floats, "code = (int32_t)v;"])
    return lines
