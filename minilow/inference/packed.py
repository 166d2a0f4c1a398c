"""The steps that make, multiply and pool packed bits.

A packed value is (words, taint, rows): words (1, R, W) and taint (1, R) as the kernels take them, and the
shape of the R rows. Images are channels-last. A step is prepared for one kernel family, and what it does for
each call is kept short, because at batch 1 that decides the speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.builtins import GEOMETRY, convolved
from minilow.inference.graph import (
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
from minilow.kernels.convolution import TILE_BYTES, Convolution
from minilow.kernels.dispatch import cpu
from minilow.kernels.layout import working
from minilow.kernels.reference.bits import _to_words
from minilow.kernels.window import Window
from minilow.utils.arguments import choice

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
    narrow = spec.dtype == "float16"

    def run(x: np.ndarray) -> Packed:
        x, count = x.astype(F32) if narrow else x, x.size // length
        words, taint = empty((1, count, width), U32), empty((1, count), F32)
        if image:  # one matrix an image, so that NCHW is read without a copy
            x = x.transpose(0, 2, 3, 1)
            stack = x.reshape(-1, pixels, length)
            pack(stack, threshold, False, words.reshape(-1, pixels, width), taint.reshape(-1, pixels), None)
        else:
            pack(
                x[None] if x.ndim == 2 else x.reshape(1, count, length), threshold, False, words, taint, None
            )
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


def _real_dense(step: Step, spec: Spec) -> Callable[..., Any]:
    (words, scale, _), bias = _weights(step), step.arrays.get("bias")
    outputs, length = step.settings["shape"]
    w = BitMatrix(words[None], length, step.settings["signed"], None if scale is None else scale[None])
    engine, kernels, empty = products.engine_for(w, w), cpu().kernels, np.empty
    tables = products.kernel_for(None, w, engine) == "sum table"
    columns, signed, factor = products.word_columns(w), w.signed, w._factor()
    matrix = None if tables else w.unpack()
    ready = spec.dtype == "float32" and len(spec.shape) == 2

    def run(x: np.ndarray) -> np.ndarray:
        stack = x[None] if ready else working(x).reshape(1, -1, length)
        y = empty((1, stack.shape[1], outputs), F32)
        if tables:
            kernels.dot_real(stack, columns, signed, factor, y)
        else:
            products.product_into(stack, matrix, y, engine)
        if bias is not None:
            y += bias
        return y[0] if ready else y.reshape(*x.shape[:-1], outputs)

    return run


def _popcount(step: Step, x: Spec, border: Any = (None, None)) -> Callable[..., Any]:
    """Return the product of packed rows with the step's weight, as bits or as floats of shape (*rows, N)."""
    (weights, factor, threshold), (outputs, *inner) = _weights(step), step.settings["shape"]
    dot, empty, width = cpu().kernels.dot_bits, np.empty, word_count(outputs)
    panels, length = cpu().kernels.arrange(weights.reshape(1, outputs, -1)), math.prod(inner)
    x_signed, signed, (offset, kind) = x.dtype == "signs", step.settings["signed"], border
    factor = np.ones((1, outputs), F32) if factor is None else factor[None]
    bias, limit = (v if v is None else v[None] for v in (step.arrays.get("bias"), threshold))
    input_scale = step.arrays.get("input_scale")

    def to_bits(x: Packed) -> Packed:
        words, taint, rows = x
        y = empty((1, taint.size, width), U32)
        dot(words, panels, length, x_signed, signed, taint, factor, offset, kind, None, limit, None, y)
        return y, taint, rows

    def to_floats(x: Packed) -> np.ndarray:
        words, taint, rows = x
        y = empty((1, taint.size, outputs), F32)
        taint = taint if input_scale is None else taint * input_scale
        dot(words, panels, length, x_signed, signed, taint, factor, offset, kind, bias, None, y, None)
        return y[0] if len(rows) == 1 else y.reshape(*rows, outputs)

    return to_floats if limit is None else to_bits


