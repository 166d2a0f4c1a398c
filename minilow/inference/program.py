"""A checked graph as one Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.functions.batch_normalization import feature_axes
from minilow.inference.checking import OPERATIONS
from minilow.inference.graph import Graph, Spec, Step, leaves, mapped
from minilow.kernels.dispatch import cpu

Action = tuple[Callable[..., Any], list[int], list[int]]  # a function, its inputs and its outputs


def build(graph: Graph, specs: dict[int, Spec]) -> Callable[..., Any]:
    """Return the graph as a function of its inputs, with the weights laid out for the current kernels."""
    constants: dict[int, Any] = {}
    actions: list[Action] = []
    for step in graph.steps:
        run, inputs = OPERATIONS[step.op].prepare(step, *(specs[x] for x in step.inputs)), step.inputs
        if not inputs:
            constants[step.outputs[0]] = array = run()
            array.flags.writeable = False
            continue
        if step.op == "FixedBatchNormalization" and all(value in constants for value in inputs[1:]):
            quick = _normalizer(step, specs[inputs[0]], *(constants[value] for value in inputs[1:]))
            run, inputs = (quick, inputs[:1]) if quick else (run, inputs)
        actions.append((run, inputs, step.outputs))
    made = [list(range(len(graph.inputs))), *(outputs for _, _, outputs in actions)]
    read = [*(inputs for _, inputs, _ in actions), [graph.outputs]]
    if made == read and all(len(values) == 1 for values in made):
        return _chain([run for run, _, _ in actions])
    return _network(actions, constants, graph.outputs)


def _chain(functions: list[Callable[..., Any]]) -> Callable[..., Any]:
    """Each step reads just the one before it, so no table of values is needed."""

    def program(x: Any) -> Any:
        for run in functions:
            x = run(x)
        return _own(x)

    return program


def _network(actions: list[Action], constants: dict[int, Any], results: Any) -> Callable[..., Any]:
    last_reader = {value: i for i, (_, inputs, _) in enumerate(actions) for value in inputs}
    last_reader |= dict.fromkeys(leaves(results), -1)
    spent = [{x for x in inputs if last_reader[x] == i} for i, (_, inputs, _) in enumerate(actions)]

    def program(*arrays: np.ndarray) -> Any:
        values = constants | dict(enumerate(arrays))
        for (run, inputs, outputs), done in zip(actions, spent):
            y = run(*[values[value] for value in inputs])
            values.update(zip(outputs, y if len(outputs) > 1 else (y,)))
            for value in done:
                del values[value]
        return mapped(lambda value: _own(values[value]), results)

    return program


def _own(y: np.ndarray) -> np.ndarray:
    return y if y.flags.writeable else y.copy()


def _normalizer(step: Step, x: Spec, gamma: Any, beta: Any, mean: Any, var: Any) -> Callable[..., Any] | None:
    """Return batch normalisation with its coefficients worked out once, if it has the usual form."""
    ndim = len(x.shape)
    if (
        x.dtype != "float32"
        or ndim not in (2, 4)
        or feature_axes(ndim, gamma.ndim, step.settings["axis"]) != [1]
    ):
        return None
    with np.errstate(all="ignore"):
        slope = gamma * (1 / np.sqrt(var.astype(np.float64) + step.settings["eps"]))
        mean, slope, beta = (vector.astype(np.float32) for vector in (mean, slope, beta))
    blend = cpu().kernels.blend

    def run(x: np.ndarray) -> np.ndarray:
        x = np.ascontiguousarray(x if ndim == 2 else x.transpose(0, 2, 3, 1))
        y = np.empty(x.shape, x.dtype)
        if ndim == 2:
            blend(x, mean, slope, beta, None, None, y)
            return y
        blend(x.reshape(-1, len(mean)), mean, slope, beta, None, None, y.reshape(-1, len(mean)))
        return y.transpose(0, 3, 1, 2)

    return run
