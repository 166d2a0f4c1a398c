"""A frozen model as self-contained C99."""

from __future__ import annotations

import math
import os
import re
from typing import Any

import numpy as np

from minilow.inference import tracing
from minilow.inference.c_export import operations, vectors
from minilow.inference.c_export.source import CFile, c_type
from minilow.inference.checking import sized
from minilow.inference.frozen import FrozenModel, as_frozen
from minilow.inference.graph import leaves, require
from minilow.link import Link
from minilow.utils.files import atomic_write, explain_write_errors

_HEADER = """\
/* A neural network, written by minilow. Compile it as C99, or else with -ffp-contract=off.
 *
 * Flash: {flash:,} bytes of constants, and the code of {loops} loops.
 * RAM:   {ram:,} bytes in one static arena, and the stack of two calls. So only one call may run at a time.
 */
#ifndef {upper}_H_INCLUDED
#define {upper}_H_INCLUDED

#include <stdint.h>

#define {upper}_INPUT_SIZE {inputs}
#define {upper}_OUTPUT_SIZE {outputs}
#define {upper}_FLASH_BYTES {flash}
#define {upper}_RAM_BYTES {ram}

#ifdef __cplusplus
extern "C" {{
#endif

/* Takes one sample of shape {input_shape}, and writes its result of shape {output_shape}, both in C order. */
void {name}_run(const {type} *input, float *output);

#ifdef __cplusplus
}}
#endif
#endif
"""


def export_c(
    model: Link | FrozenModel,
    example: Any,
    directory: str | os.PathLike[str],
    name: str = "model",
    *,
    test: bool = False,
    readmemh: bool = False,
) -> None:
    """Write NAME.c and NAME.h, with `void NAME_run(const T *input, float *output)` for one sample in C order.

    T is the example's type: float32, uint8 or int8. The weights are packed constants, and all other values
    lie in one static arena. Bits and integers are the frozen model's own, ties included; float sums may round
    differently, and a NaN is not passed on. A ValueError names a layer that has no form in C, before any file
    is written.

    Args:
        model: It has one input and one output, and is left unchanged. If it is frozen, `example` may be None.
        example: A batch. It fixes any dynamic axes, and its samples are the golden vectors.
        test: Also write NAME_test.c, a program that compares its results with the frozen model's.
        readmemh: Also write the arrays of `tensors()` and `trace(example)` to the folder NAME_mem.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier that starts with a letter, got {name!r}")
    require(example is not None or not (test or readmemh), "golden vectors need an example, got None")
    frozen = as_frozen(model, example)
    try:
        files = _files(frozen, None if example is None else tracing.example_arrays(example)[0], name)
    except ValueError as error:
        raise ValueError(f"cannot export to C: {error}") from None
    if test or readmemh:
        x = tracing.example_arrays(example)[0]
        y = next(leaves(frozen(x)))
    if test:
        files[f"{name}_test.c"] = vectors.test_program(name, x, y)
    if readmemh:
        arrays = {"model input": x, "model output": y} | frozen.tensors() | frozen.trace(x)
        files |= {os.path.join(f"{name}_mem", file): text for file, text in vectors.memories(arrays).items()}
    for file, text in files.items():
        with explain_write_errors(path := os.path.join(directory, file)):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(text.encode("ascii"))


def _files(frozen: FrozenModel, example: np.ndarray | None, name: str) -> dict[str, str]:
    graph, outputs = frozen._graph, list(leaves(frozen._graph.outputs))
    counts = len(graph.inputs), len(outputs)
    require(
        counts == (1, 1), f"the model must have one input and one output, got {counts[0]} and {counts[1]}"
    )
    shape, kind = (
        graph.inputs[0].shape if example is None else example.shape[1:],
        c_type(graph.inputs[0].dtype),
    )
    one, source = sized(graph, 1, [shape]), CFile(kind)
    operations.write(one, outputs[0], source)
    result = one.specs[outputs[0]].shape[1:]
    header = _HEADER.format(
        name=name,
        upper=name.upper(),
        type=kind,
        input_shape=shape,
        output_shape=result,
        inputs=math.prod(shape),
        outputs=math.prod(result),
        flash=source.constant_bytes,
        ram=source.arena_bytes,
        loops=len(source.calls),
    )
    return {f"{name}.h": header, f"{name}.c": source.text(name)}
