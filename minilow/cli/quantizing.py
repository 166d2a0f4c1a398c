"""`minilow quantize`: from a model's file and some data to a frozen model, and what that cost."""

import argparse
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minilow
from minilow.cli.common import for_json, is_imported, keep_inputs, print_weakest, weakest_layers, with_options
from minilow.cli.language import quantize_on_text
from minilow.compression.comparison import compare
from minilow.core.function import Arrays
from minilow.inference.inputs import SampleFiles
from minilow.interchange import importing
from minilow.quantizers.levels import MAX_BITS
from minilow.utils.arguments import integer, require
from minilow.utils.files import prepare_folder

_BATCH, _SAMPLES = 16, 128
_MOST_ASIDE = 256  # samples for the comparison
_REPORTED = 4  # of those, for the layers' errors, since all their values are kept


def quantize(args: argparse.Namespace) -> object:
    """Quantise a model on some of the data, freeze it, and compare it with the original on the rest."""
    _check_arguments(args)
    found = _quantize_file(args) if is_imported(args.model) else quantize_on_text(args)
    return _without_infinities(found) | {"weakest": list(map(_without_infinities, found["weakest"]))}


def _quantize_file(args: argparse.Namespace) -> dict[str, Any]:
    require(
        Path(args.out).suffix.lower() == ".npz" and not os.path.isdir(args.out),
        f"OUT must be a file that ends in .npz, got {args.out}; minilow convert makes other formats of it",
    )
    model = minilow.import_model(args.model)
    original = with_options(model.freeze(), args)
    wanted = len(model.inputs)
    require(
        len(args.data) == wanted,
        f"DATA must have one name for each of the inputs {', '.join(model.inputs)}, got {len(args.data)}",
    )
    data = [SampleFiles(path, original, number) for number, path in enumerate(args.data)]
    keep_inputs(args, [path for files in data for path in files.paths], [args.out])
    prepare_folder(os.path.dirname(args.out))
    given, aside = _split(data, args.samples or _SAMPLES, model.fixed_batch or 1)
    size = model.fixed_batch or _BATCH
    for _ in _batches(data, aside, size):  # so that a broken file is found before the long part
        pass

    quantized = minilow.quantize(
        model,
        _batches(data, given, size),
        args.weight_bits,
        args.input_bits,
        group=args.group,
        integer_only=args.integer_only,
        exclude=args.exclude,
    )
    frozen = quantized.freeze().with_metadata(pixels=original.pixels, classes=original.classes)
    agreement, snr = compare(original, frozen, _batches(data, aside, size))
    weakest = weakest_layers(quantized, next(_batches(data, aside, model.fixed_batch or _REPORTED)), model)
    frozen.save(args.out)

    found = {
        "bytes": os.path.getsize(args.out),
        "original_bytes": sum(map(os.path.getsize, importing.files_of(args.model))),
        "calibrated_on": len(given),
        "compared_on": len(aside),
        "agreement": agreement,
        "snr": snr,
    }
    if not args.json:
        print(f"{args.out}: {found['bytes']:,} bytes, from {found['original_bytes']:,}")
        print(f"calibrated on {len(given)} samples, and compared with the original on {len(aside)} others")
        if agreement is not None:
            print(f"the same label: {agreement:.1%}")
        print(f"SNR of the output: {snr:.1f} dB")
        print_weakest(weakest)
    return found | {"weakest": weakest}


def _check_arguments(args: argparse.Namespace) -> None:
    is_other_file = os.path.isfile(args.model) or Path(args.model).suffix.lower() == ".npz"
    require(
        is_imported(args.model) or not is_other_file,
        f"MODEL must be an .onnx, .qonnx or .tflite file, or a language model's folder or name, got "
        f"{args.model}; minilow convert makes ONNX of a frozen model",
    )
    require(is_imported(args.model) or not args.integer_only, "--integer-only does not suit a language model")
    integer("--weight-bits", args.weight_bits, 2, MAX_BITS)
    integer("--input-bits", args.input_bits, 2, MAX_BITS)
    if args.samples is not None:
        integer("--samples", args.samples, 1)
    for path in args.data:
        os.stat(path)  # which raises if it is missing


def _split(data: Sequence[SampleFiles], most: int, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw the numbers of the samples for calibration, and of those kept aside, in multiples of `unit`."""
    counts = [len(files) for files in data]
    require(len(set(counts)) == 1, f"DATA must have as many samples for each input, got {counts}")
    count = counts[0] // unit
    require(count > 1, f"DATA must have {2 * unit} samples or more, to keep some aside; got {counts[0]}")
    given = min(math.ceil(most / unit), count - math.ceil(count / 4))
    aside = min(math.ceil(_MOST_ASIDE / unit), count - given)
    order = np.random.default_rng(0).permutation(counts[0])
    return order[: given * unit], order[-aside * unit :]


def _batches(data: Sequence[SampleFiles], numbers: np.ndarray, size: int) -> Iterator[Arrays]:
    for start in range(0, len(numbers), size):
        yield tuple(files.take(numbers[start : start + size]) for files in data)


def _without_infinities(row: Mapping[str, object]) -> dict[str, object]:
    return {key: for_json(x) if isinstance(x, float) else x for key, x in row.items()}
