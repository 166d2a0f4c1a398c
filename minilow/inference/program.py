"""A checked graph as one Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.graph import Graph, Spec, leaves, mapped
from minilow.inference.records import OPERATIONS

Action = tuple[Callable[..., Any], list[int], list[int]]  # a function, its inputs and its outputs


def build(graph: Graph, specs: dict[int, Spec]) -> Callable[..., Any]:
    """Return the graph as a function of its inputs, with the weights laid out for the current kernels."""
    constants: dict[int, Any] = {}
    actions: list[Action] = []
    for step in graph.steps:
        record, inputs = OPERATIONS[step.op], step.inputs
        run = record.prepare(step, *(specs[x] for x in inputs))
        if not inputs:
            constants[step.outputs[0]] = value = run()
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            continue
        given = (constants.get(x, specs[x]) for x in inputs)
        if record.run_on_constants and (quick := record.run_on_constants(step, *given)):
            run, inputs = quick, [x for x in inputs if x not in constants]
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
