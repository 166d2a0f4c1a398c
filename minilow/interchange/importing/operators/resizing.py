"""Resize and its older form, Upsample."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.functions.embedding import Take
from minilow.functions.resizing import ResizeImages
from minilow.interchange.importing.operators.elementwise import nearest_whole
from minilow.interchange.importing.operators.tools import beside, counted, listed, peek
from minilow.utils.arguments import choice, require

# From the index i of a pixel of the result to its place in x. `shrunk` divides by the scale.
_GRIDS: dict[str, Callable[..., Variable]] = {
    "half_pixel": lambda i, shrunk, old, new: shrunk(i + 0.5) - 0.5,
    "pytorch_half_pixel": lambda i, shrunk, old, new: (shrunk(i + 0.5) - 0.5) * (new > 1),
    "tf_half_pixel_for_nn": lambda i, shrunk, old, new: shrunk(i + 0.5),
    "align_corners": lambda i, shrunk, old, new: i * (old - 1) / F.clip(new - 1, 1, None),
    "asymmetric": lambda i, shrunk, old, new: shrunk(i),
}
# Whether a place that lies `rest` beyond one pixel takes the next.
_NEAREST: dict[str, Callable[..., Variable]] = {
    "floor": lambda rest: rest < 0,
    "ceil": lambda rest: rest > 0,
    "round_prefer_floor": lambda rest: rest > 0.5,
    "round_prefer_ceil": lambda rest: rest >= 0.5,
}


def _resize(
    x: Variable,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Any = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Variable:
    grid = choice("coordinate_transformation_mode", coordinate_transformation_mode, _GRIDS)
    choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch",))
    choice("antialias", antialias, (0,))
    choice("nearest_mode", nearest_mode, _NEAREST)
    choice("mode", mode, ("nearest", "linear", "cubic"))
    require(x.dtype.kind == "f" or mode == "nearest", f"it cannot interpolate {x.dtype}")
    by_size = sizes is not None and sizes.size > 0
    shape, factors = list(x.shape), dict.fromkeys(range(x.ndim), 1.0)
    for axis, n in zip(
        range(x.ndim) if axes is None else axes, listed(sizes if by_size else scales), strict=True
    ):
        shape[axis] = n if by_size else math.floor(x.shape[axis] * n)
        factors[axis % x.ndim] = None if by_size else n  # type: ignore[assignment]
    # With `sizes`, an axis that happens to keep its length may not at another size, unless it leads.
    moved = [
        axis
        for axis, factor in factors.items()
        if factor != 1
        and not (axis < 2 and peek(shape[axis]) == peek(x.shape[axis]) and (not axis or x.ndim > 2))
    ]
    whole = all(factor is None or factor % 1 == 0 for factor in factors.values())
    if whole and x.ndim == 4 and x.dtype.kind == "f" and set(moved) <= {2, 3}:
        repeats = not by_size and grid in ("half_pixel", "pytorch_half_pixel") and "round" in nearest_mode
        if mode == "nearest" and (repeats or (grid, nearest_mode) == ("asymmetric", "floor")):
            return ResizeImages(shape[2:], "nearest", False)(x)
        is_centred = grid == "half_pixel" or (
            grid == "pytorch_half_pixel" and (not by_size or min(shape[2:]) > 1)
        )
        if mode == "linear" and (is_centred or grid == "align_corners"):
            return ResizeImages(shape[2:], "bilinear", grid == "align_corners")(x)
    for axis in moved:
        place, last = _places(x.shape[axis], shape[axis], factors[axis], grid)
        if mode == "cubic":
            x = _cubic(x, axis, place, last, cubic_coeff_a, bool(exclude_outside))
            continue
        place = F.minimum(F.clip(place, 0, None), last)
        below = place.astype(np.int64)
        rest = place - below
        if mode == "nearest":
            x = Take(axis)(x, beside(below + _NEAREST[nearest_mode](rest), x))
        else:
            x = _weighted(x, axis, below, 1 - rest) + _weighted(x, axis, below + (rest > 0), rest)
    return x


def _resize_any(x: Variable, *inputs: Any, **attributes: Any) -> Variable:
    """A quantised file may interpolate its bytes themselves."""
    if x.dtype not in (np.int8, np.uint8) or attributes.get("mode") != "linear":
        return _resize(x, *inputs, **attributes)
    return nearest_whole(_resize(x.astype(np.float32), *inputs, **attributes)).astype(x.dtype)


def _places(size: int, length: int, factor: float | None, grid: str) -> tuple[Variable, Variable]:
    """Return where `length` new pixels lie among `size` old ones, and the last of those.

    A scale is a float32, and so are its places; those for a size are exact at ties.
    """
    dtype = np.float32 if factor else np.float64
    i = counted(0, length, dtype)
    # As Variables of the length of i, nothing that comes of these can pass for a constant in tracing.
    old, new = (counted(n, n + 1, dtype) + i * 0 for n in (size, length))
    return _GRIDS[grid](i, lambda n: n / factor if factor else n * old / new, old, new), old - 1


def _weighted(x: Variable, axis: int, pixels: Variable, weights: Variable) -> Variable:
    weights = weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return Take(axis)(x, beside(pixels, x)) * beside(weights, x)


def _cubic(x: Variable, axis: int, place: Variable, last: Variable, a: float, only_inside: bool) -> Variable:
    """Interpolate between four pixels, with Keys's kernel. The edge repeats, unless `only_inside`."""
    below = (place + 1).astype(np.int64).astype(place.dtype) - 1  # a cast rounds to 0, and a place is over −1
    pixels, weights = [], []
    for offset in -1, 0, 1, 2:
        pixel = F.minimum(F.clip(below + offset, 0, None), last)
        d = F.absolute(below + offset - place)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weight = near if offset in (0, 1) else far
        weights.append(weight * (pixel == below + offset) if only_inside else weight)
        pixels.append(pixel.astype(np.int64))
    total = functools.reduce(F.add, weights)
    return functools.reduce(F.add, [_weighted(x, axis, p, w / total) for p, w in zip(pixels, weights)])


def _upsample(x: Variable, scales: Any, *, mode: str = "nearest") -> Variable:
    """It is also Resize at opset 10, whose nearest pixel in shrinking is the later one."""
    for shrinks, nearest_mode in (False, "floor"), (True, "ceil"):
        factors = [n if (n < 1) == shrinks else 1 for n in listed(scales)]
        if set(factors) != {1}:
            x = _resize(
                x,
                None,
                factors,
                mode=mode,
                coordinate_transformation_mode="asymmetric",
                nearest_mode=nearest_mode,
            )
    return x


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": _resize_any, "Upsample": _upsample}
