"""What several commands do with their arguments and results."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minilow.compression.error_report import layer_errors, print_errors
from minilow.core.function import Arrays
from minilow.core.link import Link
from minilow.inference.frozen import FrozenModel
from minilow.inference.inputs import with_classes_from
from minilow.interchange import importing
from minilow.utils.files import refuse_to_overwrite

_WEAKEST = 5


def is_imported(path: str) -> bool:
    return Path(path).suffix.lower() in (".onnx", ".qonnx", ".tflite")


def with_options(model: FrozenModel, args: argparse.Namespace) -> FrozenModel:
    """Return the model with any --pixels and --classes in place of its own."""
    model = model.with_metadata(pixels=args.pixels)
    return model if args.classes is None else with_classes_from(args.classes, model)


def keep_inputs(args: argparse.Namespace, samples: Sequence[str], outputs: Sequence[str | Path]) -> None:
    """Refuse outputs that would overwrite any file that the command reads."""
    model_files = importing.files_of(args.model) if is_imported(args.model) else [args.model]
    refuse_to_overwrite([*model_files, args.classes, *samples], outputs)


def for_json(y: np.ndarray | float) -> object:
    """Return an array as lists, or a number. JSON has no infinite numbers, so those become strings."""
    values = np.asarray(y).astype(object)
    values[np.isposinf(y)] = "Infinity"
    values[np.isneginf(y)] = "-Infinity"
    return values.tolist()


def weakest_layers(quantized: Link, example: Arrays, original: Link) -> list[dict[str, Any]]:
    """Return the rows of the error report whose layers add the most."""
    return sorted(layer_errors(quantized, example, original), key=lambda row: row["snr_alone"])[:_WEAKEST]


def print_weakest(rows: list[dict[str, Any]]) -> None:
    print("the layers that add the most error:")
    print_errors(rows)
