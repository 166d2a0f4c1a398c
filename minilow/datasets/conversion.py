"""From the bytes of a built-in data set to the format that its `get_` function was asked for."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from minilow.datasets.tuple_dataset import TupleDataset
from minilow.utils.arguments import integer, real

Splits = tuple[TupleDataset | np.ndarray, TupleDataset | np.ndarray]  # for training and for testing


def converter(
    withlabel: bool,
    ndim: int,
    scale: float,
    dtype: DTypeLike | None,
    label_dtype: DTypeLike = np.int32,
    rgb_format: bool = False,
) -> Callable[[list[np.ndarray]], Splits]:
    """Check the arguments, before anything is downloaded, and return the conversion that they ask for."""
    if not isinstance(withlabel, (int, np.bool_)):
        raise TypeError(f"withlabel must be True or False, got {withlabel!r}; a folder goes in root=")
    integer("ndim", ndim, 1, 3)
    if rgb_format and ndim != 3:
        raise ValueError(f"rgb_format needs ndim=3, got ndim={ndim}")
    dtype = np.dtype(np.float32 if dtype is None else dtype)
    label_dtype = np.dtype(label_dtype)
    if dtype.kind != "f":
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
    if label_dtype.kind not in "iuf":
        raise TypeError(f"label_dtype must be an integer or floating-point dtype, got {label_dtype}")
    levels = (np.arange(256) * real("scale", scale) / 255).astype(dtype)  # rounded once: 255 gives `scale`

    def convert(images: np.ndarray, labels: np.ndarray) -> TupleDataset | np.ndarray:
        if ndim == 1:
            images = images.reshape(len(images), -1)
        elif ndim == 3 and images.ndim == 3:  # grey
            images = images[:, None].repeat(3 if rgb_format else 1, axis=1)
        return TupleDataset(levels[images], labels.astype(label_dtype)) if withlabel else levels[images]

    return lambda arrays: (convert(*arrays[:2]), convert(*arrays[2:]))
