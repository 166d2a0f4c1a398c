"""The records that make, multiply and pool packed bits.

A packed value is a BitMatrix. Images are channels-last, and a value of two axes is a stack of one matrix, as
the kernels take it. What a step does for each call is kept short, because at batch 1 that decides the speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.graph.lengths import Shape, is_known, least, may_equal
from minilow.inference.graph.nodes import (
    MAX_CONSTANT,
    FrozenStep,
    Spec,
    checked_array,
    checked_shape,
    flag,
    require,
    window_counts,
    window_of,
)
from minilow.inference.records.base import Record
from minilow.inference.records.layers import WINDOW
from minilow.kernels.bits import BitMatrix, Threshold, word_count
from minilow.kernels.conv import table as conv_table
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import working
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import FloatMatrix, Operand, Plan
from minilow.kernels.ops import pooling
from minilow.kernels.reference.bits import to_words
from minilow.utils.arguments import choice, integer

GEOMETRY = ("stride", "pad", "cover_all", "dilate", "groups", "pad_value")
MAX_LENGTH = 2**24 - 1  # float32 holds every sum of so many bits
_BITS = ("signs", "steps")
_TEST = ("threshold", "flip")  # the arrays that turn a value into a bit


def store_bits(step: FrozenStep, bits: np.ndarray) -> None:
    """Give a step the weight `bits`, of shape (N, K) or (N, height, width, channels)."""
    step.settings["shape"] = list(bits.shape)
    step.arrays["weight"] = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")


def stored_bits(step: FrozenStep) -> np.ndarray:
    shape = step.settings["shape"]
    bits = np.unpackbits(step.arrays["weight"], axis=1, count=math.prod(shape[1:]), bitorder="little")
    return bits.reshape(shape)


def convolved(step: FrozenStep, x: Spec, outputs: int, depth: int, ksize: Any) -> Shape:
    """Return the checked shape of a convolution's result."""
    size, groups = window_counts(step, x, ksize), integer("groups", step.settings["groups"], 1)
    integer("pad_value", step.settings["pad_value"], -1, 1)
    require(step.settings["stride"] is not None, "stride must be given")
    require(
        may_equal(x.shape[1:2], (depth * groups,)) and least(outputs) % groups == 0,
        f"{outputs} filters of depth {depth} in {groups} groups do not fit an input of shape {x.shape}",
    )
    return (x.shape[0], outputs, *size)


def _fixed_images(x: Spec) -> None:
    require(is_known(x.shape[1:]), "its images must keep their size in any batch")


def _real(x: Spec) -> None:
    choice("the input's dtype", x.dtype, ("float16", "float32"))


def _pack_spec(step: FrozenStep, x: Spec) -> Spec:
    _real(x)
    axis = step.settings["axis"]
    allowed = (1, 3) if len(x.shape) == 4 else (len(x.shape) - 1,)
    fits = type(axis) is int and axis > 0 and axis in allowed
    require(fits, f"axis must be the last one or an image's channels, got {axis!r} for shape {x.shape}")
    if axis == 1:
        _fixed_images(x)
    checked_array(step, "threshold", "float32", (x.shape[axis],))
    checked_array(step, "flip", "bool", (x.shape[axis],))
    return Spec(x.shape, "signs" if flag(step, "signed") else "steps", axis)


def _pack_run(step: FrozenStep, x: Spec) -> Callable[..., Any]:
    threshold = Threshold(step.arrays["threshold"], step.arrays["flip"], step.settings["signed"])
    ndim, narrow = len(x.shape), x.dtype == "float16"
    pack, image = threshold.packer(max(ndim, 3)), step.settings["axis"] != ndim - 1

    def run(x: np.ndarray) -> BitMatrix:
        x = x.astype(np.float32) if narrow else x
        return pack(x[None] if ndim == 2 else x.transpose(0, 2, 3, 1) if image else x)

    return run


