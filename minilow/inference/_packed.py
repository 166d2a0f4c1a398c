"""The steps that make, multiply and pool packed bits.

A packed value is (words, taint, rows): words (1, R, W) and taint (1, R) as the kernels take them, and the shape of
the R rows. Images are channels-last. A step is prepared for one kernel family, and what it does for each call is
kept short, because at batch 1 that decides the speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference._builtins import GEOMETRY, convolved
from minilow.inference._graph import (
    MAX_CONSTANT,
    Operation,
    Spec,
    Step,
    checked_array,
    checked_shape,
    flag,
    require,
    window_of,
)
from minilow.kernels import products
from minilow.kernels.bits import BitMatrix, compare, word_count
from minilow.kernels.convolution import Convolution
from minilow.kernels.dispatch import cpu
from minilow.kernels.layout import working
from minilow.kernels.reference.bits import _to_words
from minilow.kernels.window import Window
from minilow.utils._arguments import choice

Packed = tuple[np.ndarray, np.ndarray, tuple[int, ...]]
MAX_LENGTH = 2**24 - 1  # float32 holds every sum of so many bits
F32, U32 = np.dtype(np.float32), np.dtype(np.uint32)


def store_bits(step: Step, bits: np.ndarray) -> None:
    """Give a step the weight `bits`, of shape (N, K) or (N, height, width, channels)."""
    step.settings["shape"] = list(bits.shape)
    step.arrays["weight"] = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")


def stored_bits(step: Step) -> np.ndarray:
    shape = step.settings["shape"]
    bits = np.unpackbits(step.arrays["weight"], axis=1, count=math.prod(shape[1:]), bitorder="little")
    return bits.reshape(shape)


def reads_only_padding(window: Window) -> bool:
    """Return whether some window of a pooling holds no pixel."""
    axes = zip(window.size, window.ksize, window.stride, window.pad, window.out_size)
    return any(pad >= k or (count - 1) * stride - pad >= size for size, k, stride, pad, count in axes)


def _alphabet(signed: bool) -> str:
    return "signs" if signed else "steps"


def _real(x: Spec) -> None:
    choice("the input's dtype", x.dtype, ("float16", "float32"))


def _pack_spec(step: Step, x: Spec) -> Spec:
    _real(x)
    axis = step.settings["axis"]
    fits = len(x.shape) > 1 and type(axis) is int and axis in (len(x.shape) - 1, *[1] * (len(x.shape) == 4))
    require(fits, f"axis must be the last one or an image's channels, got {axis!r} for shape {x.shape}")
    checked_array(step, "threshold", "float32", (x.shape[axis],))
    checked_array(step, "flip", "bool", (x.shape[axis],))
    return Spec(x.shape, _alphabet(flag(step, "signed")), axis)


def _pack(step: Step, spec: Spec) -> Callable[..., Any]:
    pack, empty, threshold = cpu().kernels.pack, np.empty, step.arrays["threshold"]
    length, width = len(threshold), word_count(len(threshold))
    image = step.settings["axis"] != len(spec.shape) - 1
    pixels = math.prod(spec.shape[2:]) if image else 1
    # Repeated for each pixel, so that NumPy's inner loop is a long one.
    flips = np.tile(_to_words(step.arrays["flip"]), pixels) if step.arrays["flip"].any() else None

    def run(x: np.ndarray) -> Packed:
        x = working(x).transpose(0, 2, 3, 1) if image else working(x)
        count = x.size // length
        words, taint = empty((1, count, width), U32), empty((1, count), F32)
        if image:  # one matrix an image: NCHW is read without a copy
            stack = x.reshape(-1, pixels, length)
            pack(stack, threshold, False, words.reshape(-1, pixels, width), taint.reshape(-1, pixels), None)
        else:
            pack(x.reshape(1, count, length), threshold, False, words, taint, None)
        if flips is not None:
            rows = words.reshape(-1, len(flips))
            rows ^= flips
        return words, taint, x.shape[:-1]

    return run


def _weight_shape(step: Step, x: Spec) -> tuple[int, ...]:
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


def _result(step: Step, shape: tuple[int, ...], axis: int) -> Spec:
    return Spec(shape, step.settings["output"], axis if "threshold" in step.arrays else None)


def _weights(step: Step) -> tuple[np.ndarray, Any, Any]:
    """Return the words, each output's factor or None, and float thresholds with the flips in that factor."""
    words, arrays = _to_words(stored_bits(step)), step.arrays
    if "threshold" not in arrays:
        return words, arrays.get("scale"), None
    flip, threshold = arrays["flip"], arrays["threshold"].astype(np.int64)
    # For integers, "not s ≥ t" is −s ≥ 1 − t.
    return words, np.where(flip, -1, 1).astype(F32), np.where(flip, 1 - threshold, threshold).astype(F32)


