"""The float32 convolution and its adjoints on minilow's own threads, with nothing unfolded in memory.

Any other kind of operand is unpacked. A planner returns None unless the engine is 'pool'.
"""

from __future__ import annotations

import itertools

import numpy as np

from minilow.cuda import Array
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense
from minilow.kernels.operand import Engine, Operand, Plan

KERNEL = "fma"
MIN_GRADIENT_CHANNELS = 8  # vectors run across the input gradient's channels; with fewer, folding is faster


def _filters(w: Operand, groups: int) -> Array:
    """View w as (groups, O / groups, C / groups, kh, kw)."""
    filters = channels_first(w.unpack())
    return filters.reshape(groups, -1, *filters.shape[1:])


def convolution(
    x: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan | None:
    if engine != "pool":
        return None
    window, filters, bias = conv.window, _filters(w, conv.groups), None if bias is None else dense(bias)

    def run(x: Operand) -> Array:
        y = memory.empty((x.shape[0], *window.out_size, w.shape[0]), np.float32)
        backend(y).convolve(x.unpack(), filters, window.axes, bias, y)
        return y

    return conv.finished(Plan(KERNEL, run), w)


def input_gradient(g: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    """A convolution of g for each phase of the stride, by filters whose channels have changed places."""
    if engine != "pool" or (conv.groups == 1 and w.shape[3] < MIN_GRADIENT_CHANNELS):
        return None
    window, filters = conv.window, _filters(w, conv.groups).swapaxes(1, 2)
    phases = list(itertools.product(window.vertical.phases(), window.horizontal.phases()))
    reached = sum(v.count * h.count for (*_, v), (*_, h) in phases)

    def run(gradient: Operand) -> Array:
        g, new = gradient.unpack(), memory.empty if reached == window.pixels else memory.zeros
        gx = new((len(g), *window.size, conv.groups * w.shape[3]), np.float32)
        for (lines, down, v), (pixels, across, h) in phases:
            # Taps in their own order are the quickest to copy.
            taps = filters[..., down, across][..., ::-1, ::-1]
            backend(gx).convolve(g, taps, (v.mirrored(), h.mirrored()), None, gx[:, lines, pixels])
        return gx

    return Plan(KERNEL, run)


def weight_gradient(g: Operand, x: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    """The result is a view of (O, C / groups, kh, kw) in C order, which is how links keep their weights."""
    if engine != "pool":
        return None
    window, groups, outputs, depth = conv.window, conv.groups, g.shape[3], x.shape[3] // conv.groups

    def run(g: Operand) -> Array:
        gw = memory.empty((groups, outputs // groups, depth, window.tap_count), np.float32)
        backend(gw).convolve_sums(x.unpack(), g.unpack(), window.axes, gw)
        return channels_last(gw.reshape(outputs, depth, *window.ksize))

    return Plan(KERNEL, run)
