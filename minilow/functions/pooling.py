"""Max and average pooling, and unpooling."""

from typing import Any

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.functions.checks import check_images, fixed_size, least_size, limited, output_size
from minilow.kernels.ops import pooling
from minilow.kernels.window import Pair, Window
from minilow.utils.arguments import choice, floating, single


def _check_padding(ksize: Pair, pad: Pair) -> None:
    if pad[0] >= ksize[0] or pad[1] >= ksize[1]:
        raise ValueError(
            f"pad must be below ksize, or a window would hold only padding; got {pad} and {ksize}"
        )


class _Pooling(Operation):
    """`empty_windows` keeps the windows that hold only padding, as frozen files before version 3 do."""

    keeps_inputs = False

    def __init__(
        self, ksize: Any, stride: Any, pad: Any, cover_all: bool = False, empty_windows: bool = False
    ) -> None:
        self.ksize, self.stride, self.pad = ksize, stride, pad
        self.cover_all, self.empty_windows = bool(cover_all), empty_windows

    def window(self, size: Pair) -> Window:
        """Return the window over images of this size."""
        stride = self.ksize if self.stride is None else self.stride
        return Window.make(size, self.ksize, stride, self.pad, 1, self.cover_all, self.empty_windows)

    def _window_over(self, x: Array) -> Window:
        floating(x=x)
        check_images(x)
        return self.window(x.shape[2:])

    def infer(self, x: Spec) -> Spec | list[Spec]:
        floating(x=x)
        return Spec((*x.shape[:2], *output_size(x, self.window(least_size(x)))), x.dtype)


class MaxPooling2D(_Pooling, name="MaxPooling2D"):
    def __init__(
        self,
        ksize: Any,
        stride: Any,
        pad: Any,
        cover_all: bool,
        return_indices: bool,
        empty_windows: bool = False,
    ) -> None:
        super().__init__(ksize, stride, pad, cover_all, empty_windows)
        self.return_indices = bool(return_indices)

    def forward(self, inputs: Arrays) -> Arrays:
        self._window = self._window_over(inputs[0])
        if not self.empty_windows:
            _check_padding(self._window.ksize, self._window.pad)
        y, choices = pooling.max_pool(inputs[0], self._window, self.return_indices or any(self.needs_grad))
        if any(self.needs_grad):
            self._choices = choices
        return (y, pooling.indices(choices, self._window)) if self.return_indices else (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (pooling.unpool(grad_outputs[0], self._window, self._choices),)

    def infer(self, x: Spec) -> list[Spec]:
        y: Any = super().infer(x)
        if not self.empty_windows:
            window = self.window(least_size(x))
            _check_padding(window.ksize, window.pad)
        return [y, Spec(y.shape, "int32")] if self.return_indices else [y]


class AveragePooling2D(_Pooling, name="AveragePooling2D"):
    def forward(self, inputs: Arrays) -> Arrays:
        self._window = self._window_over(inputs[0])
        return (pooling.sum_pool(inputs[0], self._window, self._window.tap_count),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (pooling.unpool(grad_outputs[0], self._window, divisor=self._window.tap_count),)


def max_pooling_2d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True, return_indices: bool = False
) -> Any:
    """Return the maximum of each window of x (B, C, H, W). `stride` defaults to `ksize`.

    Padding reads −inf, and `pad` must be below `ksize`. Under `cover_all` the last windows may overhang the
    far edges, as long as they hold a pixel. At a tie the first element, row by row, gets the gradient; a NaN
    wins. `return_indices` adds that element's int32 place in its window as a second result.
    """
    return MaxPooling2D(ksize, stride, pad, cover_all, return_indices)(x)


def average_pooling_2d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, *, cover_all: bool = False
) -> Variable:
    """Return the mean of each window of x (B, C, H, W). `stride` defaults to `ksize`.

    Padding reads 0, and so does what lies beyond the far edges, which the last windows may overhang under
    `cover_all`, as long as they hold a pixel.
    """
    return AveragePooling2D(ksize, stride, pad, cover_all)(x)