def _dense_spec(step: Step, x: Spec) -> Spec:
    outputs, *inner = _weight_shape(step, x)
    if len(inner) == 3:  # it flattens a packed image
        fits, rows = x.packed_axis == 1 and [*x.shape[2:], x.shape[1]] == inner, x.shape[:1]
    else:
        rows = x.shape[:-1]
        fits = bool(rows) and x.packed_axis in (None, len(rows)) and x.shape[-1] == inner[0]
    require(fits, f"a weight of shape {(outputs, *inner)} does not fit the input, {x}")
    return _result(step, (*rows, outputs), len(rows))


def _real_dense(step: Step) -> Callable[..., Any]:
    (words, scale, _), bias = _weights(step), step.arrays.get("bias")
    outputs, length = step.settings["shape"]
    w = BitMatrix(words[None], length, step.settings["signed"], None if scale is None else scale[None])
    engine, kernels, empty = products.engine_for(w, w), cpu().kernels, np.empty
    tables = products.kernel_for(None, w, engine) == "sum table"
    columns, signed, factor = products.word_columns(w), w.signed, w._factor()
    matrix = None if tables else w.unpack()

    def run(x: np.ndarray) -> np.ndarray:
        stack = working(x).reshape(1, -1, length)
        y = empty((1, stack.shape[1], outputs), F32)
        if tables:
            kernels.dot_real(stack, columns, signed, factor, y)
        else:
            products.product_into(stack, matrix, y, engine)
        if bias is not None:
            y += bias
        return y[0] if x.ndim == 2 else y.reshape(*x.shape[:-1], outputs)

    return run


def _dense(step: Step, x: Spec) -> Callable[..., Any]:
    if x.packed_axis is None:
        return _real_dense(step)
    (weights, factor, threshold), (outputs, *inner) = _weights(step), step.settings["shape"]
    dot, empty, width = cpu().kernels.dot_bits, np.empty, word_count(outputs)
    panels, length = cpu().kernels.arrange(weights.reshape(1, outputs, -1)), math.prod(inner)
    x_signed, signed, flattens = x.dtype == "signs", step.settings["signed"], len(inner) == 3
    factor = np.ones((1, outputs), F32) if factor is None else factor[None]
    bias, limit = (v if v is None else v[None] for v in (step.arrays.get("bias"), threshold))
    input_scale = step.arrays.get("input_scale")

    def run(x: Packed) -> Any:
        words, taint, rows = x
        if flattens:
            rows = rows[:1]
            words, taint = words.reshape(1, rows[0], -1), taint.reshape(1, rows[0], -1).max(axis=2)
        if limit is not None:
            y = empty((1, taint.size, width), U32)
            dot(words, panels, length, x_signed, signed, taint, factor, None, None, None, limit, None, y)
            return y, taint, rows
        y = empty((1, taint.size, outputs), F32)
        taint = taint if input_scale is None else taint * input_scale
        dot(words, panels, length, x_signed, signed, taint, factor, None, None, bias, None, y, None)
        return y[0] if len(rows) == 1 else y.reshape(*rows, outputs)

    return run


