"""The table that picks the kernel of a matrix product from the kinds of its operands."""

from collections.abc import Callable
from typing import Any

from minilow.kernels.matmul import accumulation, bits, floats, integers
from minilow.kernels.operand import Operand, Plan

# A planner takes both operands and the job's arguments. It returns None for shapes on which it does not pay,
# and for scales that cannot be taken out of its sums.
Planner = Callable[..., Any]
Table = dict[tuple[str, str, str], Planner]  # by the job and the two kinds

KERNELS: Table = {
    # a·bᵀ for stacks (B, M, K) and (B, N, K), given (engine, bias). The plan runs (a, out=None).
    ("product", "bits", "bits"): bits.popcount,
    ("product", "integers", "integers"): integers.product,
    ("product", "integers", "bits"): integers.product_with_bits,
    ("product", "bits", "integers"): integers.product,
    ("product", "integers", "accumulated"): accumulation.product,
    ("product", "bits", "accumulated"): accumulation.product,
    ("product", "floats", "bits"): bits.sum_table,
    ("product", "bits", "floats"): bits.mirrored_sum_table,
    ("product", "floats", "floats"): floats.product,
}


def look_up(table: Table, job: str, a: Operand, b: Operand, *arguments: Any) -> Plan:
    """Return the plan of the first row that takes these operands. A kernel for floats unpacks any kind."""
    first, second = a.kind, b.kind
    for row in ((job, first, second), (job, "floats", second), (job, first, "floats")):
        if row in table and (found := table[row](a, b, *arguments)):
            return found
    return table[job, "floats", "floats"](a, b, *arguments)


def plan(job: str, a: Operand, b: Operand, *arguments: Any) -> Plan:
    """Return the plan of a job of this table."""
    return look_up(KERNELS, job, a, b, *arguments)
