"""Define-by-run binary, block-floating-point and FP8 neural networks on real bit kernels."""

# isort: off
from minilow.variable import Parameter, Variable, grad  # first: the core's modules refer to each other

# isort: on
from minilow import cuda, random, utils
from minilow.configuration import config, no_backprop_mode, using_config
from minilow.function import Function
from minilow.link import Chain, ChainList, Link, Sequential

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "ChainList",
    "Function",
    "Link",
    "Parameter",
    "Sequential",
    "Variable",
    "config",
    "cuda",
    "grad",
    "no_backprop_mode",
    "random",
    "using_config",
    "utils",
]
