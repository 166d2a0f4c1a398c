"""Measure what `minilow.quantize` costs published models, on other data than it was given.

The models come from Hugging Face. It needs huggingface_hub and safetensors; for images scikit-image and
scikit-learn, whose photographs it crops; and for text onnx and tokenizers.
"""

import argparse
import importlib.resources
import json
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import minilow
from minilow import datasets, inference, models, serializers

PHOTOGRAPHS = {
    "skimage.data": "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png "
    "gravel.png hubble_deep_field.jpg ihc.png motorcycle_left.png retina.jpg rocket.jpg",
    "sklearn.datasets.images": "china.jpg flower.jpg",
}
STANDARDIZE = datasets.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
ENCODER = "Xenova/all-MiniLM-L6-v2"


def crops(photographs, count, seed):
    """Return batches of squares of 40% to 100% of a photograph's shorter side, scaled to 224 pixels."""
    rng = np.random.default_rng(seed)
    squares = []
    for number in range(count):
        image = photographs[number % len(photographs)]
        side = int(min(image.size) * rng.uniform(0.4, 1))
        left, top = (rng.integers(length - side + 1) for length in image.size)
        box = left, top, left + side, top + side
        squares.append(np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR, box)))
    x = np.transpose(squares, (0, 3, 1, 2))
    return [STANDARDIZE(x[start : start + 16].astype(np.float32) / 255) for start in range(0, count, 16)]


def calibrated(model, batches, weight_bits, input_bits):
    """Give a ResNet the widths that `quantize` does, with `set_precision` and `calibrate` alone."""
    model = model.copy("copy")
    minilow.set_precision(model, minilow.Precision.integer(weight_bits, input_bits))
    model.conv1.precision = model.fc.precision = minilow.Precision.integer()
    minilow.calibrate(model, batches)
    return model


def images(args):
    model = models.ResNet(args.depth)
    serializers.load_state_dict(
        hf_hub_download(f"timm/resnet{args.depth}.a1_in1k", "model.safetensors"), model
    )
    photographs = [
        Image.open(importlib.resources.files(package) / name).convert("RGB")
        for package, names in PHOTOGRAPHS.items()
        for name in names.split()
    ]
    given = crops(photographs[::2] if args.unseen else photographs, 64, seed=0)
    other = crops(photographs[1::2] if args.unseen else photographs, args.count, seed=2)

    def scores(model):
        y = np.concatenate(list(map(inference.freeze(model, other[0]), other)))
        return y - y.mean(axis=1, keepdims=True)

    exact = scores(model)
    for weight_bits, input_bits in args.bits:
        for method in (minilow.quantize, calibrated) if args.plain else (minilow.quantize,):
            start = time.perf_counter()
            copy = method(model, given, weight_bits, input_bits)
            seconds = time.perf_counter() - start
            y = scores(copy)
            agreement = np.mean(y.argmax(axis=1) == exact.argmax(axis=1))
            snr = 10 * np.log10(np.square(exact).sum() / np.square(y - exact).sum())
            name = f"{weight_bits}/{input_bits} bits, {method.__name__}"
            print(f"{name}: agreement {agreement:.1%}, SNR {snr:.1f} dB, in {seconds:.0f} s", flush=True)


def passages(text, count):
    """Return batches of the encoder's arguments, for passages of 5 to 60 words from all over a text."""
    definition = json.loads(Path(hf_hub_download(ENCODER, "tokenizer.json")).read_bytes())
    tokenizer = datasets.Tokenizer(json.dumps(definition | {"padding": None}))
    words, rng = text.split(), np.random.default_rng(0)
    ids = np.zeros((count, 128), np.int64)  # 0 is the padding
    for row, start in zip(ids, rng.integers(len(words) - 60, size=count)):
        tokens = tokenizer.encode(" ".join(words[start : start + rng.integers(5, 61)]))[:128]
        row[: len(tokens)] = tokens
    batches = [batch[:, batch.any(axis=0)] for batch in np.split(ids, range(16, count, 16))]
    return [(batch, np.int64(batch > 0), np.zeros_like(batch)) for batch in batches]


def text(args):
    model = minilow.import_model(hf_hub_download(ENCODER, "onnx/model.onnx"))
    given = passages(" ".join(topics.values()), 64)  # Python's own help
    other = passages(Path(args.text).read_text("utf-8"), args.count)

    def embeddings(model):
        frozen = model.freeze()
        sums = np.concatenate(
            [(frozen(ids, mask, types) * mask[..., None]).sum(1) for ids, mask, types in other]
        )
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    exact = embeddings(model)
    for weight_bits, input_bits in args.bits:
        start = time.perf_counter()
        copy = minilow.quantize(model, given, weight_bits, input_bits)
        seconds = time.perf_counter() - start
        cosines = (embeddings(copy) * exact).sum(axis=1)
        name = f"{weight_bits}/{input_bits} bits"
        print(
            f"{name}: cosine {cosines.mean():.4f}, at least {cosines.min():.4f}, in {seconds:.0f} s",
            flush=True,
        )


def widths(text):
    weight_bits, input_bits = text.split("/")
    return int(weight_bits), int(input_bits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bits", type=widths, nargs="+", default=[(8, 8), (4, 8), (4, 4)], help="such as 4/8"
    )
    parser.add_argument("--count", type=int, default=600, help="of the crops or passages that are compared")
    parser.add_argument("--depth", type=int, choices=(18, 34, 50), default=18, help="of the ResNet")
    parser.add_argument("--unseen", action="store_true", help="compare on other photographs, not only crops")
    parser.add_argument("--plain", action="store_true", help="also measure set_precision with calibrate")
    parser.add_argument("--text", metavar="FILE", help=f"measure {ENCODER} on this text instead")
    args = parser.parse_args()
    (text if args.text else images)(args)


if __name__ == "__main__":
    main()
