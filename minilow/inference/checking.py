"""The check of a whole graph against its steps' records, which also gives every value's shape."""

import math

from minilow.inference.graph import (
    DTYPES,
    LARGE,
    MAX_CONSTANT,
    MAX_ELEMENTS,
    MAX_GROWTH,
    FrozenStep,
    Graph,
    Spec,
    checked_shape,
    leaves,
    require,
)
from minilow.inference.lengths import BATCH, Length, is_known
from minilow.inference.records import OPERATIONS
from minilow.utils.arguments import choice

Specs = dict[int, Spec]  # by value


def infer(graph: Graph, batch: int | Length = BATCH, earlier: Specs | None = None) -> Specs:
    """Return the spec of every value, or raise a ValueError that names the faulty step.

    Limits are checked if the batch size is given. With an `earlier` result, constants are not checked again.
    """
    specs = {}
    for value, x in enumerate(graph.inputs):
        shape = checked_shape(x.shape, MAX_ELEMENTS)
        specs[value] = Spec((batch, *shape), choice("an input's dtype", x.dtype, DTYPES))
    for number, step in enumerate(graph.steps):
        if earlier and not step.inputs:
            specs[step.outputs[0]] = earlier[step.outputs[0]]
            continue
        try:
            specs.update(_outputs(step, specs, batch))
        except Exception as error:  # settings from a file can be of any type, and fail in as many ways
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"step {number} ({f'{step.op} {step.layer}'.strip()}): {reason}") from None
    for value in leaves(graph.outputs):
        require(_known(value, specs) and specs[value].dtype in DTYPES, f"the output {value!r} is no array")
    if isinstance(batch, int):
        _check_growth(graph, specs, batch)
    return specs


def _check_growth(graph: Graph, specs: Specs, batch: int) -> None:
    """A small file with a small input and output must not make a vast value between them."""
    constants = (step.outputs[0] for step in graph.steps if not step.inputs)
    ends = {*range(len(graph.inputs)), *constants, *leaves(graph.outputs)}
    limit = max(LARGE * batch, MAX_GROWTH * sum(math.prod(specs[value].shape) for value in ends))
    shape = max((y.shape for y in specs.values()), key=math.prod)
    require(
        math.prod(shape) <= limit,
        f"the shape {shape} passes the limit of {limit} elements for inputs, outputs and constants so small",
    )


def _known(value: object, specs: Specs) -> bool:
    return type(value) is int and value in specs


def _outputs(step: FrozenStep, specs: Specs, batch: int | Length) -> Specs:
    require(step.op in OPERATIONS, "this version of minilow has no such operation")
    record = OPERATIONS[step.op]
    names = sorted(record.settings)
    require(sorted(step.settings) == names, f"the settings must be {names}, got {sorted(step.settings)}")
    for name in step.arrays:
        require(record.arrays is None or name in record.arrays, f"it takes no array {name!r}")
    require(all(_known(value, specs) for value in step.inputs), "it reads a value that no earlier step makes")
    inputs = [specs[value] for value in step.inputs]
    for x in inputs:
        require(x.packed_axis is None or x.dtype in record.reads, f"it cannot read packed {x.dtype}")
    results = record.infer(step, *inputs)
    fresh = {value for value in step.outputs if type(value) is int and value not in specs}
    require(len(fresh) == len(step.outputs) == len(results), f"it must make {len(results)} new values")
    if isinstance(batch, int) and batch:
        for y in results:
            checked_shape(y.shape, MAX_ELEMENTS * batch if inputs else MAX_CONSTANT)
    return dict(zip(step.outputs, results))


def is_separable(graph: Graph, specs: Specs) -> bool:
    """Return whether a batch may go through in pieces: its samples stay on axis 0, and never mix."""
    batched = set(range(len(graph.inputs)))
    for step in graph.steps:
        if batched.intersection(step.inputs):
            inputs, shapes = [specs[x] for x in step.inputs], [specs[y].shape for y in step.outputs]
            if not (all(map(_is_batch, shapes)) and OPERATIONS[step.op].separable(step, *inputs)):
                return False
            batched.update(step.outputs)
    return batched.issuperset(leaves(graph.outputs))


def _is_batch(shape: tuple[Length, ...]) -> bool:
    """Return whether axis 0, and it alone, is a multiple of the batch size."""
    return not is_known(shape[:1]) and shape[0] == shape[0].factor * BATCH and is_known(shape[1:])
