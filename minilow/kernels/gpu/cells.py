"""The gate arithmetic of one time step. `reference.cells` defines each function."""

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous

_cell_forward = Kernel("cells.cu", "cell_forward")
_cell_backward = Kernel("cells.cu", "cell_backward")


def cell_forward(
    cell: int, gates: Array, k: Array, bx: Array, bh: Array, previous: Array, memory: Array, h: Array
) -> None:
    _cell_forward.over(h.size, cell, gates, *contiguous(k, bx, bh, previous), memory, h, h.size, h.shape[1])


def cell_backward(
    cell: int,
    gates: Array,
    previous: Array,
    memory: Array,
    gy: Array,
    gh: Array,
    carry: Array,
    ga: Array,
    gk: Array,
) -> None:
    inputs = contiguous(gates, previous, memory, gy, gh)
    _cell_backward.over(gy.size, cell, *inputs, carry, ga, gk, gy.size, gy.shape[1])
