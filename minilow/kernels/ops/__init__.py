"""The kernels of everything but products: rounding, norms, activations, pooling and updates."""
