"""A frozen model as self-contained C99."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from minilow.core.link import Link
from minilow.inference.freezing import as_frozen
from minilow.inference.frozen import FrozenModel, graph_of
from minilow.inference.graph.checking import sized
from minilow.inference.graph.following import check_conditions
from minilow.inference.graph.nodes import leaves, makers_of
from minilow.inference.graph.views import NodeView
from minilow.inference.metadata import PixelsLike
from minilow.inference.tracing.stand_in import example_arrays
from minilow.interchange.c import ends, operations, vectors
from minilow.interchange.c.header import header_text
from minilow.interchange.c.source import CFile, c_type
from minilow.utils.arguments import require
from minilow.utils.files import write_files


def export_c(
    model: Link | FrozenModel,
    example: Any,
    directory: str | os.PathLike[str],
    name: str = "model",
    *,
    test: bool = False,
    readmemh: bool = False,
    pixels: PixelsLike | None = None,
    classes: Iterable[str] | None = None,
) -> None:
    """Write NAME.c and NAME.h, with `void NAME_run(const T *input, U *output)` for one sample in C order.

    T and U are the model's types: float32, uint8 or int8. A cast to an integer output saturates. The weights
    are packed constants, and all other values lie in one static arena. Bits and integers are the frozen
    model's own, ties included; some float layers may round differently, and a NaN is not passed on. A
    ValueError names a layer that has no form in C, before any file is written. After any error, such as a
    full disk, the folder is as it was.

    Args:
        model: It has one input and one output, and is left unchanged. If it is frozen, `example` may be None.
        example: A batch. It fixes any dynamic axes, and its samples are the golden vectors.
        test: Also write NAME_test.c, a program that compares its results with the frozen model's.
        readmemh: Also write the arrays of `tensors()` and `trace(example)` to the folder NAME_mem.
        pixels, classes: As in `freeze`; the header has them as macros. None keeps a frozen model's own.
    """
    frozen = as_frozen(model, example).with_metadata(pixels=pixels, classes=classes)
    write_files(directory, c_files(frozen, example, name, test=test, readmemh=readmemh))


def c_files(frozen: FrozenModel, example: Any, name: str, *, test: bool, readmemh: bool) -> dict[str, bytes]:
    """Return the content of each file of `export_c`, by its path within the folder."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier that starts with a letter, got {name!r}")
    require(example is not None or not (test or readmemh), "golden vectors need an example, got None")
    try:
        files = _header_and_source(frozen, None if example is None else example_arrays(example)[0], name)
    except ValueError as error:
        raise ValueError(f"cannot export to C: {error}") from None
    if test or readmemh:
        x = example_arrays(example)[0]
        y = next(leaves(frozen(x)))
    if test:
        files[f"{name}_test.c"] = vectors.test_program(name, x, y)
    if readmemh:
        arrays = {"model input": x, "model output": y} | frozen.tensors() | frozen.trace(x)
        files |= {os.path.join(f"{name}_mem", file): text for file, text in vectors.memories(arrays).items()}
    return {file: text.encode("ascii") for file, text in files.items()}


def _header_and_source(frozen: FrozenModel, example: np.ndarray | None, name: str) -> dict[str, str]:
    graph = graph_of(frozen)
    outputs = list(leaves(graph.outputs))
    counts = len(graph.inputs), len(outputs)
    require(
        counts == (1, 1), f"the model must have one input and one output, got {counts[0]} and {counts[1]}"
    )
    shape = graph.inputs[0].shape if example is None else example.shape[1:]
    one = sized(graph, 1, [shape])
    check_conditions(graph, one.specs)
    (output,) = outputs
    makers = makers_of(one.nodes)
    nodes = [NodeView(node, one.specs, makers) for node in one.nodes if node.inputs]
    x, y = one.specs[0], one.specs[output]
    source = CFile(c_type(x.dtype), c_type(y.dtype))
    operations.write(one, nodes, output, source)
    header = header_text(name, graph, source, (x, ends.input_of(nodes)), (y, ends.output_of(nodes, output)))
    return {f"{name}.h": header, f"{name}.c": source.text(name)}
