"""From a model file to a Link.

A reader gives the file's nodes. Four passes rewrite them: `expanding`, `roundings`, `patterns` and `layers`.
Between the second and the third, `examples` finds inputs that they run on, and so the shape of each value.
"""

from __future__ import annotations

import collections
import os

import numpy as np

from minilow.core.configuration import no_backprop_mode, using_config
from minilow.core.specs import MAX_AXES
from minilow.cuda import Array
from minilow.inference.frozen import FrozenModel
from minilow.inference.tracing.stand_in import example_arrays
from minilow.interchange.importing import expanding, patterns, recurrent, roundings
from minilow.interchange.importing.draft import Draft
from minilow.interchange.importing.examples import Prober
from minilow.interchange.importing.layers import LayerMaker
from minilow.interchange.importing.model import ImportedModel
from minilow.interchange.importing.operators import OPERATORS
from minilow.interchange.importing.running import OF_SHAPES, SizeLimit, naming
from minilow.interchange.onnx import reading
from minilow.interchange.tflite import reading as tflite_reading
from minilow.utils import mistakes
from minilow.utils.arguments import require

_READERS = {".tflite": tflite_reading.read}  # by suffix; any other is taken for ONNX
SUPPORTED = {
    op
    for table in (OPERATORS, OF_SHAPES, expanding.RULES, roundings.RULES, recurrent.RULES)
    for op in table
    if not op.startswith("minilow.")
}


def import_model(
    path: str | os.PathLike[str], example: Array | tuple[Array, ...] | None = None
) -> ImportedModel:
    """Return the model of an ONNX, QONNX or TFLite file as a Link of ordinary links, to train or quantise.

    Its layers are named after their weights, as `fc` is after 'fc.weight', or else after their nodes. A
    quantiser of the file becomes the precision of the layer that reads it, with its step, which then runs on
    the bit or integer kernels; a warning names one that cannot. `model.freeze()` gives the frozen model.

    Axis 0 of each input is the batch, and the other axes that the file leaves open take any length that its
    nodes allow. Such lengths are found by trial, or taken from `example`: an array, or one for each input.

    A ValueError lists all the unsupported operators, or names the node that cannot be used. External data
    must lie in the file's own folder. It needs the `onnx` extra, or for a .tflite file the `tflite` one.
    """
    path = os.fspath(path)
    read = _READERS.get(os.path.splitext(path)[1].lower(), reading.read)
    given = None if example is None else tuple(example_arrays(example))
    try:
        with mistakes.quiet(), np.errstate(all="ignore"), no_backprop_mode(), using_config("train", False):
            draft = Draft(read(path), reserved=dir(ImportedModel))
            _check(draft, given)
            model = _built(draft, given)
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from None
    for message in draft.warnings:
        mistakes.warn(message)
    return model


def import_onnx(path: str | os.PathLike[str]) -> FrozenModel:
    """Return the frozen model of an ONNX, QONNX or TFLite file, which is `import_model(path).freeze()`."""
    model = import_model(path)
    try:
        with mistakes.quiet():  # what freezing warns of is the file's own doing
            return model.freeze()
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from None


def files_of(path: str) -> list[str]:
    """Return the path of a model that `import_model` can read, and those of its external data."""
    is_onnx = _READERS.get(os.path.splitext(path)[1].lower(), reading.read) is reading.read
    return [path, *reading.data_files(path)] if is_onnx else [path]


def _check(draft: Draft, given: tuple[np.ndarray, ...] | None) -> None:
    network = draft.network
    unknown = collections.Counter(node.op for node in draft.nodes if node.op not in SUPPORTED)
    listed = ", ".join(f"{op} ({count}×)" for op, count in sorted(unknown.items()))
    require(
        not unknown,
        f"these operators are not supported: {listed}. If they come before or after the network itself, cut "
        "them off with onnx.utils.extract_model; else export it with other layers in their place",
    )
    require(network.inputs, "it has no input")
    ranks = [len(shape) for shape, _ in network.inputs.values()]
    require(max(ranks) <= MAX_AXES, f"an input may have {MAX_AXES} axes, got {max(ranks)}")
    require(given is None or [x.ndim for x in given] == ranks, f"example must have arrays of {ranks} axes")
    known = {*network.inputs, *network.constants}
    for node in draft.nodes:
        with naming(node):
            for name in filter(None, node.reads):
                require(name in known, f"it reads {name!r}, which has no value by then")
            require(known.isdisjoint(node.outputs), "it makes a value that exists already")
        known.update(filter(None, node.outputs))
    for name in network.outputs:
        require(name in known, f"no node makes its output {name!r}")


def _built(draft: Draft, given: tuple[np.ndarray, ...] | None) -> ImportedModel:
    with SizeLimit(draft.limit):
        draft.rewrite(expanding.RULES, unfolded=roundings.QUANTIZERS)
        draft.rewrite(roundings.RULES | recurrent.RULES)
        sizes = Prober(draft, given).sizes()
    draft.has_open_axes = any(sizes.dynamic)
    draft.skip_copies()
    draft.rewrite(patterns.RULES)
    maker = LayerMaker(draft)
    draft.rewrite(maker.layer_rules())
    draft.rewrite(maker.last_rules())
    return ImportedModel(draft, sizes)