def _dense(step: Step, x: Spec) -> Callable[..., Any]:
    if x.packed_axis is None:
        return _real_dense(step, x)
    multiply = _popcount(step, x)

    def flattening(x: Packed) -> Any:
        words, taint, (count, _, _) = x
        return multiply((words.reshape(1, count, -1), taint.reshape(1, count, -1).max(axis=2), (count,)))

    return multiply if len(step.settings["shape"]) == 2 else flattening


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

    def on_floats(x: np.ndarray) -> np.ndarray:
        return plan.forward(working(x).transpose(0, 2, 3, 1), w, bias).transpose(0, 3, 1, 2)

    def on_bits(x: Packed) -> Any:
        words, taint, rows = x
        bits = BitMatrix(words.reshape(*rows, -1), channels, signed, None, taint.reshape(rows))
        y = plan.forward(bits if scale is None else bits.scaled(scale), w, bias)
        if threshold is None:
            return y.transpose(0, 3, 1, 2)
        bits = compare(y, threshold, False, True)[0]
        return bits.words.reshape(1, bits._taint.size, -1), bits._taint.reshape(1, -1), y.shape[:3]

    if spec.packed_axis is None:
        small = plan.groups == 1 and not plan.pad_value and plan.kernel_for(None, w) != "sum table"
        return _unfolded_floats(plan, w, bias, on_floats) if small else on_floats
    if plan.groups > 1 or (plan.pad_value and scale is not None):
        return on_bits
    return _unfolded_bits(step, spec, plan, w, on_bits)


def _unfolded_floats(plan: Convolution, w: BitMatrix, bias: Any, general: Any) -> Callable[..., Any]:
    """Return what `general` does for a few images, as two kernel calls."""
    window, unfold, matrix = plan.window, cpu().kernels.unfold, plan._weight_matrix(w).unpack()
    taps, (_, outputs, length) = window.table("taps", matrix), matrix.shape
    most = max(1, TILE_BYTES["cpu"] // (4 * len(taps) * length))

    def run(x: np.ndarray) -> np.ndarray:
        count, channels = x.shape[:2]
        if count > most:
            return general(x)
        columns = np.empty((count, *taps.shape, channels), F32)
        unfold(working(x).reshape(count, channels, -1).swapaxes(1, 2), taps, columns)
        y = np.empty((1, count * len(taps), outputs), F32)
        products.product_into(columns.reshape(1, -1, length), matrix, y, plan.engine)
        if bias is not None:
            y += bias
        return y.reshape(count, *window.out_size, outputs).transpose(0, 3, 1, 2)

    return run


def _unfolded_bits(step: Step, x: Spec, plan: Convolution, w: BitMatrix, general: Any) -> Callable[..., Any]:
    """Return what `general` does for a few images, as two kernel calls."""
    window, unfold, width = plan.window, cpu().kernels.unfold_bits, w.words.shape[3]
    taps = window.table("taps", w.words)
    multiply = _popcount(step, x, plan._border(w, (x.dtype == "signs") + plan.pad_value))
    most, to_bits = max(1, TILE_BYTES["cpu"] // (4 * taps.size * width)), "threshold" in step.arrays

    def run(x: Packed) -> Any:
        words, taint, (count, _, _) = x
        if count > most:
            return general(x)
        columns, spread = np.empty((count, *taps.shape, width), U32), np.empty((count, len(taps)), F32)
        unfold(words.reshape(count, -1, width), taint.reshape(count, -1), taps, columns, spread)
        y = multiply((columns.reshape(1, spread.size, -1), spread.reshape(1, -1), (count, *window.out_size)))
        return y if to_bits else y.transpose(0, 3, 1, 2)

    return run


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
    width = word_count(len(minimum))
    pixels, unit = window.pixels, U32 if width % 2 else np.dtype(np.uint64)  # NumPy's cost is per element
    others = np.tile(~_to_words(minimum).view(unit), (window.out_pixels, 1)) if minimum.any() else None

    def run(x: Packed) -> Packed:
        words, taint, (count, *_) = x
        gathered = words.view(unit).reshape(count, pixels, -1).take(taps, axis=1)
        y = np.bitwise_or.reduce(gathered, axis=1)
        if others is not None:
            y &= np.bitwise_and.reduce(gathered, axis=1) | others
        if math.isnan(taint.flat[taint.argmax()]):  # the quickest way to find a NaN
            taint = taint.reshape(count, -1).take(taps, axis=1).max(axis=1).reshape(1, -1)
        else:
            taint = np.empty((1, count * taps.shape[1]), F32)
            taint.fill(1)
        return y.view(U32).reshape(1, -1, width), taint, (count, *window.out_size)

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
