"""Arrays in, arrays out: bit packing, products and fused passes. Nothing here knows about Variables."""

from minilow.kernels.bits import BitMatrix, pack
from minilow.kernels.device.dispatch import info, set_num_threads
from minilow.kernels.integers import IntMatrix
from minilow.kernels.matmul.products import dot

__all__ = ["BitMatrix", "IntMatrix", "dot", "info", "pack", "set_num_threads"]
