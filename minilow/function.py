"""The base class of differentiable operations."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from minilow import cuda, variable
from minilow.configuration import config
from minilow.cuda import Array
from minilow.graph import Node
from minilow.utils import type_check

Arrays = tuple[Array, ...]

_serials = itertools.count(1)


class Function:
    """A differentiable operation on arrays.

    Define `forward(inputs)` and `backward(inputs, grad_outputs)`, or their `_cpu` and `_gpu` forms. Each takes
    and returns tuples of arrays. Calling an instance on Variables or arrays returns a Variable, or a tuple of
    them if there are several outputs.

    Attributes:
        needs_grad: One flag per input, set before `forward`: whether backward will want its gradient.
        output_data: In `backward`, the outputs named in `retain_outputs`, with None for the others.
    """

    needs_grad: tuple[bool, ...] = ()
    output_data: Arrays = ()
    _serial = 0  # order of application
    _sources: tuple[Node | None, ...] = ()
    _kept_inputs: Iterable[int] | None = None
    _kept_outputs: Iterable[int] = ()

    def __call__(self, *inputs: Any) -> Any:
        if self._serial:
            self = copy.copy(self)  # an instance is one place in one graph
        self._serial = next(_serials)
        variables = [x if isinstance(x, variable.Variable) else variable.as_variable(x) for x in inputs]
        arrays = tuple([x._array for x in variables])
        recording = config.enable_backprop
        self.needs_grad = tuple([recording and x.requires_grad for x in variables])
        self._device = cuda.CPU
        for array in arrays:
            if type(array) is not np.ndarray:
                self._device = cuda.common_device(self.label, [x._values() for x in variables])
                break
        if type(self).check_type_forward is not Function.check_type_forward:
            type_check.run(self.label, self.check_type_forward, arrays)

        results = self._run(self.forward, arrays)
        outputs = [variable.wrap(y) for y in results]
        if True in self.needs_grad:
            self._record(variables, arrays, outputs)
        if config._tracer is not None:
            config._tracer(self, variables, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, method: Any, *arguments: Arrays) -> list[Array]:
        if self._device == cuda.CPU:
            results = method(*arguments)
        else:
            with cuda.load_cupy().cuda.Device(self._device):
                results = method(*arguments)
        if not isinstance(results, (tuple, list)):
            raise TypeError(
                f"{self.label}.{method.__name__} must return a tuple of arrays, got {type(results).__name__}"
            )
        return [y if type(y) is np.ndarray else self._checked(method.__name__, y) for y in results]

    def _checked(self, method: str, result: Any) -> Array:
        if isinstance(result, np.generic):  # what NumPy makes of a 0-d result
            return np.asarray(result)
        if cuda.is_array(result) or (result is None and method == "backward"):
            return result
        raise TypeError(f"{self.label}.{method} must return arrays, got {type(result).__name__}")

    def _record(
        self, inputs: list[variable.Variable], arrays: Arrays, outputs: list[variable.Variable]
    ) -> None:
        self._sources = tuple([x._graph_node() if x.requires_grad else None for x in inputs])
        self._output_count = len(outputs)
        kept = self._kept_inputs
        self._inputs = (
            arrays if kept is None else tuple([x if i in kept else None for i, x in enumerate(arrays)])
        )
        if kept := self._kept_outputs:
            self.output_data = tuple([y._array if i in kept else None for i, y in enumerate(outputs)])
        for index, y in enumerate(outputs):
            if y._array.dtype.kind == "f":
                y.requires_grad = True
                y._node = Node(y, self, index)

    def _input_gradients(self, arrived: dict[Node, Array]) -> list[tuple[Node, Array]]:
        """Run `backward` on the gradients of the outputs, and check what it returns."""
        grad_outputs = [None] * self._output_count
        for node, gradient in arrived.items():
            grad_outputs[node.index] = (
                gradient if not isinstance(gradient, np.generic) else np.asarray(gradient)
            )
        gradients = self._run(self.backward, self._inputs, tuple(grad_outputs))
        if len(gradients) != len(self._sources):
            raise ValueError(
                f"{self.label}.backward must return {len(self._sources)} gradients, got {len(gradients)}"
            )
        pairs = [(node, g) for node, g in zip(self._sources, gradients) if node is not None and g is not None]
        for node, g in pairs:
            if g.shape != node.shape or g.dtype != node.dtype:
                raise (TypeError if g.shape == node.shape else ValueError)(
                    f"{self.label}.backward must return a {node.dtype} gradient of shape {node.shape} "
                    f"for input {self._sources.index(node)}, got {g.dtype} of shape {g.shape}"
                )
        return pairs

    @property
    def label(self) -> str:
        """The name used in error messages."""
        return type(self).__name__

    def check_type_forward(self, in_types: Any) -> None:
        """Check the inputs before `forward`, with `utils.type_check.expect`."""

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """In `forward`, name the inputs that `backward` needs; it gets None for the rest. Default: all."""
        self._kept_inputs = tuple(indexes)

    def retain_outputs(self, indexes: Iterable[int]) -> None:
        """In `forward`, name the outputs that `backward` will read from `output_data`. Default: none."""
        self._kept_outputs = tuple(indexes)

    def forward(self, inputs: Arrays) -> Arrays:
        """Return the outputs. It must not change `inputs`."""
        on_gpu = any(cuda.on_gpu(x) for x in inputs)
        return self.forward_gpu(inputs) if on_gpu else self.forward_cpu(inputs)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        """Return a gradient or None for each input. An output that was not used has the gradient None."""
        on_gpu = any(cuda.on_gpu(g) for g in grad_outputs)
        return self.backward_gpu(inputs, grad_outputs) if on_gpu else self.backward_cpu(inputs, grad_outputs)

    def forward_cpu(self, inputs: Arrays) -> Arrays:
        """`forward` for NumPy arrays."""
        raise NotImplementedError(f"{self.label} must define forward or forward_cpu")

    def forward_gpu(self, inputs: Arrays) -> Arrays:
        """`forward` for CuPy arrays."""
        raise NotImplementedError(f"{self.label} must define forward or forward_gpu")

    def backward_cpu(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        """`backward` for NumPy arrays."""
        raise NotImplementedError(f"{self.label} must define backward or backward_cpu")

    def backward_gpu(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        """`backward` for CuPy arrays."""
        raise NotImplementedError(f"{self.label} must define backward or backward_gpu")
