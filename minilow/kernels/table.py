"""The one table that picks a kernel from the kinds of two operands, for training and for frozen models."""

from collections.abc import Callable
from typing import Any

from minilow.kernels import (
    accumulation,
    bit_convolution,
    bit_products,
    depthwise,
    direct_convolution,
    float_kernels,
    integer_convolution,
    integer_products,
)
from minilow.kernels.operand import Operand, Plan

Planner = Callable[..., Any]


def _first(*planners: Planner) -> Planner:
    """Return a planner that tries these in turn."""
    return lambda *arguments: next(filter(None, (planner(*arguments) for planner in planners)), None)


_INTEGER_CONVOLUTION = _first(depthwise.exact_convolution, integer_convolution.convolution)
_INTEGER_INPUT_GRADIENT = _first(depthwise.exact_input_gradient, integer_convolution.input_gradient)
_INTEGER_WEIGHT_GRADIENT = _first(depthwise.exact_weight_gradient, integer_convolution.weight_gradient)

# A planner takes both operands and the job's arguments. It returns None for shapes on which it does not pay,
# and for scales that cannot be taken out of its sums.
KERNELS: dict[tuple[str, str, str], Planner] = {
    # a·bᵀ for stacks (B, M, K) and (B, N, K), given (engine, bias). The plan runs (a, out=None).
    ("product", "bits", "bits"): bit_products.popcount,
    ("product", "integers", "integers"): integer_products.product,
    ("product", "integers", "bits"): integer_products.product_with_bits,
    ("product", "bits", "integers"): integer_products.product,
    ("product", "integers", "accumulated"): accumulation.product,
    ("product", "bits", "accumulated"): accumulation.product,
    ("product", "floats", "bits"): bit_products.sum_table,
    ("product", "bits", "floats"): bit_products.mirrored_sum_table,
    ("product", "floats", "floats"): float_kernels.product,
    # x by w, given (convolution, engine, bias).
    ("convolution", "bits", "bits"): _first(depthwise.exact_convolution, bit_convolution.popcount),
    ("convolution", "integers", "integers"): _INTEGER_CONVOLUTION,
    ("convolution", "integers", "bits"): _INTEGER_CONVOLUTION,
    ("convolution", "bits", "integers"): _INTEGER_CONVOLUTION,
    ("convolution", "integers", "accumulated"): accumulation.convolution,
    ("convolution", "bits", "accumulated"): accumulation.convolution,
    ("convolution", "floats", "bits"): bit_convolution.scattered,
    ("convolution", "floats", "floats"): _first(
        depthwise.convolution, direct_convolution.convolution, float_kernels.convolution
    ),
    # g by w, and g by x, given (convolution, engine).
    ("input gradient", "integers", "integers"): _INTEGER_INPUT_GRADIENT,
    ("input gradient", "integers", "bits"): _INTEGER_INPUT_GRADIENT,
    ("input gradient", "floats", "bits"): bit_convolution.input_gradient,
    ("input gradient", "floats", "floats"): _first(
        depthwise.input_gradient, direct_convolution.input_gradient, float_kernels.input_gradient
    ),
    ("weight gradient", "integers", "integers"): _INTEGER_WEIGHT_GRADIENT,
    ("weight gradient", "integers", "bits"): _INTEGER_WEIGHT_GRADIENT,
    ("weight gradient", "floats", "bits"): bit_convolution.weight_gradient,
    ("weight gradient", "floats", "floats"): _first(
        depthwise.weight_gradient, direct_convolution.weight_gradient, float_kernels.weight_gradient
    ),
}


def plan(job: str, a: Operand, b: Operand, *arguments: Any) -> Plan:
    """Return the plan of the first row that takes these operands. A kernel for floats unpacks any kind."""
    first, second = a.kind, b.kind
    for row in ((job, first, second), (job, "floats", second), (job, first, "floats")):
        if row in KERNELS and (found := KERNELS[row](a, b, *arguments)):
            return found
    return KERNELS[job, "floats", "floats"](a, b, *arguments)
