"""The check of a whole graph against its nodes' operations, which also gives every value's shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minilow.core.specs import DTYPES, MAX_ELEMENTS, Spec, checked_shape
from minilow.inference.graph import following
from minilow.inference.graph.nodes import LARGE, MAX_CONSTANT, MAX_GROWTH, Graph, Node, leaves
from minilow.inference.graph.operations import operation_of
from minilow.utils.arguments import choice, require
from minilow.utils.lengths import BATCH, Length, Shape, is_known

Specs = dict[int, Spec]  # by value


class Sized(NamedTuple):
    """A graph at one size: its nodes, with the settings that they have there, and every value's spec."""

    nodes: Any
    specs: Specs


def infer(graph: Graph, batch: int | Length = BATCH, earlier: Specs | None = None) -> Specs:
    """Return the spec of every value at the example's lengths."""
    shapes = [x.shape for x in graph.inputs]
    return sized(graph, batch, shapes, Sized(graph.nodes, earlier) if earlier else None).specs


def sized(graph: Graph, batch: int | Length, shapes: Sequence[Shape], earlier: Sized | None = None) -> Sized:
    """Return the graph for samples of these shapes, or raise a ValueError that names the faulty node.

    Limits are checked if the batch size is given. With an `earlier` result, a node whose inputs are as they
    were there is not checked again.
    """
    specs: Specs = {}
    nodes = []
    # A stream's piece may be empty, and so may x[:, 1:] for one that is shorter than the example.
    is_unusual = any(0 in shape or tuple(shape) != x.shape for x, shape in zip(graph.inputs, shapes))
    may_be_empty = bool(graph.dynamic) and is_unusual
    for value, (x, shape) in enumerate(zip(graph.inputs, shapes)):
        _check_limit(shape, MAX_ELEMENTS, may_be_empty)
        specs[value] = Spec((batch, *shape), choice("an input's dtype", x.dtype, DTYPES))
    for number, node in enumerate(graph.nodes):
        if earlier and all(specs[x] == earlier.specs[x] for x in node.reads):
            node = earlier.nodes[number]
            specs.update({y: earlier.specs[y] for y in node.outputs})
        else:
            try:
                node = following.resolved(node, specs)
                specs.update(_outputs(node, specs, batch))
            except Exception as error:  # settings from a file can be of any type, and fail in as many ways
                if isinstance(batch, int):  # the model may have avoided this size
                    following.check_conditions(graph, specs)
                reason = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ValueError(f"node {number} ({node}): {reason}") from None
        nodes.append(node)
    for value in leaves(graph.outputs):
        require(_known(value, specs) and specs[value].dtype in DTYPES, f"the output {value!r} is no array")
    if isinstance(batch, int):
        _check_growth(graph, specs, batch)
    return Sized(nodes, specs)


def _check_limit(shape: Shape, limit: int, may_be_empty: bool) -> None:
    checked_shape([n or 1 for n in shape] if may_be_empty else shape, limit)


def _check_growth(graph: Graph, specs: Specs, batch: int) -> None:
    """A small file with a small input and output must not make a vast value between them."""
    ends = {*range(len(graph.inputs)), *graph.constants, *leaves(graph.outputs)}
    limit = max(LARGE * batch, MAX_GROWTH * sum(math.prod(specs[value].shape) for value in ends))
    shape = max((y.shape for y in specs.values()), key=math.prod)
    require(
        math.prod(shape) <= limit,
        f"the shape {shape} passes the limit of {limit} elements for inputs, outputs and constants so small",
    )


def _known(value: object, specs: Specs) -> bool:
    return type(value) is int and value in specs


def _outputs(node: Node, specs: Specs, batch: int | Length) -> Specs:
    operation = operation_of(node)
    require(all(_known(value, specs) for value in node.inputs), "it reads a value that no earlier node makes")
    inputs = [specs[value] for value in node.inputs]
    for x in inputs:
        require(
            x.packed_axis is None or x.dtype in operation.packed_inputs, f"it cannot read packed {x.dtype}"
        )
    results = operation.infer(*inputs)
    results = [results] if isinstance(results, Spec) else results
    fresh = {value for value in node.outputs if type(value) is int and value not in specs}
    require(len(fresh) == len(node.outputs) == len(results), f"it must make {len(results)} new values")
    if isinstance(batch, int) and batch:
        for y in results:
            _check_limit(y.shape, MAX_ELEMENTS * batch if inputs else MAX_CONSTANT, may_be_empty=True)
    return dict(zip(node.outputs, results))


def is_separable(graph: Graph, any_batch: Sized) -> bool:
    """Return whether a batch may go through in pieces: its samples stay on axis 0, and never mix."""
    batched, specs = set(range(len(graph.inputs))), any_batch.specs
    for node in any_batch.nodes:
        if batched.intersection(node.inputs):
            keeps_batch = all(_is_batch(specs[y].shape) for y in node.outputs)
            if not (keeps_batch and operation_of(node).is_separable(*(specs[x] for x in node.inputs))):
                return False
            batched.update(node.outputs)
    return batched.issuperset(leaves(graph.outputs))


def _is_batch(shape: tuple[Length, ...]) -> bool:
    """Return whether axis 0, and it alone, is a multiple of the batch size."""
    return not is_known(shape[:1]) and shape[0] == shape[0].factor * BATCH and is_known(shape[1:])
