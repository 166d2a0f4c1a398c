"""Activations, softmax and normalisation. `kernels/reference` defines each function."""

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.gpu.passes import sum_channels

_self_gate = Kernel("rows.cu", "self_gate")
_relu = Kernel("rows.cu", "relu")
_relu_gradient = Kernel("rows.cu", "relu_gradient")
_softmax = Kernel("rows.cu", "softmax")
_softmax_gradient = Kernel("rows.cu", "softmax_gradient")
_normalize = Kernel("rows.cu", "normalize_rows")
_normalize_gradient = Kernel("rows.cu", "normalize_rows_gradient")
_normalize_sums = Kernel("rows.cu", "normalize_rows_sums")
_rotate_pairs = Kernel("rows.cu", "rotate_pairs")


def self_gate(gate: int, x: Array, g: Array, out: Array) -> None:
    _self_gate.over(x.size, gate, *contiguous(x, g), out, x.size)


def relu(x: Array, top: float, out: Array, mask: Array) -> None:
    _relu.over(32 * -(-x.size // 32), *contiguous(x), top, out, mask, x.size)


def relu_gradient(mask: Array, g: Array, out: Array) -> None:
    _relu_gradient.over(g.size, mask, *contiguous(g), out, g.size)


def softmax(x: Array, logarithm: bool, out: Array) -> None:
    _softmax.over(32 * len(x), *contiguous(x), logarithm, out, *x.shape)


def softmax_gradient(y: Array, g: Array, logarithm: bool, out: Array) -> None:
    _softmax_gradient.over(32 * len(y), *contiguous(y, g), logarithm, out, *y.shape)


def normalize_rows(x: Array, gamma: Array, beta: Array, eps: float, out: Array, statistics: Array) -> None:
    _normalize.over(32 * len(x), *contiguous(x, gamma, beta), eps, out, statistics, *x.shape)


def normalize_rows_gradient(
    x: Array, g: Array, gamma: Array, statistics: Array, centred: bool, gx: Array, sums: Array
) -> None:
    x, g, gamma, statistics = contiguous(x, g, gamma, statistics)
    _normalize_gradient.over(32 * len(x), x, g, gamma, statistics, centred, gx, *x.shape)
    sum_channels(_normalize_sums, len(x), True, sums, x, g, statistics, len(x))


def rotate_pairs(x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    _rotate_pairs.over(x.size // 2, *contiguous(x, cos, sin), interleaved, out, *x.shape)
