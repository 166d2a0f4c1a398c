"""Decoding image files with Pillow."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from minilow.utils.arguments import import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

# HEIF needs a plug-in. It is listed so that, without one, a phone's photos are refused and not passed over.
SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff")
SUFFIXES += (".webp", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif")

_ORIENTATION = 0x0112  # the EXIF tag, and for each of its values what sets the image upright
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def pillow(module: str = "Image") -> ModuleType:
    """Return a module of Pillow, or say which extra supplies it."""
    return import_extra(f"PIL.{module}", "images", "ImageFolder")


def formats() -> list[str]:
    """Return the formats that go with SUFFIXES. A file may hold any of them, whatever its own suffix."""
    known = pillow().registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


def upright_size(path: str, formats: list[str]) -> tuple[int, int]:
    """Return the (height, width) of an image as it is shown."""
    with _opened(path, formats) as image:
        return _upright(image).size[::-1]


def read(path: str, formats: list[str], channels: int, size: tuple[int, int]) -> np.ndarray:
    """Return an image as float32 from 0 to 1, scaled to cover `size` and cut to it around the middle."""
    with _opened(path, formats) as image:
        image.draft(None, (max(size), max(size)))  # a JPEG decodes much faster at 1/2, 1/4 or 1/8
        image, white = _plain(_upright(image), "L" if channels == 1 else "RGB")
        if image.size != size[::-1]:
            image = pillow("ImageOps").fit(image, size[::-1], pillow().Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return np.divide(pixels, np.float32(white), out=np.empty((channels, *size), np.float32))


@contextlib.contextmanager
def _opened(path: str, formats: list[str]) -> Iterator[Image]:
    with open(path, "rb") as file:  # its errors name the path already
        try:
            yield pillow().open(file, formats=formats)
        except pillow().UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or in none of the formats {', '.join(formats)}") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _upright(image: Image) -> Image:
    image.load()  # this turns a TIFF, and drops its tag
    # Not `ImageOps.exif_transpose`: it also writes the other tags anew, and fails on odd ones.
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # damaged EXIF data says nothing against the pixels
        turn = None
    return image.transpose(pillow().Transpose[turn]) if turn else image


def _plain(image: Image, mode: str) -> tuple[Image, int]:
    """Return the image in `mode`, or as grey floats if it has more than 8 bits, and the value of white."""
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
        pixels = np.asarray(image).astype(np.float32)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its pixels must lie from 0 to {white}, got {pixels.min()} to {pixels.max()}")
        pixels[pixels == image.info.get("transparency", -1)] = white
        return pillow().fromarray(pixels), white
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":  # Pillow has no direct way from it to grey
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode), 255
