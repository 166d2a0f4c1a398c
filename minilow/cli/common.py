"""What several commands do with their arguments and results."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minilow.inference.frozen import FrozenModel
from minilow.inference.inputs import with_classes_from
from minilow.interchange import importing
from minilow.utils.files import refuse_to_overwrite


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
