"""The convolution and its adjoints for groups of one input channel, on operands of any kind.

The kernels sum in float32, in which sums of bits and integers are exact, and are scaled afterwards. On the
CPU they read those as bytes. Where a group has several outputs, its channel is repeated for each. Floats are
left to cuDNN where there is one.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import nan_flags
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend, cpu
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import dense, vector
from minilow.kernels.matmul.integers import as_integers
from minilow.kernels.operand import Engine, Operand, OperandType, Plan
from minilow.kernels.window import Window

MAX_REPEATED = 2**22  # elements of one image with its channels repeated; a larger one goes by tiles
LONGEST_RUN = 128  # of the terms that the weight gradient sums in float32
KERNEL = "depthwise"
_NO_TERMS = None, None, None, None


class Bytes(NamedTuple):
    """Dense images of integers, as the kernels take them. They stand for codes − zero."""

    codes: np.ndarray
    span: tuple[int, int]
    zero: int


def _applies(conv: ConvolutionGeometry, channels: int, outputs: int) -> bool:
    return 1 < conv.groups == channels and (
        outputs == channels or conv.window.pixels * outputs <= MAX_REPEATED
    )


def _repeated(x: Array, outputs: int) -> Array:
    """Return dense images with a channel for each output."""
    times = outputs // x.shape[3]
    if times == 1:
        return dense(x)
    out = memory.empty((*x.shape[:3], outputs), x.dtype, x)
    for i in range(times):  # several times as fast as `repeat`
        out[..., i::times] = x
    return out


def _taps(w: Array) -> Array:
    return dense(w.reshape(len(w), -1).T)


def _filtered(x: Array | Bytes, taps: Array, window: Window, terms: tuple[Array, ...]) -> Array:
    """`terms` are the kernel's start, scales and bias."""
    images = x.codes if isinstance(x, Bytes) else x
    y = memory.empty((len(images), *window.out_size, taps.shape[1]), taps.dtype, taps)
    if isinstance(x, Bytes):
        backend(y).depthwise_codes(*x, taps, window.axes, *terms, y)
    else:
        backend(y).depthwise(_repeated(x, taps.shape[1]), taps, window.axes, *terms, y)
    return y


def _backward(g: Array | Bytes, taps: Array, conv: ConvolutionGeometry, terms: tuple[Array, ...]) -> Array:
    gx, times = _filtered(g, dense(taps[::-1]), conv.window.transposed, terms), taps.shape[1] // conv.groups
    if times == 1:
        return gx
    return sum((gx[..., i::times] for i in range(1, times)), gx[..., ::times])


def _tap_sums(g: Array | Bytes, x: Array | Bytes, conv: ConvolutionGeometry) -> Array:
    if isinstance(g, Bytes):
        sums, dtype = np.empty((conv.window.tap_count, conv.groups)), np.float32
        cpu().kernels.depthwise_code_sums(*x, g.codes, g.span, conv.window.axes, sums)
    else:
        sums, dtype = get_array_module(g).empty((conv.window.tap_count, g.shape[3]), np.float64), g.dtype
        backend(g).depthwise_sums(_repeated(x, g.shape[3]), dense(g), conv.window.axes, sums)
    return sums.T.astype(dtype, order="C").reshape(-1, *conv.window.ksize, 1)


