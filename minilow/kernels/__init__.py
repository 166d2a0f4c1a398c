"""Arrays in, arrays out: bit packing, products and fused passes. Nothing here knows about Variables."""

from minilow.kernels.dispatch import info, set_num_threads

__all__ = ["info", "set_num_threads"]
