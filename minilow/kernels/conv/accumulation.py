"""Convolutions of integers or bits in a narrow accumulator."""

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.integers import convolved, padded_with
from minilow.kernels.integers import IntMatrix
from minilow.kernels.matmul.accumulation import Accumulated
from minilow.kernels.matmul.integers import as_integers
from minilow.kernels.operand import Engine, Operand, Plan


def _padded(x: IntMatrix, value: int) -> tuple[IntMatrix, int]:
    """Return x with room in its span for the padding, and the integer that stands for `value`."""
    scales = np.ones(1) if x.scale is None else cuda.to_cpu(x.scale).ravel()
    zero, scale = 0 if x.zero is None else int(x.zero.reshape(())), float(scales[0])
    fill = round(value / scale) if abs(scale) > 2**-9 else 0
    padded = padded_with(x, zero + fill)
    low, high = padded.span
    if not ((abs(fill * scales - value) < 1e-6).all() and low >= -128 and high <= (127 if low else 255)):
        raise ValueError(
            f"pad_value must be one of the input's levels under an Accumulator, got {value} with a step of "
            f"{scale:g} and codes from {x.span[0]} to {x.span[1]}"
        )
    return padded, fill


def convolution(
    x: Operand, w: Accumulated, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    window = conv.window
    multiply = w.multiplier(conv.weight_matrix(w.weights), bias, window.tap_count)

    def run(x: Operand) -> Array:
        x, fill = as_integers(x), 0
        if conv.pad_value and window.reads_padding and x.shape[0]:
            x, fill = _padded(x, conv.pad_value)
        return convolved(x, multiply, window, conv, w.shape[0], fill)

    return Plan(w.kernel, run)
