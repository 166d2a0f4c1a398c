"""The back end that runs steps as planned calls of the native kernels."""
