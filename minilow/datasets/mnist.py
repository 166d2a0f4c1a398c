"""MNIST, Fashion-MNIST and the sample of MNIST that comes with the package."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from minilow.datasets import sources
from minilow.datasets.conversion import Splits, converter


def get_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    label_dtype: DTypeLike = np.int32,
    rgb_format: bool = False,
    *,
    root: str | os.PathLike[str] | None = None,
    download: bool = True,
) -> Splits:
    """Return the training and test sets of MNIST (LeCun, Cortes and Burges): 60,000 and 10,000 digits.

    Args:
        withlabel: Each set is a TupleDataset of (image, label); if false, an array of images.
        ndim: An image has shape (784,) for 1, (28, 28) for 2 and (1, 28, 28) for 3.
        scale: Pixels run from 0, the background, to this.
        dtype: The floating-point dtype of the images; None is float32.
        label_dtype: The dtype of the labels.
        rgb_format: With ndim=3, repeat the channel to (3, 28, 28).
        root: A folder with the four IDX files or mnist.npz, loose or in mnist, MNIST/raw or raw; or the .npz
            file itself. It may hold any data set in this format. The default is MINILOW_DATA, or else
            ~/.cache/minilow.
        download: Fetch missing files, and check their SHA-256.

    Raises:
        FileNotFoundError: Files are missing and `download` is false.
        ValueError: A file is truncated or holds something else.
        OSError: No mirror gave a good copy.
    """
    convert = converter(withlabel, ndim, scale, dtype, label_dtype, rgb_format)
    return convert(sources.load(sources.MNIST, root, download))


def get_fashion_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    label_dtype: DTypeLike = np.int32,
    rgb_format: bool = False,
    *,
    root: str | os.PathLike[str] | None = None,
    download: bool = True,
) -> Splits:
    """Return the training and test sets of Fashion-MNIST (Zalando Research): ten kinds of clothing.

    Sizes, arguments and errors are those of `get_mnist`. Its folder is fashion-mnist or FashionMNIST/raw.
    """
    convert = converter(withlabel, ndim, scale, dtype, label_dtype, rgb_format)
    return convert(sources.load(sources.FASHION_MNIST, root, download))


def get_mnist_sample(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    label_dtype: DTypeLike = np.int32,
    rgb_format: bool = False,
) -> Splits:
    """Return the MNIST digits that come with minilow: 400 training and 100 test images of each.

    The arguments are those of `get_mnist`. Both sets are taken from MNIST's training set, in runs of ten that
    hold each digit once. Credit and licence are in mnist_sample.md, beside this module.
    """
    convert = converter(withlabel, ndim, scale, dtype, label_dtype, rgb_format)
    return convert(sources.read_archive(Path(__file__).with_name("mnist_sample.npz")))
