"""A transposed convolution, made of the products of plain ones. It multiplies no inserted zeros."""

from __future__ import annotations

import dataclasses
from typing import Any

from minilow.cuda import Array
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.device import memory
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, FloatMatrix, Operand, Plan


class TransposedConvolution(Convolution):
    """The adjoint of the convolution `plain`, with w (O, kh, kw, C / groups) for x's C channels and y's O.

    On floats, its forward product is that one's input gradient, and the other way round. But bits and
    integers are packed along C and scaled along O, as only a forward product takes them. So for those, every
    stride-th pixel of y is a convolution of x with some of the taps.
    """

    def __init__(self, plain: Convolution) -> None:
        super().__init__(plain.window, plain.groups)
        self.plain = plain

    def _phases(self) -> list[tuple[tuple[slice, ...], tuple[slice, ...], Convolution]]:
        """Return the index of each phase's pixels in y, that of its taps in w, and its convolution."""
        return [
            (pixels, taps, Convolution.shared(part, self.groups)) for pixels, taps, part in self.window.phases
        ]

    def _swapped(self, w: Array) -> Array:
        """Exchange the two kinds of channels within each group."""
        by_group = w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 4)
        return by_group.reshape(-1, *by_group.shape[2:])

    def plan(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> Plan:
        if _in_floats(x, w):
            return self.finished(self._plan_in_floats(w, engine), w, bias)
        plans = [(at, conv.plan(x, _cut(w, taps), engine, bias)) for at, taps, conv in self._phases()]

        def run(x: Operand) -> Array:
            y = memory.empty((x.shape[0], *self.window.size, w.shape[0]), w.like.dtype, w.like)
            if not self.window.phases_cover:
                y[...] = 0 if bias is None else bias
            for pixels, plan in plans:
                y[pixels] = plan.run(x)
            return y

        return Plan(plans[0][1].kernel if plans else "none", run)

    def _plan_in_floats(self, w: Operand, engine: Engine) -> Plan:
        weights, kernel = FloatMatrix(dense(self._swapped(w.unpack()))), "blas" if engine == "blas" else "fma"
        name = "cudnn" if self.plain.cudnn else kernel
        return Plan(name, lambda x: self.plain.input_gradient(FloatMatrix(x.unpack()), weights, engine))

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        if _in_floats(g, w):
            return self.plain.forward(
                FloatMatrix(g.unpack()), FloatMatrix(self._swapped(w.unpack())), engine
            )[0]
        shape = g.shape[0], *self.window.out_size, self.groups * w.shape[3]
        gx = memory.zeros(shape, g.like.dtype, g.like)
        for pixels, taps, conv in self._phases():
            gx += conv.input_gradient(_cut(g, pixels), _cut(w, taps), engine)
        return gx

    def weight_gradient(self, g: Operand, x: Operand, engine: Engine) -> Array:
        if _in_floats(g, x):
            exchanged = FloatMatrix(x.unpack()), FloatMatrix(g.unpack())
            return self._swapped(self.plain.weight_gradient(*exchanged, engine))
        shape = g.shape[3], *self.window.ksize, x.shape[3] // self.groups
        gw = memory.zeros(shape, g.like.dtype, g.like)
        for pixels, taps, conv in self._phases():
            gw[taps] = conv.weight_gradient(_cut(g, pixels), x, engine)
        return gw


def _in_floats(a: Operand, b: Operand) -> bool:
    """Return whether the table would unpack both, as it does integers beside floats."""
    return "floats" in (a.kind, b.kind) and "bits" not in (a.kind, b.kind)


def _cut(x: Any, index: tuple[slice, ...]) -> Operand:
    """Return some pixels or taps of x. What they all share, such as a filter's scale, stays one number."""
    if x.kind == "accumulated":
        return dataclasses.replace(x, weights=_cut(x.weights, index))
    if x.kind == "floats":  # its kernels take any strides
        return FloatMatrix(x.array[index])
    part = x.map_rows(lambda array: array[index].copy(order="C"))
    for name in ("scale", "zero", "nan_flags"):
        if (shared := getattr(x, name, None)) is not None and shared.shape[1:] == (1, 1):
            setattr(part, name, shared)
    return part