def _as_rows(x: Any, ksize: Any, stride: Any, pad: Any) -> tuple[Any, ...]:
    """Return the arguments of a 1-D pooling as those of a 2-D one on images of one row."""
    x, ksize = as_variable(x), single("ksize", ksize, 1)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (B, C, L), got {x.shape}")
    stride = ksize if stride is None else single("stride", stride, 1)
    return x.reshape(*x.shape[:2], 1, x.shape[2]), (1, ksize), (1, stride), (0, single("pad", pad, 0))


def max_pooling_1d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True, return_indices: bool = False
) -> Any:
    """`max_pooling_2d` along the last axis of x (B, C, L)."""
    y = max_pooling_2d(*_as_rows(x, ksize, stride, pad), cover_all, return_indices)  # type: ignore[call-arg]
    return (y[0].squeeze(2), y[1].squeeze(2)) if return_indices else y.squeeze(2)


def average_pooling_1d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, pad_value: int | None = 0
) -> Variable:
    """`average_pooling_2d` along the last axis of x (B, C, L).

    With `pad_value=None` the padding does not count, and `pad` must be below `ksize`.
    """
    counts_padding = choice("pad_value", pad_value, (0, None)) is not None
    rows, *geometry = _as_rows(x, ksize, stride, pad)
    y = average_pooling_2d(rows, *geometry)
    if not counts_padding:
        _check_padding(geometry[0], geometry[2])
        with cuda.using_device(cuda.device_of(y.array)):
            ones = y.xp.ones((1, 1, *rows.shape[2:]), y.dtype)
        y = y / average_pooling_2d(ones, *geometry)
    return y.squeeze(2)


class Unpooling2D(Operation, name="Unpooling2D"):
    keeps_inputs = False

    def __init__(self, ksize: Any, stride: Any, pad: Any, outsize: Any, cover_all: bool) -> None:
        self.ksize, self.stride = ksize, ksize if stride is None else stride
        self.pad, self.outsize, self.cover_all = pad, outsize, bool(cover_all)

    def window(self, size: tuple[int, int]) -> Window:
        """Return the window of the pooling that gives images of this size."""
        geometry = self.ksize, self.stride, self.pad, 1
        window = Window.leading_to(size, *geometry, self.outsize)
        given = (None, None) if self.outsize is None else self.outsize
        spare = [s - 1 if self.cover_all and n is None else 0 for s, n in zip(window.stride, given)]
        outsize = window.size[0] - spare[0], window.size[1] - spare[1]
        # The last window that `cover_all` adds may be empty. Pooling drops it, and x may have it or not.
        for empty_windows in (True, False) if min(outsize) > 0 else ():
            window = Window.make(outsize, *geometry, self.cover_all, empty_windows)
            if window.out_size == size:
                return window
        raise ValueError(
            f"outsize must be a size that pooling with cover_all={self.cover_all} takes to that of x, "
            f"{size}; got {outsize}"
        )

    def forward(self, inputs: Arrays) -> Arrays:
        floating(x=inputs[0])
        check_images(inputs[0])
        self._window = self.window(inputs[0].shape[2:])
        return (pooling.unpool(inputs[0], self._window),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (pooling.sum_pool(grad_outputs[0], self._window),)

    def infer(self, x: Spec) -> Spec:
        floating(x=x)
        return Spec((*x.shape[:2], *limited(self.window(fixed_size(x))).size), x.dtype)


def unpooling_2d(
    x: Any, ksize: Any, stride: Any = None, pad: Any = 0, outsize: Any = None, cover_all: bool = True
) -> Variable:
    """Spread each pixel of x (B, C, H, W) over its window; overlaps add up. `stride` defaults to `ksize`.

    `outsize` is a (height, width) that pooling with these arguments takes to (H, W). By default it is
    stride·(H − 1) + ksize − 2·pad, and stride − 1 less under `cover_all`. So to double the size, write
    `unpooling_2d(x, 2, cover_all=False)`.
    """
    return Unpooling2D(ksize, stride, pad, outsize, cover_all)(x)
