"""The float32 convolution and its adjoints on minilow's own threads, with nothing unfolded in memory.

Any other kind of operand is unpacked.
"""

from __future__ import annotations

import numpy as np

from minilow.cuda import Array
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense
from minilow.kernels.operand import Engine, Operand, OperandType, Plan

KERNEL = "fma"
MIN_GRADIENT_CHANNELS = 8  # vectors run across the input gradient's channels; with fewer, folding is faster


def _filters(w: Operand, groups: int) -> Array:
    """View w as (groups, O / groups, C / groups, kh, kw)."""
    filters = channels_first(w.unpack())
    return filters.reshape(groups, -1, *filters.shape[1:])


def uses_pool(a: OperandType, b: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    return engine == "pool"


def convolution(
    x: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    window, filters, bias = conv.window, _filters(w, conv.groups), None if bias is None else dense(bias)

    def run(x: Operand) -> Array:
        y = memory.empty((x.shape[0], *window.out_size, w.shape[0]), np.float32)
        backend(y).convolve(x.unpack(), filters, window.axes, bias, y)
        return y

    return conv.finished(Plan(KERNEL, run), w)


def input_gradient_suits(g: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    return engine == "pool" and (conv.groups > 1 or w.shape[3] >= MIN_GRADIENT_CHANNELS)


def input_gradient(g: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """A convolution of g for each phase of the stride, by filters whose channels have changed places."""
    window, filters = conv.window, _filters(w, conv.groups).swapaxes(1, 2)
    new = memory.empty if window.phases_cover else memory.zeros

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        gx = new((len(g), *window.size, conv.groups * w.shape[3]), np.float32)
        for pixels, (_, down, across), part in window.phases:
            # Taps in their own order are the quickest to copy.
            taps = filters[..., down, across][..., ::-1, ::-1]
            axes = part.vertical.mirrored(), part.horizontal.mirrored()
            backend(gx).convolve(g, taps, axes, None, gx[pixels])
        return gx

    return Plan(KERNEL, run)


def weight_gradient(g: Operand, x: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """The result is a view of (O, C / groups, kh, kw) in C order, which is how links keep their weights."""
    window, groups, outputs, depth = conv.window, conv.groups, g.shape[3], x.shape[3] // conv.groups

    def run(g: Operand) -> Array:
        gw = memory.empty((groups, outputs // groups, depth, window.tap_count), np.float32)
        backend(gw).convolve_sums(x.unpack(), g.unpack(), window.axes, gw)
        return channels_last(gw.reshape(outputs, depth, *window.ksize))

    return Plan(KERNEL, run)