def _weight_shape(step: FrozenStep, x: Spec) -> tuple[int, ...]:
    """Check the arrays of a product."""
    shape = checked_shape(step.settings["shape"], 8 * MAX_CONSTANT)
    require(len(shape) in (2, 4), f"the weight must have 2 or 4 axes, got shape {shape}")
    outputs, length, names = shape[0], math.prod(shape[1:]), set(step.arrays)
    require(length <= MAX_LENGTH, f"a sum may have {MAX_LENGTH} terms, got {length}")
    checked_array(step, "weight", "uint8", (outputs, -(-length // 8)))
    flag(step, "signed")
    if x.packed_axis is None:
        _real(x)
        require(names <= {"weight", "scale", "bias"}, "a real input allows only a scale and a bias")
    if names & {"threshold", "flip"}:
        require(
            names == {"weight", "threshold", "flip"}, "threshold goes with flip, and with no scale or bias"
        )
        checked_array(step, "threshold", "int32", (outputs,))
        checked_array(step, "flip", "bool", (outputs,))
    for name in names & {"input_scale", "scale", "bias"}:
        checked_array(step, name, "float32", () if name == "input_scale" else (outputs,))
    choice("output", step.settings["output"], ("signs", "steps") if "threshold" in names else ("float32",))
    return shape


def _result(step: FrozenStep, shape: tuple[int, ...], axis: int) -> Spec:
    return Spec(shape, step.settings["output"], axis if "threshold" in step.arrays else None)


def weight_of(step: FrozenStep) -> BitMatrix:
    """Return the scaled weight of a BitLinear or BitConvolution step."""
    (*rows, length), stream = step.settings["shape"], step.arrays["weight"]
    words = to_words(stored_bits(step)) if length % 32 else stream.view("<u4").reshape(*rows, -1)
    w = BitMatrix(words, length, step.settings["signed"])
    return w.scaled(step.arrays["scale"].reshape(-1, *[1] * len(rows[1:]))) if "scale" in step.arrays else w


def plan_of(step: FrozenStep, x: Spec) -> Plan:
    """Return the plan of a BitLinear or BitConvolution step, which is the one that training would take."""
    arrays, settings = step.arrays, step.settings
    (outputs, *window, _), w = settings["shape"], weight_of(step)
    example: Operand = FloatMatrix(np.empty((0, 0, 0), np.float32))
    if x.packed_axis is not None:
        channels = x.shape[x.packed_axis]
        words = np.empty((0, 1, 1, word_count(channels)), np.uint32)
        example = BitMatrix(words, channels, x.dtype == "signs", arrays.get("input_scale"))
    arguments: list[Any] = [products.engine_for(example, w), arrays.get("bias")]
    if "threshold" in arrays:
        arguments.append(Threshold(arrays["threshold"], arrays["flip"], settings["output"] == "signs"))
    if "groups" not in settings:
        return table.plan("product", example, w.merged(1, outputs), *arguments)
    convolution = Convolution(window_of(step, x, window), settings["groups"], settings["pad_value"])
    return conv_table.plan("convolution", example, w, convolution, *arguments)


def _dense_spec(step: FrozenStep, x: Spec) -> Spec:
    outputs, *inner = _weight_shape(step, x)
    if len(inner) == 3:  # it flattens a packed image
        fits, rows = x.packed_axis == 1 and [*x.shape[2:], x.shape[1]] == inner, x.shape[:1]
    else:
        rows = x.shape[:-1]
        fits = bool(rows) and x.packed_axis in (None, len(rows)) and x.shape[-1] == inner[0]
    require(fits, f"a weight of shape {(outputs, *inner)} does not fit the input, {x}")
    return _result(step, (*rows, outputs), len(rows))


def _dense_run(step: FrozenStep, spec: Spec) -> Callable[..., Any]:
    multiply, scale = plan_of(step, spec).run, step.arrays.get("input_scale")
    real, to_bits = spec.packed_axis is None, "threshold" in step.arrays
    flattens = len(step.settings["shape"]) == 4
    if len(spec.shape) == 2 and spec.dtype == "float32":
        return lambda x: multiply(FloatMatrix(x[None]))[0]
    if len(spec.shape) == 2 and not real and scale is None:
        return multiply if to_bits else lambda x: multiply(x)[0]

    def run(x: Any) -> Any:
        x = FloatMatrix(working(x)) if real else x
        x = x if scale is None else x.scaled(scale)
        rows = x.shape[:1] if flattens else x.shape[-len(spec.shape) : -1]
        y = multiply(x.merged(1, *rows) if flattens else x.reshape_rows(1, math.prod(rows)))
        if to_bits:
            return y if len(rows) == 1 else y.reshape_rows(*rows)
        return y.reshape(*rows, -1)

    return run


def _convolution_spec(step: FrozenStep, x: Spec) -> Spec:
    outputs, height, width, depth = _weight_shape(step, x)
    require(x.packed_axis in (None, 1), "the input must be packed along its channels")
    _fixed_images(x)
    return _result(step, convolved(step, x, outputs, depth, (height, width)), 1)


def _convolution_run(step: FrozenStep, spec: Spec) -> Callable[..., Any]:
    convolve, scale = plan_of(step, spec).run, step.arrays.get("input_scale")
    if spec.packed_axis is None:
        return lambda x: convolve(FloatMatrix(working(x).transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)
    if "threshold" in step.arrays:
        return convolve
    return lambda x: convolve(x if scale is None else x.scaled(scale)).transpose(0, 3, 1, 2)


def _pooling_spec(step: FrozenStep, x: Spec) -> Spec:
    window = window_of(step, x)
    _fixed_images(x)
    require(x.packed_axis == 1, "the input must be packed along its channels")
    require(not window.has_empty_window, "every window must hold a pixel")
    checked_array(step, "minimum", "bool", (x.shape[1],))
    return x._replace(shape=(*x.shape[:2], *window.out_size))


def _product(name: str, geometry: tuple[str, ...], shape: Any, run: Any) -> Record:
    settings = ("shape", "signed", "output", *geometry)
    arrays = ("weight", "input_scale", "scale", "bias", *_TEST)
    return Record(name, None, settings, shape, run=run, arrays=arrays, reads=_BITS)


RECORDS = [
    PACK := Record("Pack", None, ("axis", "signed"), _pack_spec, run=_pack_run, arrays=_TEST),
    BIT_LINEAR := _product("BitLinear", (), _dense_spec, _dense_run),
    BIT_CONVOLUTION := _product("BitConvolution", GEOMETRY, _convolution_spec, _convolution_run),
    Record(
        "BitPooling",
        None,
        (*WINDOW, "cover_all"),
        _pooling_spec,
        run=lambda step, x: pooling.bit_pooler(window_of(step, x), step.arrays["minimum"]),
        arrays=("minimum",),
        reads=_BITS,
    ),
]
