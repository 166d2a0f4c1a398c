"""The table that chooses the kernel of a matrix product from the types of its operands."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from minilow.kernels.device.caches import cached
from minilow.kernels.matmul import accumulation, bits, floats, integers
from minilow.kernels.operand import Engine, Operand, OperandType, Plan

Planner = Callable[..., Plan]


class Candidate(NamedTuple):
    """One way to do a job.

    Attributes:
        planner: From both operands, the job's settings and its arguments, it lays out the second operand.
        suits: From both OperandTypes and the settings, whether its kernel takes them and pays.
            None means that it always does.
    """

    planner: Planner
    suits: Callable[..., bool] | None = None


class Table:
    """The candidates for each job and pair of kinds, best first. A choice is made once, and then kept."""

    def __init__(self, rows: dict[tuple[str, str, str], list[Candidate]]) -> None:
        self.rows = rows
        self.choose = cached(self._choose)

    def _choose(self, job: str, a: OperandType, b: OperandType, *settings: Hashable) -> Planner:
        """Return the first planner that suits. A kernel for floats unpacks any kind."""
        pairs = (a.kind, b.kind), ("floats", b.kind), (a.kind, "floats"), ("floats", "floats")
        candidates = (candidate for kinds in pairs for candidate in self.rows.get((job, *kinds), ()))
        return next(planner for planner, suits in candidates if suits is None or suits(a, b, *settings))


_INTEGERS = Candidate(integers.product, integers.product_suits)

# a·bᵀ for stacks (B, M, K) and (B, N, K). The setting is the engine, and the plan runs (a, out=None).
KERNELS = Table(
    {
        ("product", "bits", "bits"): [Candidate(bits.popcount)],
        ("product", "integers", "integers"): [_INTEGERS],
        ("product", "integers", "bits"): [Candidate(integers.sum_table, integers.sum_table_suits), _INTEGERS],
        ("product", "bits", "integers"): [_INTEGERS],
        ("product", "integers", "accumulated"): [Candidate(accumulation.product)],
        ("product", "bits", "accumulated"): [Candidate(accumulation.product)],
        ("product", "floats", "bits"): [Candidate(bits.sum_table, bits.sum_table_suits)],
        ("product", "bits", "floats"): [Candidate(bits.mirrored_sum_table, bits.mirrored_sum_table_suits)],
        ("product", "floats", "floats"): [Candidate(floats.product)],
    }
)


def look_up(
    table: Table, job: str, a: Operand, b: Operand, settings: tuple[Hashable, ...], *arguments: object
) -> Plan:
    """Return the plan of the table's choice. The `arguments`, such as a bias, play no part in choosing."""
    row = table.rows.get((job, a.kind, b.kind))
    if row and row[0].suits is None:  # there is nothing to choose
        planner = row[0].planner
    else:
        planner = table.choose(job, a.describe(), b.describe(), *settings)
    return planner(a, b, *settings, *arguments)


def plan(job: str, a: Operand, b: Operand, engine: Engine, *arguments: object) -> Plan:
    """Return the plan of a job of this table."""
    return look_up(KERNELS, job, a, b, (engine,), *arguments)
