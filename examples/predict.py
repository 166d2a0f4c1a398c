"""Classify image files with a frozen model, such as the model.npz of mnist_bnn.py or train_images.py.

With a model of MNIST, an image is cleaned and centred as MNIST's digits were. That is one of 28×28 grey
pixels whose classes are 0 to 9, or have no names. With any other model, or with --classes, an image is only
scaled and cut as ImageFolder does it.
"""

import argparse
import sys

import numpy as np

import minilow
from minilow.inference import inputs

try:
    from PIL import Image, ImageFilter, ImageOps
except ImportError:
    sys.exit("error: predict.py needs Pillow: install minilow's 'plot' extra")

DIGITS = list("0123456789")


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
    """Fit the digit into 20×20 pixels and put its centre of mass in the middle of 28×28, from 0 to 1."""
    digit = Image.fromarray(np.where(ink > 0.15, ink, 0).astype(np.float32))  # less is the paper's grain
    digit = digit.crop(Image.fromarray(ink > 0.3).getbbox())
    size = [max(1, round(20 * side / max(digit.size))) for side in digit.size]
    small = np.asarray(digit.resize(size, Image.Resampling.LANCZOS)).clip(0)
    centre = [np.average(places, weights=small) for places in np.indices(small.shape)]
    top, left = (np.clip(round(14 - middle), 0, 28 - side) for middle, side in zip(centre, small.shape))
    canvas = np.zeros((28, 28), np.float32)
    canvas[top : top + small.shape[0], left : left + small.shape[1]] = small / min(small.max(), 1)
    return canvas.clip(0, 1)


def open_model(args):
    """Return the model, with any --pixels and --classes in place of its own."""
    model = minilow.inference.load(args.model).with_metadata(pixels=args.pixels)
    shape = model.input_shapes[0]
    if None in shape:
        raise ValueError(f"{args.model} must take images of one size, but has dynamic axes: {shape}")
    if len(model.input_shapes) > 1 or not (takes_28_by_28(model) or inputs.picture_shape(shape)):
        raise ValueError(
            f"{args.model} must take 28×28 pixels of a digit, or (1 or 3, height, width) of a picture, "
            f"but takes {model.input_shapes}"
        )
    return model if args.classes is None else inputs.with_classes_from(args.classes, model)


def takes_28_by_28(model):
    return model.input_shapes[0] in ((784,), (28, 28), (1, 28, 28), (28, 28, 1))


def read_digit(path, model):
    """Return a batch of one cleaned digit."""
    picture = like_mnist(read_ink(path)).reshape(model.input_shapes[0])
    return inputs.scale_picture(picture, inputs.pixels_of(model), model.input_dtypes[0])[None]


def classify(model, x):
    with np.errstate(all="ignore"):
        scores = model(x)
    if np.isnan(scores).any():
        raise ValueError("the scores hold NaN: check the model's weights")
    return model.classes[scores.argmax()] if model.classes else scores.argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    parser.add_argument("--classes", metavar="FILE", help="a name on each line, in place of the model's own")
    parser.add_argument(
        "--pixels", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="in place of the model's own range"
    )
    args = parser.parse_args()
    if hasattr(sys.stdout, "reconfigure"):  # a file's name may have letters that the console's codec lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        model = open_model(args)
        inputs.pixels_of(model)  # so that a missing range is reported once
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    digits = args.classes is None and takes_28_by_28(model) and model.classes in (None, DIGITS)
    failed = False
    for path in args.images:
        try:
            x = read_digit(path, model) if digits else inputs.read_input(path, model)
            print(f"{path}: {classify(model, x)}")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"error: {path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
