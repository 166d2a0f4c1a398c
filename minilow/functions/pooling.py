"""Max and average pooling."""

from typing import Any

from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.kernels import pooling
from minilow.kernels.memory import recycling
from minilow.kernels.window import Window
from minilow.utils import mistakes
from minilow.utils.arguments import floating
from minilow.variable import Variable


def _window(x: Array, ksize: Any, stride: Any, pad: Any, cover_all: bool) -> Window:
    floating(x=x)
    if x.ndim != 4:
        raise ValueError(f"x must have shape (B, C, H, W), got {x.shape}")
    return Window.make(x.shape[2:], ksize, ksize if stride is None else stride, pad, 1, cover_all)


class MaxPooling2D(Function):
    def __init__(
        self, ksize: Any, stride: Any, pad: Any, cover_all: bool, return_indices: bool = False
    ) -> None:
        self.ksize, self.stride, self.pad = ksize, stride, pad
        self.cover_all, self.return_indices = bool(cover_all), bool(return_indices)

    @recycling
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        self._window = _window(inputs[0], self.ksize, self.stride, self.pad, self.cover_all)
        y, choices = pooling.max_pool(inputs[0], self._window, self.return_indices or any(self.needs_grad))
        if any(self.needs_grad):
            self._choices = choices
        return (y, pooling.indices(choices, self._window)) if self.return_indices else (y,)

    @recycling
    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (pooling.max_unpool(grad_outputs[0], self._choices, self._window),)


class AveragePooling2D(Function):
    def __init__(self, ksize: Any, stride: Any, pad: Any) -> None:
        self.ksize, self.stride, self.pad = ksize, stride, pad

    @recycling
    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        self._window = _window(inputs[0], self.ksize, self.stride, self.pad, False)
        return (pooling.average_pool(inputs[0], self._window),)

    @recycling
    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (pooling.average_pool(grad_outputs[0], self._window, adjoint=True),)


def max_pooling_2d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True, return_indices: bool = False
) -> Any:
    """Return the maximum of each window of x (B, C, H, W). `stride` defaults to `ksize`.

    Padding reads −inf, and under `cover_all` the last windows may overhang the far edges. At a tie the first
    element, row by row, gets the gradient; a NaN wins. `return_indices` adds that element's int32 place in
    its window as a second result.
    """
    function = MaxPooling2D(ksize, stride, pad, cover_all, return_indices)
    y = function(x)
    if (pad or stride) and function._window.has_empty_window:
        mistakes.warn(
            "a window of max_pooling_2d holds only padding, so it gives -inf: pass cover_all=False, and keep "
            "pad below ksize"
        )
    return y


def average_pooling_2d(x: Any, ksize: Any, stride: Any = None, pad: Any = 0) -> Variable:
    """Return the mean of each window of x (B, C, H, W). `stride` defaults to `ksize`; padding reads 0."""
    return AveragePooling2D(ksize, stride, pad)(x)
