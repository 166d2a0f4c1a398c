"""Define-by-run binary, integer, block-floating-point and FP8 networks on real bit and integer kernels."""

from minilow.core.variable import Parameter, Variable, grad  # first: the core's modules refer to each other

# isort: split
from minilow import (
    cuda,
    datasets,
    distributed,
    function_hooks,
    functions,
    gradient_check,
    inference,
    initializers,
    iterators,
    kernels,
    links,
    models,
    optimizer_hooks,
    optimizers,
    quantizers,
    random,
    serializers,
    training,
    utils,
)
from minilow.compression.calibration import calibrate
from minilow.compression.error_report import error_report
from minilow.compression.quantizing import quantize
from minilow.compression.summary import summary
from minilow.core.configuration import config, no_backprop_mode, using_config
from minilow.core.containers import Chain, ChainList, Sequential
from minilow.core.function import Function
from minilow.core.hooks import FunctionHook, LinkHook
from minilow.core.link import Link
from minilow.core.reporter import report
from minilow.interchange.importing import import_model
from minilow.kernels.device.memory import clear_cache
from minilow.links.quantized import set_precision
from minilow.optimizers.optimizer import GradientMethod
from minilow.optimizers.update_rule import UpdateRule
from minilow.quantizers.precision import Precision

__version__ = "0.2.0"

__all__ = [
    "Chain",
    "ChainList",
    "Function",
    "FunctionHook",
    "GradientMethod",
    "Link",
    "LinkHook",
    "Parameter",
    "Precision",
    "Sequential",
    "UpdateRule",
    "Variable",
    "calibrate",
    "clear_cache",
    "config",
    "cuda",
    "datasets",
    "distributed",
    "error_report",
    "function_hooks",
    "functions",
    "grad",
    "gradient_check",
    "import_model",
    "inference",
    "initializers",
    "iterators",
    "kernels",
    "links",
    "models",
    "no_backprop_mode",
    "optimizer_hooks",
    "optimizers",
    "quantize",
    "quantizers",
    "random",
    "report",
    "serializers",
    "set_precision",
    "summary",
    "training",
    "using_config",
    "utils",
]
