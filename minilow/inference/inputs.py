"""Reading what a user gives a frozen model: arrays, pictures and the labels' names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minilow.core.specs import Spec
from minilow.datasets import images
from minilow.datasets.image_folder import images_under
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import Pixels
from minilow.inference.metadata import checked_pixels, has_channels_last, type_range
from minilow.utils.arguments import require

_LARGEST_SIDE = 224


def read_input(path: str, model: FrozenModel, number: int = 0) -> np.ndarray:
    """Return a batch for one of the model's inputs, from an .npy file or a picture."""
    shape, dtype = model.input_shapes[number], model.input_dtypes[number]
    if path.lower().endswith(".npy"):
        return _converted(_open_array(path, len(shape)), dtype, path)
    return _read_picture(path, model, number)[None]


class SampleFiles:
    """The samples for one of a model's inputs, in an .npy file or a folder of pictures, read when wanted.

    Where the model takes pictures of any size, they are squares of the first one's shorter side, at most 224.
    """

    def __init__(self, path: str, model: FrozenModel, number: int) -> None:
        self.model = model
        self.number = number
        self.array: np.ndarray | None = None
        shape = model.input_shapes[number]
        if Path(path).is_dir():
            self.paths = images_under(path)
            require(self.paths, f"found no image in {path}: they must end in {', '.join(images.SUFFIXES)}")
            self.side = min(*images.upright_size(self.paths[0], images.formats()), _LARGEST_SIDE)
            return
        require(path.lower().endswith(".npy"), f"{path} must be a folder of images, or an .npy file")
        self.paths = [path]
        self.array = _open_array(path, len(shape))
        found = self.array.shape[1:]
        fits = len(found) == len(shape) and all(n in (None, own) for n, own in zip(shape, found))
        require(fits, f"the samples in {path} must have shape {tuple(shape)}, got {found}")

    def __len__(self) -> int:
        return len(self.paths if self.array is None else self.array)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Return a batch."""
        if self.array is None:
            return np.stack(
                [_read_picture(self.paths[i], self.model, self.number, self.side) for i in numbers]
            )
        batch = _converted(self.array[numbers], self.model.input_dtypes[self.number], self.paths[0])
        require(not np.isnan(batch).any(), f"{self.paths[0]} holds NaN")
        return batch


def _open_array(path: str, sample_axes: int) -> np.ndarray:
    """Map a sample or a batch into memory, as a batch."""
    try:
        x = np.lib.format.open_memmap(path, "r")  # which checks the size before it reads
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or no .npy file of numbers ({error})") from None
    return x[None] if x.ndim == sample_axes else x


def _converted(x: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    """Return a copy. Its dtype changes only if no value is lost but to float rounding."""
    if x.dtype.kind not in "biuf" or (x.dtype.kind == "f") != (dtype.kind == "f"):
        raise ValueError(f"{path} must hold {dtype}, got {x.dtype}")
    with np.errstate(over="ignore"):
        converted = np.array(x).astype(dtype)
    kept = np.isinf(converted) == np.isinf(x) if dtype.kind == "f" else converted == x
    require(kept.all(), f"the values in {path} must fit {dtype}")
    return converted


def picture_shape(shape: Sequence[int | None]) -> Sequence[int | None] | None:
    """Return the (channels, height, width) of the pictures that an input takes, or None if it takes none.

    One with a square number of features takes a grey square.
    """
    if len(shape) == 1 and shape[0]:
        side = math.isqrt(shape[0])
        return (1, side, side) if side**2 == shape[0] else None
    if has_channels_last(shape):
        return shape[2], shape[0], shape[1]
    return shape if len(shape) == 3 and shape[0] in (1, 3) else None


def _read_picture(path: str, model: FrozenModel, number: int, side: int | None = None) -> np.ndarray:
    """Return a sample, scaled and cut as ImageFolder does it. A dynamic axis gets `side`, if given."""
    shape = model.input_shapes[number]
    wanted = picture_shape(shape)
    if wanted is None:
        raise ValueError(
            f"to read the image {path}, the model must take (1 or 3, height, width) "
            f"or (height, width, 1 or 3), but it takes {shape}"
        )
    channels, height, width = wanted
    if height is None or width is None:
        own_height, own_width = images.upright_size(path, images.formats())
        height = height or side or own_height
        width = width or side or own_width
    picture = images.read(path, images.formats(), 1 if channels == 1 else 3, (height, width))
    x = scale_picture(picture, pixels_of(model, number), model.input_dtypes[number])
    if has_channels_last(shape):
        return x.transpose(1, 2, 0)
    return x if len(shape) == 3 else x.ravel()


def pixels_of(model: FrozenModel, number: int = 0) -> Pixels:
    """Return (black, white) for an input: what the model says, or else an integer type's range."""
    dtype = model.input_dtypes[number]
    if model.pixels is not None:
        return checked_pixels(model.pixels, [Spec(model.input_shapes[number], dtype.name)])
    require(
        dtype.kind != "f",
        "the model does not say what range of pixels it takes: give --pixels BLACK WHITE, "
        "which is -1 1 for the models of minilow's examples; minilow convert stores it in the file",
    )
    return type_range(dtype.name)


def scale_picture(picture: np.ndarray, pixels: Pixels, dtype: np.dtype) -> np.ndarray:
    """Take a picture from 0 for black and 1 for white to `pixels`. Its channels are on axis 0."""
    by_channel = (-1, *[1] * (picture.ndim - 1))
    black = np.array(pixels[0], np.float64).reshape(by_channel)
    white = np.array(pixels[1], np.float64).reshape(by_channel)
    x = black + picture * (white - black)
    if dtype.kind != "f":
        low, high = type_range(dtype.name)
        x = np.rint(x).clip(low, np.nextafter(high + 1.0, 0))  # as a float, int64's greatest would overflow
    return x.astype(dtype)


def with_classes_from(path: str, model: FrozenModel) -> FrozenModel:
    """Return the model with the labels' names of a UTF-8 file that has one on each line."""
    not_utf8 = f"{path} is not UTF-8 text: save it as UTF-8, with the name of a class on each line"
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(not_utf8) from None
    require("\0" not in text, not_utf8)
    names = [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []
    try:
        return model.with_metadata(classes=names)
    except ValueError as error:
        raise ValueError(f"{path} must have one line for each class: {error}") from None
