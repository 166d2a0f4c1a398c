"""The one table that picks a kernel from the kinds of two operands, for training and for frozen models."""

from collections.abc import Callable
from typing import Any

from minilow.kernels import (
    accumulation,
    bit_convolution,
    bit_products,
    float_kernels,
    integer_convolution,
    integer_products,
)
from minilow.kernels.operand import Operand, Plan

# A planner takes both operands and the job's arguments. It returns None for shapes on which it does not pay,
# and for scales that cannot be taken out of its sums.
KERNELS: dict[tuple[str, str, str], Callable[..., Any]] = {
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
    ("convolution", "bits", "bits"): bit_convolution.popcount,
    ("convolution", "integers", "integers"): integer_convolution.convolution,
    ("convolution", "integers", "bits"): integer_convolution.convolution,
    ("convolution", "bits", "integers"): integer_convolution.convolution,
    ("convolution", "integers", "accumulated"): accumulation.convolution,
    ("convolution", "bits", "accumulated"): accumulation.convolution,
    ("convolution", "floats", "bits"): bit_convolution.scattered,
    ("convolution", "floats", "floats"): float_kernels.convolution,
    # g by w, and g by x, given (convolution, engine).
    ("input gradient", "integers", "integers"): integer_convolution.input_gradient,
    ("input gradient", "integers", "bits"): integer_convolution.input_gradient,
    ("input gradient", "floats", "bits"): bit_convolution.input_gradient,
    ("input gradient", "floats", "floats"): float_kernels.input_gradient,
    ("weight gradient", "integers", "integers"): integer_convolution.weight_gradient,
    ("weight gradient", "integers", "bits"): integer_convolution.weight_gradient,
    ("weight gradient", "floats", "bits"): bit_convolution.weight_gradient,
    ("weight gradient", "floats", "floats"): float_kernels.weight_gradient,
}


def plan(job: str, a: Operand, b: Operand, *arguments: Any) -> Plan:
    """Return the plan of the first row that takes these operands. A kernel for floats unpacks any kind."""
    first, second = a.kind, b.kind
    for row in ((job, first, second), (job, "floats", second), (job, first, "floats")):
        if row in KERNELS and (found := KERNELS[row](a, b, *arguments)):
            return found
    return KERNELS[job, "floats", "floats"](a, b, *arguments)
