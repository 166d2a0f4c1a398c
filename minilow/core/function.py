"""The base class of differentiable operations."""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from minilow import cuda
from minilow.core import hooks, retention, variable
from minilow.core.configuration import config, using_config
from minilow.core.graph import VariableNode
from minilow.core.hooks import FunctionHook, entered
from minilow.cuda import CPU, Array
from minilow.kernels.deferred import Deferred, computed
from minilow.utils import type_check

Arrays = tuple[Array, ...]

_serials = itertools.count(1)


class Function:
    """A differentiable operation on arrays.

    Define `forward(inputs)` and `backward(inputs, grad_outputs)`, or their `_cpu` and `_gpu` forms. Each
    takes and returns tuples of arrays. Calling an instance on Variables or arrays returns a Variable, or a
    tuple of them if there are several outputs.

    Attributes:
        needs_grad: One flag per input, set before `forward`: whether backward will want its gradient.
        output_data: In `backward`, the outputs named in `retain_outputs`, with None for the others.
        keeps_inputs: Set it to False in a class whose backward reads none of its inputs' values. Otherwise
            `forward` gets a copy of each array that its caller could refill before `backward`.
    """

    keeps_inputs = True
    needs_grad: tuple[bool, ...] = ()
    output_data: Arrays = ()
    # Whether `forward` and `backward` may be given a `Deferred` in place of an array. Any may return one.
    _takes_deferred_input = _takes_deferred_gradient = False
    _serial = 0  # order of application
    _device = CPU
    _output_count = 1
    _sources: Sequence[VariableNode | None] = ()
    _output_nodes: Sequence[weakref.ref[VariableNode]] = ()  # if there are several
    _stamps: Sequence[retention.Stamp] = ()
    _kept_inputs: Collection[int] | None = None
    _kept_outputs: Collection[int] = ()
    _local_function_hooks: dict[str, FunctionHook] | None = None

    # The next four methods run for every operation. They use plain loops: comprehensions cost a call.

    def __call__(self, *inputs: Any) -> Any:
        if entered.interceptor is not None:
            return entered.interceptor(self, inputs)
        if self._serial:
            self = copy.copy(self)  # an instance is one place in one graph
            self._kept_inputs, self._kept_outputs, self.output_data = None, (), ()
            self._device, self._output_count = CPU, 1
            self._stamps = self._output_nodes = ()
            self._serial = 0
        if config._tracer is not None:
            return config._tracer.call(self, inputs, Function.__call__)
        self._serial = next(_serials)
        recording = config.enable_backprop
        variables, values, needs_grad = [], [], []
        all_numpy, exposed = True, False
        for x in inputs:
            if not isinstance(x, variable.Variable):
                x = variable.as_variable(x)
            if x._deferred is not None and self._takes_deferred_input:
                values.append(x._deferred)
            else:
                values.append(x._array)
                if type(x._array) is not ndarray:
                    all_numpy = False
            if x._exposed:
                exposed = True
            variables.append(x)
            needs_grad.append(recording and x.requires_grad)
        arrays = tuple(values)
        self.needs_grad = tuple(needs_grad)
        if not all_numpy:
            self._device = cuda.common_device(self.label, [x._values() for x in variables])
        if type(self).check_type_forward is not Function.check_type_forward:
            type_check.run(self.label, self.check_type_forward, arrays)
        if exposed and True in needs_grad:
            arrays = self._protected(variables, arrays)

        if all_numpy and not (entered.function_hooks or self._local_function_hooks):
            results = self.forward(arrays)
        else:
            results = self._run_watched("forward", arrays)
        if type(results) is not tuple:
            self._check_sequence("forward", results)
        outputs = []
        for y in results:
            outputs.append(variable.wrap(y) if type(y) is ndarray else self._wrapped(y, variables[:1]))
        if exposed and not (self.keeps_inputs and True in needs_grad):  # else `_protected` saw to them
            _expose_views(variables, outputs, stamped=True in needs_grad)
        if True in self.needs_grad:  # forward may have cleared it, to give constants
            self._record(variables, arrays, outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _wrapped(self, y: object, first_input: list[variable.Variable]) -> variable.Variable:
        """A deferred result will read the first input later, so it cannot wait if a caller holds that."""
        if not isinstance(y, Deferred):
            return variable.wrap(self._checked("forward", y))
        (x,) = first_input
        if x._exposed or x._was_read:
            return variable.wrap(y.compute())
        x._is_lent = x._deferred is None
        return variable.wrap_deferred(y)

    def _protected(self, inputs: list[variable.Variable], given: Arrays) -> Arrays:
        """Return the inputs' arrays, having copied or stamped each that could change before backward."""
        arrays = []
        stamps: list[retention.Stamp] = []
        for x, array in zip(inputs, given):
            copied = x._exposed and self.keeps_inputs
            if isinstance(x, variable.Parameter):
                copied = copied and array.size <= retention.SMALL
                stamps.append(retention.ParameterStamp(x, array, copied))
            elif copied and retention.InputStamp.suits(x):
                copied = False
                stamps.append(retention.InputStamp(array))
            arrays.append(retention.private_copy(array) if copied else array)
        self._stamps = stamps
        return tuple(arrays)

    def _record(
        self, inputs: list[variable.Variable], arrays: Arrays, outputs: list[variable.Variable]
    ) -> None:
        sources: list[VariableNode | None] = []
        self._sources = sources
        for x in inputs:
            sources.append((x._node or x._graph_node()) if x.requires_grad else None)
        kept = self._kept_inputs if self.keeps_inputs else ()
        if kept is None:
            self._inputs = arrays
        else:
            self._inputs = _only(kept, arrays) if kept else (None,) * len(arrays)
        if kept := self._kept_outputs:
            single = len(outputs) == 1 and 0 in kept
            self.output_data = (outputs[0]._array,) if single else _only(kept, [y._array for y in outputs])
        for index, y in enumerate(outputs):
            node = VariableNode(y, self, index)
            if node.dtype.kind == "f":
                y.requires_grad, y._node = True, node
        if len(outputs) > 1:
            self._output_count = len(outputs)
            self._output_nodes = [weakref.ref(y._node) for y in outputs if y._node is not None]

    def _input_gradients(self, arrived: dict[VariableNode, Array]) -> list[tuple[VariableNode, Array]]:
        """Run `backward` on the gradients of the outputs, and check what it returns."""
        label = self.label
        for stamp in self._stamps:
            stamp.check(label)
        grad_outputs: list[Array] = [None] * self._output_count
        for node, g in arrived.items():
            if isinstance(g, Deferred):
                g = g if self._takes_deferred_gradient else g.compute()
            elif type(g) is not ndarray:
                g = self._checked("backward", g)
            grad_outputs[node.index] = g
        if self._device == CPU and not (entered.function_hooks or self._local_function_hooks):
            gradients = self.backward(self._inputs, tuple(grad_outputs))
        else:
            gradients = self._run_watched("backward", self._inputs, tuple(grad_outputs))
        if type(gradients) is not tuple:
            self._check_sequence("backward", gradients)
        sources = self._sources
        if len(gradients) != len(sources):
            raise ValueError(
                f"{self.label}.backward must return {len(sources)} gradients, got {len(gradients)}"
            )
        pairs = []
        for index, source in enumerate(sources):
            if source is None or (g := gradients[index]) is None:
                continue
            if type(g) is not ndarray and not isinstance(g, Deferred):
                g = self._checked("backward", g)
            if g.shape != source.shape or (g.dtype is not source.dtype and g.dtype != source.dtype):
                raise (TypeError if g.shape == source.shape else ValueError)(
                    f"{self.label}.backward must return a {source.dtype} gradient of shape {source.shape} "
                    f"for input {index}, got {g.dtype} of shape {g.shape}"
                )
            pairs.append((source, g))
        return pairs

    def _run_watched(self, method: str, *arguments: Arrays) -> Any:
        """Run 'forward' or 'backward' on the inputs' device, between the hooks."""
        watching = (entered.function_hooks | (self._local_function_hooks or {})).values()
        if watching:  # hooks see arrays
            arguments = tuple(tuple(map(computed, arrays)) for arrays in arguments)
        with cuda.using_device(self._device):
            for hook in watching:
                getattr(hook, f"{method}_preprocess")(self, *arguments)
            results = getattr(self, method)(*arguments)
            if watching and type(results) is tuple:
                results = tuple(map(computed, results))
            for hook in watching:
                getattr(hook, f"{method}_postprocess")(self, *arguments)
        return results

    def _check_sequence(self, method: str, results: Any) -> None:
        if not isinstance(results, (tuple, list)):
            raise TypeError(
                f"{self.label}.{method} must return a tuple of arrays, got {type(results).__name__}"
            )

    def _checked(self, method: str, result: Any) -> Array:
        if isinstance(result, np.generic):  # what NumPy makes of a 0-d result
            return np.asarray(result)
        if not (isinstance(result, Deferred) or cuda.is_array(result)):
            raise TypeError(f"{self.label}.{method} must return arrays, got {type(result).__name__}")
        return result

    @property
    def label(self) -> str:
        """The name used in error messages."""
        return type(self).__name__

    @property
    def local_function_hooks(self) -> dict[str, FunctionHook]:
        """The hooks that were added to this function, by name."""
        if self._local_function_hooks is None:
            self._local_function_hooks = {}
        return self._local_function_hooks

    def add_hook(self, hook: FunctionHook, name: str | None = None) -> None:
        """Have `hook` watch this function, forward and backward, under `name` or its own."""
        hooks.add_hook(self.local_function_hooks, FunctionHook, hook, name, self)

    def delete_hook(self, name: str) -> None:
        """Remove the hook called `name`."""
        hooks.delete_hook(self.local_function_hooks, name, self)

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


def traced_by(tracer: Any) -> contextlib.AbstractContextManager[None]:
    """In a `with` block, have `tracer.call` apply every Function of this thread. None ends that."""
    return using_config("_tracer", tracer)


def current_tracer() -> Any:
    """Return this thread's tracer, or None."""
    return config._tracer


def _expose_views(inputs: list[variable.Variable], outputs: list[variable.Variable], stamped: bool) -> None:
    """Mark the outputs that are views of a caller's array, unless a parameter's stamp covers them."""
    for x in inputs:
        if x._exposed and not (stamped and x.requires_grad and isinstance(x, variable.Parameter)):
            memory = retention.owner(x._array)
            for y in outputs:
                if y._deferred is None and retention.owner(y._array) is memory:
                    y._exposed = True


def _only(kept: Collection[int], arrays: Sequence[Array]) -> Arrays:
    return tuple([x if i in kept else None for i, x in enumerate(arrays)])
