"""The list of operations that a graph may name, and the check of a whole graph against it."""

from __future__ import annotations

from minilow.inference.builtins import BUILTINS
from minilow.inference.formats import CONSTANTS
from minilow.inference.graph import (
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
from minilow.inference.packed import PACKED
from minilow.inference.recurrent import RECURRENT
from minilow.utils.arguments import choice

OPERATIONS = CONSTANTS | BUILTINS | PACKED | RECURRENT


def infer(graph: Graph, batch: int, earlier: dict[int, Spec] | None = None) -> dict[int, Spec]:
    """Return the spec of every value at this batch size, or raise a ValueError that names the faulty step.

    With the `earlier` result for another batch size, constants are not checked again.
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
    one = infer(graph, 1)
    two, three = infer(graph, 2, one), infer(graph, 3, one)
    batched, separable = set(range(len(graph.inputs))), True
    for number, step in enumerate(graph.steps):
        if step.op in ("BitConvolution", "BitPooling") or (step.op == "Pack" and step.settings["axis"] == 1):
            sizes = {specs[step.inputs[0]].shape[1:] for specs in (one, two, three)}
            require(
                len(sizes) == 1, f"step {number} ({step.op}): its images must keep their size in any batch"
            )
        if not batched.intersection(step.inputs):
            continue
        for value in step.outputs:
            a, b, c = one[value].shape, two[value].shape, three[value].shape
            separable &= bool(a) and b == (2 * a[0], *a[1:]) and c == (3 * a[0], *a[1:])
        if step.op == "EmbedID" and step.inputs[1] in batched:  # it picks samples
            separable = False
        separable = separable and OPERATIONS[step.op].separable(step, *(one[value] for value in step.inputs))
        batched.update(step.outputs)
    return one, separable and batched.issuperset(leaves(graph.outputs))
