"""Crops, flips and normalisation, for one image or a whole batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minilow import cuda, random
from minilow.cuda import Array
from minilow.utils.arguments import pair


class Transform:
    """A function of images that leaves its argument unchanged."""

    def __call__(self, data: Any) -> Any:
        """Transform an image (channels, height, width), a batch of them, or the first field of a tuple."""
        if isinstance(data, tuple) and data:
            return (self(data[0]), *data[1:])
        if not cuda.is_array(data):
            raise TypeError(
                f"{type(self).__name__} takes an array, or a tuple that starts with one, "
                f"got {type(data).__name__}"
            )
        if data.ndim not in (3, 4):
            raise ValueError(
                f"{type(self).__name__} takes (channels, height, width) or a batch of that, "
                f"got shape {data.shape}; the built-in data sets give it with ndim=3"
            )
        with cuda.using_device(cuda.device_of(data)):
            return self._apply(data) if data.ndim == 4 else self._apply(data[None])[0]

    def _apply(self, x: Array) -> Array:
        raise NotImplementedError


class RandomCrop(Transform):
    """Pads each image with zeros, and cuts out a window at a place drawn uniformly for that image.

    Args:
        size: The window's side, or its (height, width).
        pad: The zeros on each side, or (vertical, horizontal). `RandomCrop(32, pad=4)` is usual for CIFAR.
    """

    def __init__(self, size: int | tuple[int, int], pad: int | tuple[int, int] = 0) -> None:
        self.size = pair("size", size, 1)
        self.pad = pair("pad", pad, 0)

    def _apply(self, x: Array) -> Array:
        xp = cuda.get_array_module(x)
        height, width = self.size
        x = _padded(x, *self.pad)
        spare = np.array(_margins(x, self.size))
        corners = random.generator().integers(spare + 1, size=(len(x), 2))
        y = xp.empty((*x.shape[:2], height, width), x.dtype)
        for i, (top, left) in enumerate(corners.tolist()):
            y[i] = x[i, :, top : top + height, left : left + width]
        return y


class CenterCrop(Transform):
    """Cuts out the middle `size`, a side or (height, width). An odd margin loses more below and right."""

    def __init__(self, size: int | tuple[int, int]) -> None:
        self.size = pair("size", size, 1)

    def _apply(self, x: Array) -> Array:
        top, left = (margin // 2 for margin in _margins(x, self.size))
        return x[:, :, top : top + self.size[0], left : left + self.size[1]].copy()


class RandomFlip(Transform):
    """Mirrors each image from left to right with probability 1/2."""

    def _apply(self, x: Array) -> Array:
        y = cuda.get_array_module(x).empty(x.shape, x.dtype)
        for i, flipped in enumerate((random.generator().random(len(x)) < 0.5).tolist()):
            y[i] = x[i, :, :, ::-1] if flipped else x[i]
        return y


class Normalize(Transform):
    """Computes (x − mean) / std in the dtype of x, or in float32 for integers. NaN stays NaN.

    Args:
        mean: One number, or one for each channel.
        std: Likewise, and positive.
    """

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        self.mean = _per_channel("mean", mean)
        self.std = _per_channel("std", std)
        if (self.std <= 0).any():
            raise ValueError(f"std must be positive, got {std!r}")

    def _apply(self, x: Array) -> Array:
        dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float32)

        def operand(name: str, values: np.ndarray) -> Array:
            if len(values) not in (1, x.shape[1]):
                raise ValueError(
                    f"{name} has {len(values)} channels, but (channels, height, width) is {x.shape[1:]}"
                )
            return cuda.to_device(cuda.device_of(x), values.astype(dtype).reshape(-1, 1, 1))

        y = x.astype(dtype, copy=False) - operand("mean", self.mean)
        y /= operand("std", self.std)
        return y


class Compose:
    """Applies `transforms` in order. Any function may be among them; it gets the whole example or batch."""

    def __init__(self, *transforms: Callable[[Any], Any]) -> None:
        for transform in transforms:
            check_transform("each of transforms", transform)
        self.transforms = transforms

    def __call__(self, data: Any) -> Any:
        """Return `data` after all the transforms."""
        for transform in self.transforms:
            data = transform(data)
        return data


def check_transform(name: str, transform: object) -> None:
    """Refuse what cannot be called, and a class such as `RandomFlip` that lacks its parentheses."""
    if not callable(transform) or (isinstance(transform, type) and issubclass(transform, Transform)):
        raise TypeError(f"{name} must be a function or an object such as RandomFlip(), got {transform!r}")


def _padded(x: Array, rows: int, columns: int) -> Array:
    if not rows and not columns:
        return x
    height, width = x.shape[2:]
    y = cuda.get_array_module(x).zeros((*x.shape[:2], height + 2 * rows, width + 2 * columns), x.dtype)
    y[:, :, rows : rows + height, columns : columns + width] = x
    return y


def _margins(x: Array, size: tuple[int, int]) -> tuple[int, int]:
    """Return the rows and columns that a window of `size` leaves over."""
    if size[0] > x.shape[2] or size[1] > x.shape[3]:
        raise ValueError(f"size must fit in the images, which with any padding are {x.shape[2:]}, got {size}")
    return x.shape[2] - size[0], x.shape[3] - size[1]


def _per_channel(name: str, value: ArrayLike) -> np.ndarray:
    values = np.asarray(value)
    if values.dtype.kind not in "iuf" or values.squeeze().ndim > 1 or not values.size:
        raise TypeError(f"{name} must be a number, or one for each channel, got {value!r}")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, got {value!r}")
    return values.astype(np.float64).ravel()
