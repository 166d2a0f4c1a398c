"""What a frozen model says of its data: the values of black and white pixels, and the labels' names."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Graph, Pixels, Shade
from minilow.utils.arguments import real, require
from minilow.utils.lengths import Shape

PixelsLike = Sequence[float | Sequence[float] | np.ndarray] | np.ndarray
_PROPERTIES = {"pixels": "minilow.pixels", "classes": "minilow.classes"}  # their keys in ONNX's metadata


def checked_pixels(pixels: PixelsLike, inputs: Sequence[Spec]) -> Pixels:
    """Return (black, white) as floats or tuples of floats. They must suit one of the inputs."""
    pair = pixels.tolist() if isinstance(pixels, np.ndarray) else pixels
    if not isinstance(pair, (tuple, list)):
        raise TypeError(f"pixels must be (black, white), got {pixels!r}")
    require(len(pair) == 2, f"pixels must be (black, white), got {pixels!r}")
    black = _shade(pair[0])
    white = _shade(pair[1])
    misfits = [_misfit((black, white), x) for x in inputs]
    require(not all(misfits), misfits[0])
    require(np.not_equal(black, white).all(), f"pixels must differ for black and white, got {pixels!r}")
    return black, white


def _shade(shade: object) -> Shade:
    if isinstance(shade, np.ndarray):
        shade = shade.tolist()
    try:
        if isinstance(shade, (tuple, list)):
            return tuple(real("each value of pixels", value) for value in shade)
        return real("each value of pixels", shade)
    except OverflowError:
        raise ValueError("each value of pixels must fit a float") from None


def _misfit(pixels: Pixels, x: Spec) -> str:
    """Return why an input cannot take these pixels, or ''."""
    channels = channel_count(x.shape)
    low, high = type_range(x.dtype)
    for shade in pixels:
        if isinstance(shade, tuple) and len(shade) != channels:
            return f"pixels must have one value, or one for each of {channels} channels, got {shade}"
        if not all(low <= value <= high for value in np.ravel(shade).tolist()):
            return f"pixels must fit the input's {x.dtype}, from {low} to {high}, got {pixels}"
    return ""


def has_channels_last(shape: Sequence[int | None]) -> bool:
    """Return whether a sample can be a picture only as (height, width, channels), like TensorFlow's."""
    return len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)


def channel_count(shape: Shape) -> int:
    """Return the channels of a sample. One with fewer axes than (channels, height, width) is grey."""
    if has_channels_last(shape):
        return shape[2]
    return shape[0] if len(shape) > 2 else 1


def type_range(dtype: str) -> tuple[float, float]:
    """Return the least and the greatest finite value of a dtype."""
    if dtype == "bool":
        return 0, 1
    if np.dtype(dtype).kind == "f":
        greatest = float(np.finfo(dtype).max)
        return -greatest, greatest
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def checked_classes(classes: Iterable[str], scores: Shape) -> list[str]:
    """Return the names as a list. `scores` is the shape of one sample's first output.

    The labels run along its first or last axis, as in a segmentation's (labels, height, width) or a language
    model's (tokens, labels). Axes of length 1 do not count.
    """
    if not isinstance(classes, Iterable) or isinstance(classes, (str, bytes, Set, Mapping)):
        raise TypeError(f"classes must be a list of names in the order of their labels, got {classes!r}")
    names = list(classes)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"each name in classes must be a string, got {name!r}")
    lengths = [n for n in scores if n != 1] or [1]
    require(
        len(names) in (lengths[0], lengths[-1]),
        f"classes must have a name for each of {' × '.join(map(str, lengths))} scores, got {len(names)}",
    )
    return [str(name) for name in names]  # not NumPy's strings


def to_properties(graph: Graph) -> dict[str, str]:
    """Return the pixels and classes that a graph has as ONNX's metadata, whose values are JSON."""
    values = {key: getattr(graph, name) for name, key in _PROPERTIES.items()}
    return {key: json.dumps(value) for key, value in values.items() if value is not None}


def from_properties(properties: Mapping[str, str]) -> dict[str, Any]:
    """Return the unchecked `pixels` and `classes` that ONNX's metadata has, by those names."""
    return {name: json.loads(properties[key]) for name, key in _PROPERTIES.items() if key in properties}
