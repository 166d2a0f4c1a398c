"""Classify image files with a frozen model, such as the model.npz of mnist_bnn.py or train_images.py.

An image is taken for a handwritten digit, and is cleaned and centred as MNIST's were. With --classes, or
for a model of another size than 28×28 grey pixels, it is only scaled and cut as ImageFolder does it.
"""

import argparse
import math
import sys

import numpy as np

import minilow
from minilow.datasets import images

try:
    from PIL import Image, ImageFilter, ImageOps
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
    ink = without_paper(without_border(max(layers, key=np.ptp)))
    if not ink.max() > 0:
        raise ValueError("the image is blank")
    ink = without_specks(ink.clip(0))
    return ink / ink.max()


def without_border(pixels):
    """Cut off each side's outer lines that differ, all along, from a line further in."""
    contrast = np.ptp(pixels)
    for _ in range(4):
        depth = max(2, len(pixels) // 10)
        if len(pixels) > 16:
            frame = np.flatnonzero(
                (abs(pixels[:depth] - pixels[depth]) > 0.15 * contrast).mean(axis=1) > 0.85
            )
            pixels = pixels[frame[-1] + 1 + depth // 16 :] if frame.size else pixels  # and its blurred edge
        pixels = np.rot90(pixels)
    return pixels


def without_paper(pixels):
    """Return how far each pixel stands out from the paper around it, whichever of the two is darker."""
    ink = pixels - np.median(rim(pixels))
    if np.quantile(abs(rim(ink)), 0.85) <= 0.05 * np.ptp(ink):  # the light is even
        return ink if (ink**3).sum() >= 0 else -ink
    small = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BOX)
    dark = ((np.asarray(small) - np.asarray(small.filter(ImageFilter.MedianFilter(19)))) ** 3).sum() < 0
    pixels = pixels if dark else -pixels
    # Ink has paper between it and every corner. Shade has not: towards some corner it gets no lighter.
    paper = np.inf
    for axes in ((), 0, 1, (0, 1)):
        lightest = np.maximum.accumulate(np.maximum.accumulate(np.flip(pixels, axes), 0), 1)
        paper = np.minimum(paper, np.flip(lightest, axes))
    ink = paper - pixels
    ink -= np.quantile(ink, 0.4)  # the grain lifts the lightest pixel above the paper
    return ink / paper.clip(paper.max() / 4) if dark and paper.max() > 0 else ink


def without_specks(ink):
    """Keep the heaviest band of rows, and of columns, and others with enough ink for their distance."""
    for _ in range(4):
        mass = np.where(ink > 0.2 * ink.max(), ink, 0).sum(axis=1)
        bands = np.flatnonzero(np.diff(mass > 0, prepend=False, append=False)).reshape(-1, 2)
        weights = np.add.reduceat(mass, bands[:, 0])
        start, stop = bands[weights.argmax()]
        gaps = np.maximum(bands[:, 0] - stop, start - bands[:, 1])
        size = max(stop - start, np.count_nonzero((ink[start:stop] > 0.2 * ink.max()).any(axis=0)))
        kept = bands[weights >= weights.max() * np.minimum(gaps / size, 0.5)]
        ink = np.rot90(ink[max(kept[0, 0] - 1, 0) : kept[-1, 1] + 1])
    return ink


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


def like_a_folder(path, shape):
    """Read an image as ImageFolder does, in [-1, 1]."""
    return 2 * images.read(path, images.formats(), shape[0], shape[1:]) - 1


def read_classes(path, count):
    with open(path, encoding="utf-8") as file:
        names = file.read().splitlines()
    if len(names) != count:
        raise ValueError(f"{path} must have a line for each of {count} classes, but has {len(names)}")
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    parser.add_argument(
        "--classes", metavar="FILE", help="a name on each line, as in train_images.py's classes.txt"
    )
    args = parser.parse_args()
    if hasattr(sys.stdout, "reconfigure"):  # a file's name may have letters that the console's codec lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        model = minilow.inference.load(args.model)
        shape, dtype = model.input_shapes[0], model.input_dtypes[0]
        if None in shape:
            raise ValueError(f"{args.model} must take images of one size, but has dynamic axes: {shape}")
        digits = args.classes is None and math.prod(shape) == 28 * 28
        if len(model.input_shapes) > 1 or not (digits or (len(shape) == 3 and shape[0] in (1, 3))):
            raise ValueError(
                f"{args.model} must take 28×28 pixels of a digit, or (1 or 3, height, width) of a picture, "
                f"but takes {model.input_shapes}"
            )
        count = model(np.zeros((1, *shape), dtype)).size
        names = range(count) if args.classes is None else read_classes(args.classes, count)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    failed = False
    for path in args.images:
        try:
            x = like_mnist(read_ink(path)) if digits else like_a_folder(path, shape)
            print(f"{path}: {names[model(x.reshape(1, *shape).astype(dtype)).argmax()]}")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"error: {path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
