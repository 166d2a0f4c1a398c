"""The list of operations that a graph may name, and the check of a whole graph against it."""

from __future__ import annotations

from minilow.inference._builtins import BUILTINS
from minilow.inference._formats import CONSTANTS
from minilow.inference._graph import (
    DTYPES,
    MAX_CONSTANT,
    MAX_ELEMENTS,
    Graph,
    Spec,
    Step,
    checked_shape,
    leaves,
    require,
)
from minilow.inference._packed import PACKED
from minilow.utils._arguments import choice

OPERATIONS = CONSTANTS | BUILTINS | PACKED


def infer(graph: Graph, batch: int) -> dict[int, Spec]:
    """Return the spec of every value at this batch size, or raise a ValueError that names the faulty step."""
    specs = {
        value: Spec(
            (batch, *checked_shape(x.shape, MAX_ELEMENTS)), choice("an input's dtype", x.dtype, DTYPES)
        )
        for value, x in enumerate(graph.inputs)
    }
    for number, step in enumerate(graph.steps):
        try:
            specs.update(_outputs(step, specs, batch))
        except Exception as error:  # settings from a file can be of any type, and fail in as many ways
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"step {number} ({f'{step.op} {step.layer}'.strip()}): {reason}") from None
    for value in leaves(graph.outputs):
        require(_known(value, specs) and specs[value].dtype in DTYPES, f"the output {value!r} is no array")
    return specs


def _known(value: object, specs: dict[int, Spec]) -> bool:
    return type(value) is int and value in specs


def _outputs(step: Step, specs: dict[int, Spec], batch: int) -> dict[int, Spec]:
    require(step.op in OPERATIONS, "this version of minilow has no such operation")
    operation = OPERATIONS[step.op]
    names = sorted(operation.settings)
    require(sorted(step.settings) == names, f"the settings must be {names}, got {sorted(step.settings)}")
    for name in step.arrays:
        require(operation.arrays is None or name in operation.arrays, f"it takes no array {name!r}")
    require(all(_known(value, specs) for value in step.inputs), "it reads a value that no earlier step makes")
    inputs = [specs[value] for value in step.inputs]
    require(operation.reads_bits or all(x.packed_axis is None for x in inputs), "it cannot read packed bits")
    results = operation.infer(step, *inputs)
    results = [results] if isinstance(results, Spec) else results
    fresh = {value for value in step.outputs if type(value) is int and value not in specs}
    require(len(fresh) == len(step.outputs) == len(results), f"it must make {len(results)} new values")
    for y in results:
        checked_shape(y.shape, MAX_ELEMENTS * batch if inputs else MAX_CONSTANT)
    return dict(zip(step.outputs, results))


def check(graph: Graph) -> tuple[dict[int, Spec], bool]:
    """Check a graph for every batch size; return its specs at batch 1, and whether samples can run apart."""
    one, two, three = (infer(graph, batch) for batch in (1, 2, 3))
    batched, separable = set(range(len(graph.inputs))), True
    for number, step in enumerate(graph.steps):
        for value in step.outputs:
            a, b, c = one[value].shape, two[value].shape, three[value].shape
            # Packed steps are prepared for one size of image and one number of channels.
            packs = step.op in PACKED and step.op != "BitLinear" and one[value].packed_axis != len(a) - 1
            source = step.inputs[0] if packs else None
            require(
                source is None or one[source].shape[1:] == two[source].shape[1:] == three[source].shape[1:],
                f"step {number} ({step.op}): the size of its images must not follow the batch size",
            )
            if batched.intersection(step.inputs):
                batched.add(value)
                separable &= bool(a) and b == (2 * a[0], *a[1:]) and c == (3 * a[0], *a[1:])
        separable = separable and OPERATIONS[step.op].separable(step, *(one[value] for value in step.inputs))
    return one, separable and batched.issuperset(leaves(graph.outputs))
