"""A frozen model as data: a list of steps that read and write numbered values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minilow.inference.graph.lengths import Shape, is_known, least
from minilow.kernels.window import Window
from minilow.utils.arrays import window_count

MAX_ELEMENTS = 2**30  # of one input or computed value, for each sample
# A value above LARGE elements may be at most MAX_GROWTH times the inputs, outputs and constants together.
LARGE, MAX_GROWTH = 2**26, 256
MAX_READS = 2**36  # windows × taps of one convolution or pooling
MAX_CONSTANT = 2**28  # elements of one weight
MAX_AXES = 16
FLOATS = ("float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")

Shade = float | tuple[float, ...]  # one value for all the channels, or one for each
Pixels = tuple[Shade, Shade]  # black and white


class Spec(NamedTuple):
    """The shape and dtype of a value. A packed one is 'signs' (±1), 'steps' (0 and 1) or 'integers'."""

    shape: Shape
    dtype: str
    packed_axis: int | None = None


@dataclass(eq=False)
class FrozenStep:
    """One use of the record named `op`. `settings` holds what JSON can, and `layer` is its link's path.

    `lengths` names the numbers among the settings that follow the inputs' sizes; see `following.py`.
    """

    op: str
    inputs: list[int]
    outputs: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    layer: str = ""
    lengths: list[dict[str, Any]] = field(default_factory=list)

    @property
    def reads(self) -> list[int]:
        """The values that it needs, or needs the lengths of."""
        return [*self.inputs, *(value for length in self.lengths for value, _ in length["of"])]


@dataclass
class Graph:
    """The inputs, whose shapes leave out the batch axis, are the values 0, 1, ...

    `outputs` is the number of a value, or a list of such outputs. `dynamic` is empty, or has for each input
    the axes that may take other lengths than these. `pixels` and `classes` are those of `freeze`.
    """

    inputs: list[Spec]
    steps: list[FrozenStep]
    outputs: Any
    dynamic: list[list[int]] = field(default_factory=list)
    pixels: Pixels | None = None
    classes: list[str] | None = None

    def prune(self) -> None:
        """Drop the steps that no output depends on."""
        self.steps = needed(self.steps, self.outputs)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield what nested lists and tuples hold."""
    if isinstance(tree, (list, tuple)):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested lists and tuples as tuples, with `change` applied to what they hold."""
    return (
        tuple(mapped(change, branch) for branch in tree) if isinstance(tree, (list, tuple)) else change(tree)
    )


def needed(steps: list[Any], outputs: Any) -> list[Any]:
    """Return, in order, the steps or traced calls that `outputs` depend on."""
    values, kept = set(leaves(outputs)), []
    for step in reversed(steps):
        if values.intersection(step.outputs):
            values.update(step.reads)
            kept.append(step)
    return kept[::-1]


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def checked_shape(shape: Any, limit: int) -> tuple[int, ...]:
    require(isinstance(shape, (list, tuple)) and len(shape) <= MAX_AXES, f"a shape may have {MAX_AXES} axes")
    lengths = tuple(shape)
    require(
        all(type(n) is int and n > 0 for n in lengths), f"a shape must hold positive integers, got {lengths}"
    )
    require(math.prod(lengths) <= limit, f"the shape {lengths} passes the limit of {limit} elements")
    return lengths


def checked_array(step: FrozenStep, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    require(name in step.arrays, f"the array {name!r} is missing")
    array = step.arrays[name]
    require(
        array.dtype == dtype and array.shape == shape,
        f"{name} must be {dtype} of shape {shape}, got {array.dtype} of shape {array.shape}",
    )


def flag(step: FrozenStep, name: str) -> bool:
    require(
        isinstance(step.settings[name], bool), f"{name} must be true or false, got {step.settings[name]!r}"
    )
    return step.settings[name]


def window_of(step: FrozenStep, x: Spec, ksize: Any = None) -> Window:
    """Return the checked window, at the least size, of a pooling or (given `ksize`) a convolution."""
    require(len(x.shape) == 4, f"the input must have shape (B, C, H, W), got {x.shape}")
    settings = step.settings
    empty_windows = ksize is not None or ("empty_windows" in settings and flag(step, "empty_windows"))
    ksize = ksize or settings["ksize"]
    window = Window.make(
        (least(x.shape[2]), least(x.shape[3])),
        ksize,
        ksize if settings["stride"] is None else settings["stride"],
        settings["pad"],
        settings.get("dilate", 1),
        "cover_all" in settings and flag(step, "cover_all"),
        empty_windows,
    )
    return limited(window)


def spreading_window(step: FrozenStep, x: Spec, ksize: Any) -> Window:
    """Return the checked window of the convolution whose adjoint a step is."""
    geometry = (step.settings[name] for name in ("stride", "pad", "dilate", "outsize"))
    return limited(Window.leading_to(image_size(x), ksize, *geometry))


def image_size(x: Spec) -> tuple[int, int]:
    """Return the height and width of images, which must not follow the batch."""
    require(len(x.shape) == 4, f"the input must have shape (B, C, H, W), got {x.shape}")
    require(is_known(x.shape[1:]), "its images must keep their size in any batch")
    return x.shape[2], x.shape[3]


def limited(window: Window) -> Window:
    """Return a window that stays within the limits."""
    numbers = max(window.tap_count, *window.stride, *window.pad, *window.dilate)
    require(numbers <= MAX_ELEMENTS, f"ksize, stride, pad or dilate passes the limit of {MAX_ELEMENTS}")
    require(
        window.out_pixels * window.tap_count <= MAX_READS,
        f"{window.out_size} windows of {window.ksize} pass the limit of {MAX_READS} taps in all",
    )
    return window


def window_counts(step: FrozenStep, x: Spec, ksize: Any = None) -> Shape:
    """Return the height and width of that window's result."""
    window = window_of(step, x, ksize)
    axes = zip(x.shape[2:], window.ksize, window.stride, window.pad, window.dilate, window.overhang)
    return tuple(window_count(*axis) for axis in axes)