def _convolution_spec(step: Step, x: Spec) -> Spec:
    outputs, height, width, depth = _weight_shape(step, x)
    require(x.packed_axis in (None, 1), "the input must be packed along its channels")
    return _result(step, convolved(step, x, outputs, depth, (height, width)), 1)


def _convolution(step: Step, spec: Spec) -> Callable[..., Any]:
    (weights, factor, threshold), settings, bias = _weights(step), step.settings, step.arrays.get("bias")
    w = BitMatrix(weights, settings["shape"][3], settings["signed"])
    w = w if factor is None else w.scaled(factor[:, None, None])
    window = window_of(step, spec, settings["shape"][1:3])
    plan = Convolution(window, settings["groups"], settings["pad_value"], products.engine_for(w, w))
    channels, signed, scale = spec.shape[1], spec.dtype == "signs", step.arrays.get("input_scale")
    scale = scale if scale is None else scale.reshape(1, 1, 1)

    def on_floats(x: np.ndarray) -> np.ndarray:
        return plan.forward(working(x).transpose(0, 2, 3, 1), w, bias).transpose(0, 3, 1, 2)

    def on_bits(x: Packed) -> Any:
        words, taint, rows = x
        bits = BitMatrix(words.reshape(*rows, -1), channels, signed, scale, taint.reshape(rows))
        if threshold is None:
            return plan.forward(bits, w, bias).transpose(0, 3, 1, 2)
        if plan.groups == 1:
            y = plan.forward_bits(bits, w, None, threshold)
        else:
            y = compare(plan.forward_bits(bits, w), threshold, False, True)[0]
        return y.words.reshape(1, y._taint.size, -1), y._taint.reshape(1, -1), y._taint.shape

    return on_floats if spec.packed_axis is None else on_bits


def _pooling_spec(step: Step, x: Spec) -> Spec:
    window = window_of(step, x)
    require(x.packed_axis == 1, "the input must be packed along its channels")
    require(not reads_only_padding(window), "every window must hold a pixel")
    checked_array(step, "minimum", "bool", (x.shape[1],))
    return x._replace(shape=(*x.shape[:2], *window.out_size))


def _pooling(step: Step, spec: Spec) -> Callable[..., Any]:
    window, minimum = window_of(step, spec), step.arrays["minimum"]
    taps = window.table("taps", minimum)
    # A tap in the padding reads another pixel of its window, which changes neither OR nor AND.
    taps = np.where(taps < 0, taps.max(axis=1, keepdims=True), taps).T.astype(np.intp, order="C")
    mask = np.tile(_to_words(minimum), (window.out_pixels, 1)) if minimum.any() else None
    width = word_count(len(minimum))

    def run(x: Packed) -> Packed:
        words, taint, (count, *_) = x
        gathered = words.reshape(count, -1, width).take(taps, axis=1)
        y = np.bitwise_or.reduce(gathered, axis=1)
        if mask is not None:
            y &= np.bitwise_and.reduce(gathered, axis=1) | ~mask
        taint = taint.reshape(count, -1).take(taps, axis=1).max(axis=1)
        return y.reshape(1, -1, width), taint.reshape(1, -1), (count, *window.out_size)

    return run


_SETTINGS = ("shape", "signed", "output")
_ARRAYS = ("weight", "input_scale", "scale", "bias", "threshold", "flip")
PACKED = {
    "Pack": Operation(("axis", "signed"), _pack_spec, _pack, ("threshold", "flip")),
    "BitLinear": Operation(_SETTINGS, _dense_spec, _dense, _ARRAYS, reads_bits=True),
    "BitConvolution": Operation(
        (*_SETTINGS, *GEOMETRY), _convolution_spec, _convolution, _ARRAYS, reads_bits=True
    ),
    "BitPooling": Operation(
        ("ksize", "stride", "pad", "cover_all"), _pooling_spec, _pooling, ("minimum",), reads_bits=True
    ),
}
