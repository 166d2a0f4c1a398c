"""The back end that runs nodes as planned calls of the native kernels."""
