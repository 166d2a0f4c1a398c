"""The base class of elementwise functions of one input."""

from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.utils.arguments import floating


class Elementwise(Function):
    """y = f(x) for floating-point x. Backward keeps one array: x, or y if `uses_output` is set."""

    uses_output = False

    def compute(self, xp: Any, x: Array) -> Array:
        raise NotImplementedError

    def gradient(self, xp: Any, kept: Array, g: Array) -> Array:
        """Return g·f'(x), given x or y."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        if x.dtype.kind != "f":
            floating(x=x)
        if self.uses_output:
            self.retain_inputs(())
            self.retain_outputs((0,))
        return (self.compute(np if type(x) is np.ndarray else cuda.get_array_module(x), x),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (kept,) = self.output_data or inputs
        xp = np if type(kept) is np.ndarray else cuda.get_array_module(kept)
        return (self.gradient(xp, kept, grad_outputs[0]),)
