"""From a step to its operation. Those that exist only in frozen graphs are described in this package."""

from typing import Any

from minilow.core.operation import OPERATIONS
from minilow.core.specs import Spec
from minilow.functions.checks import least_size
from minilow.inference.graph.nodes import FrozenStep
from minilow.inference.graph.operations import bits, recurrence, simple, weights  # noqa: F401
from minilow.kernels.window import Window
from minilow.utils.arguments import require
from minilow.utils.lengths import Shape


def operation_of(step: FrozenStep) -> Any:
    """Return the step's Operation, with its settings and arrays."""
    require(step.op in OPERATIONS, "this version of minilow has no such operation")
    kind = OPERATIONS[step.op]
    for name in step.arrays:
        require(name in kind.array_names, f"it takes no array {name!r}")
    for name in step.settings:
        require(name not in kind.array_names, f"{name} must be an array")
    return kind.load(**step.settings, **step.arrays)


def constant_value(step: FrozenStep) -> Any:
    """Return the array or the Operand that a step with no inputs gives, decoded afresh."""
    return operation_of(step).decode()


def window_of(step: FrozenStep, x: Spec, *ksize: Shape) -> Window:
    """Return the window, over x at its least size, of a pooling or (given `ksize`) a convolution."""
    return operation_of(step).window(least_size(x), *ksize)
