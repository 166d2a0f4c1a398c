"""From a node to its operation. Those that exist only in frozen graphs are described in this package."""

from typing import Any

from minilow.core.operation import OPERATIONS
from minilow.core.specs import Spec
from minilow.functions.checks import least_size
from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import bits, recurrence, simple, weights  # noqa: F401
from minilow.kernels.window import Window
from minilow.utils.arguments import require
from minilow.utils.lengths import Shape


def operation_of(node: Node) -> Any:
    """Return the node's Operation, with its settings and arrays."""
    require(node.op in OPERATIONS, "this version of minilow has no such operation")
    kind = OPERATIONS[node.op]
    for name in node.arrays:
        require(name in kind.array_names, f"it takes no array {name!r}")
    for name in node.settings:
        require(name not in kind.array_names, f"{name} must be an array")
    return kind.load(**node.settings, **node.arrays)


def constant_value(node: Node) -> Any:
    """Return the array or the Operand that a node with no inputs gives, decoded afresh."""
    return operation_of(node).decode()


def window_of(node: Node, x: Spec, *ksize: Shape) -> Window:
    """Return the window, over x at its least size, of a pooling or (given `ksize`) a convolution."""
    return operation_of(node).window(least_size(x), *ksize)
