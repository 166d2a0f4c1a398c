"""The table that picks the kernel of a convolution, or of an adjoint, from the kinds of its operands."""

from typing import Any

from minilow.kernels.conv import accumulation, bits, depthwise, direct, integers, unfolded
from minilow.kernels.matmul import table
from minilow.kernels.matmul.table import Planner, Table
from minilow.kernels.operand import Operand, Plan


def _first(*planners: Planner) -> Planner:
    """Return a planner that tries these in turn."""
    return lambda *arguments: next(filter(None, (planner(*arguments) for planner in planners)), None)


_INTEGER_CONVOLUTION = _first(depthwise.exact_convolution, integers.convolution)
_INTEGER_INPUT_GRADIENT = _first(depthwise.exact_input_gradient, integers.input_gradient)
_INTEGER_WEIGHT_GRADIENT = _first(depthwise.exact_weight_gradient, integers.weight_gradient)

KERNELS: Table = {
    # x by w, given (convolution, engine, bias).
    ("convolution", "bits", "bits"): _first(depthwise.exact_convolution, bits.popcount),
    ("convolution", "integers", "integers"): _INTEGER_CONVOLUTION,
    ("convolution", "integers", "bits"): _INTEGER_CONVOLUTION,
    ("convolution", "bits", "integers"): _INTEGER_CONVOLUTION,
    ("convolution", "integers", "accumulated"): accumulation.convolution,
    ("convolution", "bits", "accumulated"): accumulation.convolution,
    ("convolution", "floats", "bits"): bits.scattered,
    ("convolution", "floats", "floats"): _first(
        depthwise.convolution, direct.convolution, unfolded.convolution
    ),
    # g by w, and g by x, given (convolution, engine).
    ("input gradient", "integers", "integers"): _INTEGER_INPUT_GRADIENT,
    ("input gradient", "integers", "bits"): _INTEGER_INPUT_GRADIENT,
    ("input gradient", "floats", "bits"): bits.input_gradient,
    ("input gradient", "floats", "floats"): _first(
        depthwise.input_gradient, direct.input_gradient, unfolded.input_gradient
    ),
    ("weight gradient", "integers", "integers"): _INTEGER_WEIGHT_GRADIENT,
    ("weight gradient", "integers", "bits"): _INTEGER_WEIGHT_GRADIENT,
    ("weight gradient", "floats", "bits"): bits.weight_gradient,
    ("weight gradient", "floats", "floats"): _first(
        depthwise.weight_gradient, direct.weight_gradient, unfolded.weight_gradient
    ),
}


def plan(job: str, a: Operand, b: Operand, *arguments: Any) -> Plan:
    """Return the plan of a job of this table."""
    return table.look_up(KERNELS, job, a, b, *arguments)
