"""The operators with weights or windows, and those whose meaning depends on the file."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import minilow.functions as F
from minilow.interchange.importing.levels import (
    ONE,
    Rounded,
    Tensor,
    Value,
    centred,
    is_constant,
    learned,
    moved,
    plain,
    times,
)
from minilow.quantizers import Sign
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, require


class Site(NamedTuple):
    """Where a node runs. `hold(name, array)` makes a parameter, so that the layer gets the node's name."""

    opset: int
    batch: int
    declared_batch: int | None
    has_open_axes: bool
    outputs: int
    hold: Callable[[str, Any], Any]
    warn: Callable[[str], None]


def _per_output(array: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """Return one value, or one for each slice along `axis`; or None if it varies within a slice."""
    if array.size == 1:
        return array
    rows = np.moveaxis(np.broadcast_to(array, shape), axis, 0).reshape(shape[axis], -1)
    return None if np.ptp(rows, axis=1).any() else rows[:, 0]


def _weight(site: Site, W: Value, axis: int, copies: int) -> tuple[Any, Any, np.ndarray]:
    """Return (array, quantiser or None, scale). The outputs are those on `axis`, `copies` times over."""
    if not (isinstance(W, Rounded) and is_constant(W)) or W.dtype:
        return plain(W), None, ONE
    step, zero = (_per_output(each, W.shape, axis) for each in (W.step, W.zero))
    codes = W.integers().array
    if step is None or zero is None or (zero % 1).any() or np.ptp(codes) > 255:
        site.warn("its weights have no one scale for each output, or over 8 bits, so they stay floats")
        return plain(W), None, ONE
    step, zero = (np.tile(each, copies) if each.size > 1 else each for each in (step, zero))
    if W.span is None:
        return codes, Sign(), step
    span = int(min(codes.min(), zero.min(), 0)), int(max(codes.max(), zero.max(), 0))
    return plain(W), learned(span, step, zero), ONE


def _product(
    site: Site,
    multiply: Callable[..., Any],
    x: Value,
    W: Value,
    b: Value | None,
    axis: int = 0,
    groups: int = 1,
) -> Any:
    """Return multiply(x, W, b, precision), with the quantisers of x and W. Its outputs are W's `axis`."""
    array, weight_quantizer, scale = _weight(site, W, axis, groups if axis else 1)
    found = x.as_input() if weight_quantizer and isinstance(x, Rounded) and not is_constant(x) else None
    if found and found[2].size > 1:  # in a depthwise layer, a channel's scale can wait for the sums
        steps = _per_output(found[2], x.shape, 1) if groups == x.shape[1] and not axis else None
        found = None if steps is None else (*found[:2], steps.repeat(len(array) // groups))
    if weight_quantizer and isinstance(x, Rounded) and not found:
        site.warn("its input has several scales, or a zero point with no integer form, so it stays floats")
    x, quantizer, input_scale = found or (plain(x), None, ONE)
    scale = scale * input_scale
    weight = site.hold("W", array)
    bias = site.hold("b", plain(b))
    precision = Precision(quantizer, weight_quantizer)
    if (scale == 1).all():
        return multiply(x, weight, bias, precision=precision)
    spread = (-1, *[1] * (weight.ndim - 2))
    y = multiply(x, weight, None, precision=precision) * scale.reshape(spread)
    return y if bias is None else y + bias.reshape(spread)


def _transposed(x: Value) -> Any:
    return moved(x, lambda x: x.T)


def _matmul(site: Site, a: Value, b: Value) -> Any:
    if not is_constant(b) or len(b.shape) != 2 or len(a.shape) < 2:
        return plain(a) @ plain(b)
    return _product(site, functools.partial(F.linear, n_batch_axes=len(a.shape) - 1), a, _transposed(b), None)


def _gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Any:
    a = _transposed(a) if transA else a
    W = b if transB else _transposed(b)
    c = plain(c)
    if alpha == beta == 1 and (c is None or c.shape == W.shape[:1]):
        return _product(site, F.linear, a, W, c)
    y = times(_product(site, F.linear, a, W, None), np.float32(alpha))
    return y if c is None else y + times(c, np.float32(beta))


class _Window:
    """The geometry of a convolution or a pooling in one or two dimensions."""

    def __init__(
        self,
        x: Value,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
    ) -> None:
        self.size, self.ndim = x.shape[2:], len(kernel_shape)
        require(
            self.ndim == len(self.size) in (1, 2), f"it must slide along 1 or 2 axes, got shape {x.shape}"
        )
        self.ksize = kernel_shape
        self.stride = strides or [1] * self.ndim
        self.dilate = dilations or [1] * self.ndim
        pads = pads or [0] * 2 * self.ndim
        self.before, self.after = pads[: self.ndim], pads[self.ndim :]
        if "SAME" in choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")):
            axes = zip(self.size, self.ksize, self.stride, self.dilate)
            totals = [max((-(-n // s) - 1) * s + d * (k - 1) + 1 - n, 0) for n, k, s, d in axes]
            self.before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
            self.after = [total - n for total, n in zip(totals, self.before)]

    def pad(self, x: Tensor, value: float) -> Any:
        return F.pad(x, [(0, 0), (0, 0), *zip(self.before, self.after)], "constant", constant_values=value)

    def pool(
        self, pooling: Callable[..., Any], x: Tensor, value: float, ceil_mode: int, pads_itself: bool = True
    ) -> Any:
        """Apply a pooling in two dimensions. ONNX has no window that starts beyond the last pixel."""
        require(set(self.dilate) == {1}, f"dilations must be 1, got {self.dilate}")
        row = [1] * (2 - self.ndim)
        pads_itself = pads_itself and self.before == self.after
        x = x if pads_itself else self.pad(x, value)
        pad = [0] * len(row) + [n * pads_itself for n in self.before]
        images = F.expand_dims(x, 2) if row else x
        y = pooling(images, (*row, *self.ksize), (*row, *self.stride), tuple(pad), cover_all=bool(ceil_mode))
        y = F.squeeze(y, 2) if row else y
        most = [-(-(n + p) // s) for n, p, s in zip(self.size, self.before, self.stride)]
        if ceil_mode and any(count > limit for count, limit in zip(y.shape[2:], most)):
            return y[(..., *map(slice, most))]
        return y


def _conv(
    site: Site,
    x: Value,
    W: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Any:
    window = _Window(x, W.shape[2:], **geometry)
    pad = window.before
    if window.before != window.after:
        keeps_zero = isinstance(x, Rounded) and x.span and x.is_uniform and x.zero % 1 == 0
        if isinstance(x, Rounded) and not keeps_zero:
            site.warn("its padding is uneven, so its input stays floats")
        x = moved(x if keeps_zero else plain(x), lambda x: window.pad(x, 0))
        pad = [0] * window.ndim
    settings = {"stride": tuple(window.stride), "pad": tuple(pad), "dilate": tuple(window.dilate)}
    convolve: Any = F.convolution_2d if window.ndim == 2 else F.convolution_1d
    return _product(site, functools.partial(convolve, groups=group, **settings), x, W, b, groups=group)


def _conv_integer(
    site: Site,
    x: Value,
    W: Value,
    x_zero: np.ndarray | None = None,
    w_zero: np.ndarray | None = None,
    **settings: Any,
) -> Any:
    return _conv(site, centred(x, x_zero, 1), centred(W, w_zero, 0), **settings)


def _matmul_integer(
    site: Site, a: Value, b: Value, a_zero: np.ndarray | None = None, b_zero: np.ndarray | None = None
) -> Any:
    return _matmul(site, centred(a, a_zero, -2), centred(b, b_zero, -1))


def _conv_transpose(
    site: Site,
    x: Value,
    W: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] = (0, 0),
    **geometry: Any,
) -> Any:
    w = _Window(x, W.shape[2:], **geometry)
    fits = w.ndim == 2 and "SAME" not in geometry.get("auto_pad", "")
    require(fits, "it must slide along 2 axes, and state its padding")
    axes = zip(w.size, w.ksize, w.stride, w.dilate, w.before, w.after, output_padding)
    size = tuple((n - 1) * s + d * (k - 1) + 1 - p - q + extra for n, k, s, d, p, q, extra in axes)
    settings: Any = {"stride": tuple(w.stride), "pad": tuple(w.before), "dilate": tuple(w.dilate)}
    settings["outsize"] = size if w.before != w.after or any(output_padding) else None
    return _product(site, functools.partial(F.deconvolution_2d, groups=group, **settings), x, W, b, 1, group)


def _max_pool(site: Site, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Any:
    window = _Window(x, **geometry)
    if isinstance(x, Rounded) and set(x.step.shape[-window.ndim :]) <= {1}:  # rounding keeps the order
        return dataclasses.replace(x, x=window.pool(F.max_pooling_2d, x.x, -math.inf, ceil_mode))
    return window.pool(F.max_pooling_2d, plain(x), -math.inf, ceil_mode)


def _average_pool(
    site: Site, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Any:
    window, x = _Window(x, **geometry), plain(x)
    y = window.pool(F.average_pooling_2d, x, 0, ceil_mode)
    ones = np.ones((1, 1, *window.size), x.dtype)
    counted = window.pool(F.average_pooling_2d, ones, count_include_pad, ceil_mode, pads_itself=False)
    may_overhang = ceil_mode and site.has_open_axes  # at other sizes, if not at this one
    return y / counted if may_overhang or not np.allclose(counted.array, 1) else y


def _batch_norm(
    site: Site,
    x: Value,
    *vectors: Any,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    is_test: int = 1,
    training_mode: int = 0,
) -> Any:
    require(spatial and not training_mode, "it must be in evaluation mode, with one mean for each channel")
    held = (
        site.hold(name, plain(x)) for name, x in zip(("gamma", "beta", "mean", "var"), vectors, strict=True)
    )
    return F.fixed_batch_normalization(plain(x), *held, epsilon)  # type: ignore[call-arg]


def _reshape(site: Site, x: Value, shape: Sequence[int], *, allowzero: int = 0) -> Any:
    """A file for one batch size writes that size as a plain number."""
    lengths = [x.shape[i] if n == 0 and not allowzero else int(n) for i, n in enumerate(shape)]
    if not is_constant(x) and lengths[:1] == [site.declared_batch] and x.shape[0] % site.batch == 0:
        lengths[0] = site.batch
    return moved(x, lambda x: x.reshape(lengths))


def _softmax(function: Callable[..., Any], site: Site, x: Value, *, axis: int | None = None) -> Any:
    """Before opset 13, it takes all the axes from `axis` on as one."""
    x = plain(x)
    axis = (-1 if site.opset >= 13 else 1) if axis is None else axis
    if site.opset >= 13 or axis % x.ndim == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], -1), -1).reshape(x.shape)


def _split(
    site: Site, x: Value, split: Sequence[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> Any:
    sizes = [-(-x.shape[axis] // site.outputs)] * site.outputs if split is None else split
    return F.split_axis(plain(x), np.cumsum(sizes)[:-1].tolist(), axis)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Reshape": _reshape,
    "Split": _split,
    "Softmax": functools.partial(_softmax, F.softmax),
    "LogSoftmax": functools.partial(_softmax, F.log_softmax),
}