def filters_suit(x: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    return not conv.cudnn and _applies(conv, conv.groups * w.shape[3], w.shape[0])


def convolution(
    x: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    taps, terms = _taps(w.unpack()), (None, None, None, None if bias is None else dense(bias))
    return conv.finished(Plan(KERNEL, lambda x: _filtered(x.unpack(), taps, conv.window, terms)), w)


def input_gradient(g: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    return Plan(KERNEL, lambda g: _backward(g.unpack(), _taps(w.unpack()), conv, _NO_TERMS))


def weight_gradient_suits(g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    return not conv.cudnn and _applies(conv, x.shape[3], g.shape[3])


def weight_gradient(g: Operand, x: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    return Plan(KERNEL, lambda g: _tap_sums(g.unpack(), x.unpack(), conv))


def _has_outer_scale(x: Any, axes: int) -> bool:
    """Return whether x has no scale, or one that varies along the first `axes` alone."""
    return x.scale is None or math.prod(x.scale.shape[axes:]) == 1


def _split(x: Any, axes: int) -> tuple[Array, Array]:
    """Return bits or integers as floats, and their scale if it varies along the first `axes` alone, else 1.

    That scale is left out of the floats.
    """
    if x.scale is None or not _has_outer_scale(x, axes):
        return x.unpack(), 1
    return x.with_scale(None).unpack(), x.scale


def _split_taps(w: Any, axes: int) -> tuple[Array, Array]:
    """Return what `_split` does, with the floats as (taps, outputs)."""
    are_codes = type(w) is IntMatrix and w.zero is None and nan_flags.none_set(w.nan_flags)
    if are_codes and _has_outer_scale(w, axes):
        taps = w.codes.reshape(len(w.codes), -1).T.astype(np.float32, order="C")
        return taps, 1 if w.scale is None else w.scale
    levels, scale = _split(w, axes)
    return _taps(levels), scale


def _as_bytes(x: Any, axes: int, shift: int = 0) -> tuple[Bytes, Array] | None:
    """Return what `_split` does, less `shift`, as bytes; or None where they cannot stand for it."""
    one_zero = x.zero is None or x.zero.size <= 1
    if not (one_zero and _has_outer_scale(x, axes) and nan_flags.none_set(x.nan_flags)):
        return None
    zero = shift + (0 if x.zero is None else x.zero.item())
    if zero % 1 or (zero < 0 and x.span[0] == 0):
        return None
    codes = np.ascontiguousarray(as_integers(x).codes).view(np.uint8)
    return Bytes(codes, x.span, int(zero)), 1 if x.scale is None else x.scale


def _sums_are_exact(a: OperandType, b: OperandType, terms: int) -> bool:
    """Return whether float32 holds every sum of that many products of their integers."""
    for x in (a, b):
        low, high = x.span
        terms *= max(-low, high) if x.zero is None else 2 * (high - low)  # a zero point may lie halfway
    return terms <= 2**24 and a.edges is None and b.edges is None


def exact_convolution_suits(
    x: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine
) -> bool:
    applies = _applies(conv, conv.groups * w.shape[3], w.shape[0])
    return applies and _sums_are_exact(x, w, conv.window.tap_count)


def integer_taps(w: Any) -> tuple[Array, Array]:
    """Return bits or integers as the floats (taps, outputs), and the scale of each output."""
    taps, scale = _split_taps(w, 1)
    scale = vector(scale, taps.shape[1], taps)
    if not nan_flags.none_set(w.nan_flags) or w.edges is not None or not _has_outer_scale(w, 1):
        scale = scale * (taps.sum(axis=0) * 0 + 1)  # a NaN spoils its filter
    return taps, scale


def exact_convolution(x: Any, w: Any, conv: ConvolutionGeometry, engine: Engine, bias: Array = None) -> Plan:
    """For bits and integers."""
    taps, scale = integer_taps(w)
    bias = None if bias is None else dense(bias)
    # The padding takes no scale, so under one its share is added afterwards. Else it is part of the sum.
    plain = x.scale is None and x.zero is None and x.span[1] < 128
    fill = conv.pad_value if plain else 0
    start = fill * taps.sum(axis=0) if fill else None

    def run(x: Operand) -> Array:
        found = _as_bytes(x, 1, fill) if taps.shape[1] == conv.groups else None
        values, of_images = found or _split(x, 1)
        if fill and not isinstance(values, Bytes):
            values -= fill
        return _filtered(values, taps, conv.window, (start, vector(of_images, x.shape[0], taps), scale, bias))

    return Plan(KERNEL, run) if plain else conv.finished(Plan(KERNEL, run), w)


def exact_input_gradient_suits(
    g: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine
) -> bool:
    terms = conv.window.tap_count * w.shape[0] // conv.groups
    return _applies(conv, conv.groups * w.shape[3], w.shape[0]) and _sums_are_exact(g, w, terms)


def exact_input_gradient(g: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    def run(g: Operand) -> Array:
        taps, scale = _split_taps(w, 0)
        if taps.shape[1] == conv.groups and (found := _as_bytes(g, 1)):
            scales = vector(found[1], g.shape[0], taps), vector(scale, conv.groups, taps)
            return _backward(found[0], taps, conv, (None, *scales, None))
        values, of_images = _split(g, 1)
        gx = _backward(values, taps, conv, _NO_TERMS)
        for factor in (of_images, scale):
            if not isinstance(factor, int):
                gx *= factor[..., None]
        return gx

    return Plan(KERNEL, run)


def exact_weight_gradient_suits(
    g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine
) -> bool:
    return _applies(conv, x.shape[3], g.shape[3]) and _sums_are_exact(g, x, LONGEST_RUN)


def exact_weight_gradient(g: Operand, x: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    def run(g: Any) -> Array:
        bytes_of_g = _as_bytes(g, 0) if g.zero is None and g.shape[3] == conv.groups else None
        if bytes_of_g and (bytes_of_x := _as_bytes(x, 0)):
            (rows, of_g), (values, of_x) = bytes_of_g, bytes_of_x
        else:
            (rows, of_g), (values, of_x) = _split(g, 0), _split(x, 0)
        sums = _tap_sums(rows, values, conv)
        for factor in (of_x, of_g):
            if not isinstance(factor, int):
                sums *= factor
        return sums

    return Plan(KERNEL, run)
