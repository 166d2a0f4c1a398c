"""The operators with weights or windows, as functions. Those whose weights are constants become links."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.specs import MAX_ELEMENTS
from minilow.core.variable import Variable
from minilow.functions.layer_normalization import RMSNormalization
from minilow.functions.shapes import Pad
from minilow.interchange.importing.operators.tools import beside, peek
from minilow.utils.arguments import axis_index, choice, require

_MOST_PADDING = 2**20


class Sliding:
    """The geometry of a convolution or a pooling in one or two dimensions, over an input of `shape`."""

    def __init__(
        self,
        shape: Sequence[int],
        kernel_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
    ) -> None:
        self.size, self.ndim = shape[2:], len(kernel_shape)
        require(self.ndim == len(self.size) in (1, 2), f"it must slide along 1 or 2 axes, got shape {shape}")
        self.ksize = tuple(kernel_shape)
        self.stride = tuple(strides or [1] * self.ndim)
        self.dilate = tuple(dilations or [1] * self.ndim)
        self.reach = [d * (k - 1) + 1 for k, d in zip(self.ksize, self.dilate)]
        pads = pads or [0] * 2 * self.ndim
        require(max(pads) <= _MOST_PADDING, f"its pads, {pads}, pass the limit of {_MOST_PADDING}")
        self.before, self.after = tuple(pads[: self.ndim]), tuple(pads[self.ndim :])
        self.follows_size = False
        if "SAME" in choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")):
            self.follows_size = max(self.stride) > 1 and max(self.reach) > 1
            totals = list(map(_same_padding, self.size, self.reach, self.stride))
            self.before = tuple((total + (auto_pad == "SAME_LOWER")) // 2 for total in totals)
            self.after = tuple(total - n for total, n in zip(totals, self.before))

    @property
    def is_even(self) -> bool:
        """Whether the padding is the same on both sides, at every size."""
        return not self.follows_size and self.before == self.after

    def cover_all(self) -> bool | None:
        """Return the `cover_all` that gives the same windows at this size with `before` on both sides."""
        for overhangs in False, True:
            axes = zip(self.size, self.reach, self.stride, self.before, self.after)
            if all(
                (n + p + q - k) // s == (n + 2 * p - k + overhangs * (s - 1)) // s for n, k, s, p, q in axes
            ):
                return overhangs
        return None

    def padded(self, x: Variable, value: float) -> Variable:
        return Pad([[0, 0], [0, 0], *map(list, zip(self.before, self.after))], value)(x)

    def pool(
        self, pooling: Callable[..., Variable], x: Variable, fill: float, ceil_mode: int, padding: float
    ) -> Variable:
        """Pool with this `padding`. The function's own, and what lies beyond the edges, is `fill`."""
        require(set(self.dilate) == {1}, f"dilations must be 1, got {self.dilate}")
        pad = self.before
        if padding != fill or not self.is_even or any(p >= k for p, k in zip(pad, self.ksize)):
            x = self.padded(x, padding)
            if ceil_mode:  # no window may start beyond the last pixel
                beyond = [
                    [0, max(min(s - 1, k - 1 - q), 0)] for k, s, q in zip(self.ksize, self.stride, self.after)
                ]
                x = Pad([[0, 0], [0, 0], *beyond], fill)(x)
            pad, ceil_mode = (0,) * self.ndim, 0
        if self.ndim == 2:
            return pooling(x, self.ksize, self.stride, pad, cover_all=bool(ceil_mode))
        geometry = (1, *self.ksize), (1, *self.stride), (0, *pad)
        return pooling(F.expand_dims(x, 2), *geometry, cover_all=bool(ceil_mode)).squeeze(2)


