"""A frozen model's nodes as rows of a table, and the time that it and its layers take."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import leaves

_LEAST_CALLS, _MOST_CALLS = 3, 100_000


def describe(frozen: FrozenModel) -> dict[str, Any]:
    """Return the inputs, outputs, pixels, classes and nodes. A node owns its constants' bytes."""
    graph, specs = frozen._graph, frozen._specs
    planned, unowned = frozen._planned(), graph.constants
    rows = []
    for number, node in enumerate(graph.nodes):
        if not node.inputs:
            continue
        held = [node, *(unowned.pop(x) for x in node.inputs if x in unowned)]
        widths = (each.settings["bits"] for each in held if "bits" in each.settings)
        y = specs[node.outputs[0]]
        rows.append(
            {
                "step": number,
                "operation": node.op,
                "layer": node.layer,
                "output": y.dtype,
                "shape": y.shape[1:],
                "weight bits": next(widths, 1 if "weight" in node.arrays else None),
                "bytes": sum(array.nbytes for each in held for array in each.arrays.values()),
                "planned": number in planned,
            }
        )
    ends = zip(frozen.input_dtypes, frozen.input_shapes)
    return {
        "inputs": [{"dtype": dtype.name, "shape": shape} for dtype, shape in ends],
        "outputs": [{"dtype": specs[y].dtype, "shape": specs[y].shape[1:]} for y in leaves(graph.outputs)],
        "pixels": frozen.pixels,
        "classes": frozen.classes,
        "steps": rows,
    }


def some_inputs(frozen: FrozenModel, batch: int) -> list[np.ndarray]:
    """Return random inputs of the example's size. Integers that may be indices or lengths are 1."""
    rng, inputs = np.random.default_rng(0), []
    for shape, dtype, _ in frozen._graph.inputs:
        x = rng.random((batch, *shape), np.float32)
        if "float" in dtype:
            x = 2 * x - 1
        elif dtype == "uint8":
            x = 256 * x
        else:
            x = x + 1
        inputs.append(x.astype(dtype))
    return inputs


def latency(call: Callable[[], Any], seconds: float) -> float:
    """Return the median seconds of a call, after one that plans."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _LEAST_CALLS or (time.perf_counter() < end and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_layers(frozen: FrozenModel, inputs: Sequence[np.ndarray], seconds: float) -> list[dict[str, Any]]:
    """Time each product with what follows it, in a plan of its own. Less is fused than in the whole model."""
    compiler, sized = frozen._compiler(), frozen._sized(len(inputs[0]), [x.shape[1:] for x in inputs])
    layers, rows = compiler.by_layers(sized), []
    values = dict(enumerate(inputs)) | {
        x: compiler._constant(x) for _, action in layers for x in action[1] if x in compiler.constants
    }
    for numbers, (run, reads, outputs) in layers:
        call = functools.partial(run, *(values[x] for x in reads))
        values.update(zip(outputs, call() if len(outputs) > 1 else [call()]))
        nodes = [sized.nodes[number] for number in numbers]
        layer = next((node.layer for node in nodes if node.layer), "")
        operations = list(dict.fromkeys(node.op for node in nodes))
        rows.append(
            {"layer": layer, "operations": operations, "seconds": latency(call, seconds / len(layers))}
        )
    return rows
