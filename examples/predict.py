"""Classify image files of handwritten digits with a frozen model, such as the model.npz of mnist_bnn.py."""

import argparse
import math
import sys

import numpy as np

import minilow

try:
    from PIL import Image, ImageOps
except ImportError:
    sys.exit("error: predict.py needs Pillow: install minilow's 'plot' extra")


def read_ink(path):
    """Return an image as floats: 0 for the background and 1 for the strongest ink, dark or light."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # deeper than 8 bits, which a conversion would clip
        layers = [np.asarray(image, np.float32)]
    else:
        grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA"), np.float32) / 255, 2, 0)
        # Behind what is transparent goes the paper or else whichever of black and white shows more.
        paper = np.median(rim(grey)) if np.median(rim(alpha)) > 0.5 else None
        layers = [grey * alpha + shade * (1 - alpha) for shade in ([0, 1] if paper is None else [paper])]
    ink = max((layer - np.median(rim(layer)) for layer in layers), key=np.ptp)
    ink = ink if ink.max() >= -ink.min() else -ink
    if not ink.max() > 0:
        raise ValueError("the image is blank")
    return ink.clip(0) / ink.max()


def rim(pixels):
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def like_mnist(ink):
    """Fit the digit into 20×20 pixels and put its centre of mass in the middle of 28×28, in [-1, 1]."""
    digit = Image.fromarray(np.where(ink > 0.15, ink, 0).astype(np.float32))  # less is the paper's grain
    digit = digit.crop(Image.fromarray(ink > 0.3).getbbox())
    size = [max(1, round(20 * side / max(digit.size))) for side in digit.size]
    small = np.asarray(digit.resize(size, Image.Resampling.LANCZOS)).clip(0)
    centre = [np.average(places, weights=small) for places in np.indices(small.shape)]
    top, left = (np.clip(round(14 - middle), 0, 28 - side) for middle, side in zip(centre, small.shape))
    canvas = np.zeros((28, 28), np.float32)
    canvas[top : top + small.shape[0], left : left + small.shape[1]] = small / min(small.max(), 1)
    return 2 * canvas.clip(0, 1) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    args = parser.parse_args()
    try:
        model = minilow.inference.load(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if [math.prod(shape) for shape in model.input_shapes] != [28 * 28]:
        sys.exit(f"error: {args.model} must take 28×28 pixels, but takes {model.input_shapes}")

    failed = False
    for path in args.images:
        try:
            x = like_mnist(read_ink(path)).reshape(1, *model.input_shapes[0])
            print(f"{path}: {model(x.astype(model.input_dtypes[0])).argmax()}")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"error: {path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