def _same_padding(n: int, reach: int, stride: int) -> int:
    """Return the padding that gives ⌈n/stride⌉ windows, with no comparison that would bind an open axis."""
    if 1 in (reach, stride):
        return reach - 1
    total = reach - 1 - (n - 1) % stride
    return total if reach >= stride else total * (total // stride + 1)


def _conv(
    x: Variable,
    W: Variable,
    b: Variable | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **geometry: Any,
) -> Variable:
    window = Sliding(x.shape, [peek(n) for n in W.shape[2:]], **geometry)
    x, pad = (x, window.before) if window.is_even else (window.padded(x, 0), 0)
    convolve: Callable[..., Variable] = F.convolution_2d if window.ndim == 2 else F.convolution_1d
    return convolve(x, W, b, window.stride, pad, dilate=window.dilate, groups=group)


def _conv_transpose(
    x: Variable, W: Variable, b: Variable | None = None, *, group: int = 1, **geometry: Any
) -> Variable:
    window = Sliding(x.shape, W.shape[2:], **geometry)
    size = [peek(n) * s + k for n, s, k in zip(window.size, window.stride, window.reach)]
    count = math.prod(size) * peek(W.shape[1]) * group
    require(
        count <= MAX_ELEMENTS,
        f"its result, of about {size} pixels, passes the limit of {MAX_ELEMENTS} elements",
    )
    return F.deconvolution_2d(x, W, b, window.stride, window.before, dilate=window.dilate, groups=group)


def _centred(x: Variable, zero: Variable | None, axis: int) -> Variable:
    """Return integers less their zero point in float64, which holds their sums of products exactly."""
    x = x.astype(np.float64)
    if zero is None:
        return x
    return x - (zero.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if zero.ndim == 1 else zero)


def _as_int32(sums: Variable) -> Variable:
    return sums.astype(np.int64).astype(np.int32)  # which wraps around


def _conv_integer(
    x: Variable, W: Variable, x_zero: Variable | None = None, w_zero: Variable | None = None, **settings: Any
) -> Variable:
    return _as_int32(_conv(_centred(x, x_zero, 1), _centred(W, w_zero, 0), **settings))


def _matmul_integer(
    a: Variable, b: Variable, a_zero: Variable | None = None, b_zero: Variable | None = None
) -> Variable:
    return _as_int32(_centred(a, a_zero, -2) @ _centred(b, b_zero, -1))


def _max_pool(x: Variable, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Variable:
    floats = x if x.dtype.kind == "f" else x.astype(np.float32)
    y = Sliding(x.shape, **geometry).pool(F.max_pooling_2d, floats, -math.inf, ceil_mode, -math.inf)
    return F.cast(y, x.dtype)


def _average_pool(
    x: Variable, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Variable:
    window = Sliding(x.shape, **geometry)
    y = window.pool(F.average_pooling_2d, x, 0, ceil_mode, 0)
    has_padding = window.follows_size or any(window.before + window.after)
    if not ceil_mode and (count_include_pad or not has_padding):
        return y
    ones = beside(np.ones((1, 1, *window.size), x.dtype), x)
    return y / window.pool(F.average_pooling_2d, ones, 0, ceil_mode, count_include_pad)


def _batch_norm(
    x: Variable,
    gamma: Variable,
    beta: Variable,
    mean: Variable,
    var: Variable,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    is_test: int = 1,
    training_mode: int = 0,
) -> Variable:
    require(not training_mode, "it uses the batch's statistics: export the model in evaluation mode")
    choice("spatial", spatial, (1,))
    return F.fixed_batch_normalization(x, gamma, beta, mean, var, epsilon)


def _over_last_axes(function: Callable[..., Variable], x: Variable, axis: int, gamma: Variable) -> Variable:
    """Apply `function(rows, gamma)`, where the axes from `axis` on make a row."""
    axis = axis_index(axis, x.ndim)
    if axis == x.ndim - 1 > 0 and gamma.shape == (peek(x.shape[-1]),):
        return function(x, gamma)
    rows = x.reshape(math.prod(x.shape[:axis]), -1)
    return function(rows, beside(np.ones(rows.shape[1], x.dtype), x)).reshape(x.shape) * gamma


def _layer_norm(
    x: Variable,
    gamma: Variable,
    beta: Variable | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    y = _over_last_axes(
        lambda rows, scale: F.layer_normalization(rows, scale, scale * 0, epsilon), x, axis, gamma
    )
    return y if beta is None else y + beta


def _rms_norm(
    x: Variable, gamma: Variable, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Variable:
    return _over_last_axes(lambda rows, scale: RMSNormalization(epsilon)(rows, scale), x, axis, gamma)


def _group_norm(
    x: Variable,
    gamma: Variable,
    beta: Variable,
    *,
    num_groups: int = 0,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    """With no `num_groups` it is InstanceNormalization."""
    return F.group_normalization(x, num_groups or peek(x.shape[1]), gamma, beta, epsilon)


def _attention(
    q: Variable, k: Variable, v: Variable, mask: Variable | None, *factors: np.ndarray, scale: float
) -> Variable:
    """The scores are q·kᵀ times `scale` and all the `factors`."""
    excess = math.prod([scale, math.sqrt(peek(q.shape[-1])), *(factor.item() for factor in factors)])
    return F.attention(q if math.isclose(excess, 1, rel_tol=1e-6) else q * excess, k, v, mask=mask)


OPERATORS: dict[str, Callable[..., Any]] = {
    "MatMul": lambda a, b: a @ b,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "PRelu": lambda x, slope: F.where(x < 0, x * slope, x),
    "minilow.Attention": _attention,
    "minilow.Padding": lambda x, **geometry: Sliding(x.shape, **geometry).padded(x, 0),
}
