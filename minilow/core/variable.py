"""Variables and parameters: arrays that remember how they were computed."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import types
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core import graph, retention
from minilow.core.array_methods import ArrayMethods
from minilow.cuda import Array
from minilow.kernels.deferred import Deferred, computed
from minilow.utils.arguments import unpacked
from minilow.utils.arrays import plain

InitialValue: TypeAlias = Callable[[Array], None] | Array | float | None


class Variable(ArrayMethods):
    """An array with a gradient and a record of the function that made it.

    It has an array's operators and everyday methods. Comparisons, `==` among them, are elementwise and give
    boolean Variables, which NumPy's functions accept. As a key of a dictionary or set, a Variable is itself.

    Args:
        data: A NumPy or CuPy array, or None. It is copied only if it is byte-swapped or unaligned.
        name: A label for printing.
        grad: The initial gradient, with the shape and dtype of `data`.
        requires_grad: Whether backward computes this gradient. By default, true for floating-point data.

    Attributes:
        grad_loss_scale: The factor that `backward(loss_scale=)` left in `grad`, or None.
        label_count: For a loss or accuracy that is a mean over labels, how many of them counted; else None.
    """

    name: str | None = None
    _deferred: Deferred | None = None  # what stands for the array until something reads that
    _grad: Array = None
    _node: graph.VariableNode | None = None
    _changes_in_place = False  # then read-only arrays are copied too
    _exposed = False  # whether a caller holds the array's memory, and so may change it
    _was_read = False  # through `array`, so that a caller may hold it
    _is_lent = False  # to a deferred result, which will read it later
    grad_loss_scale: float | None = None
    label_count: Array | int | None = None
    traced: Any = None  # what `inference/tracing/tracer.py` knows of it, while a model is traced

    def __init__(
        self,
        data: Array = None,
        *,
        name: str | None = None,
        grad: Array = None,
        requires_grad: bool | None = None,
    ) -> None:
        self._array = None
        self.array = data
        self.name = name
        differentiable = data is None or data.dtype.kind == "f"
        if requires_grad and not differentiable:
            raise TypeError(f"requires_grad needs floating-point data, got {data.dtype}")
        self.requires_grad = differentiable if requires_grad is None else requires_grad
        self.grad = grad

    @functools.cached_property
    def _array(self) -> Array:
        array, self._deferred = computed(self._deferred), None
        return array

    @property
    def array(self) -> Array:
        """The values; `data` is another name for them."""
        if self._is_lent:  # so what the caller writes changes no later result
            self._array, self._is_lent = self._array.copy(order="K"), False
        self._was_read = True
        return self._array if self.traced is None else self.traced.shown(self._array)

    @array.setter
    def array(self, value: Array) -> None:
        if self.traced is not None or type(value) is not np.ndarray:
            self.traced = getattr(value, "traced", None) if cuda.is_array(value) else None
            value = value if self.traced is None else value.hidden
        if isinstance(value, np.generic):
            value = np.asarray(value)
        if value is not None and not cuda.is_array(value):
            raise TypeError(f"data must be a NumPy or CuPy array, got {type(value).__name__}")
        old, self._array = self._array, plain(value, self._changes_in_place)
        self._exposed = True
        if value is old:  # as after `array -= step`
            self.note_change()
        elif old is not None and (value is None or (old.shape, old.dtype) != (self.shape, self.dtype)):
            self._node = self._grad = None

    data = array

    def note_change(self) -> None:
        """Count a change of the values in place. Only a Parameter keeps that count."""

    @property
    def grad(self) -> Array:
        """The gradient, with the shape, dtype and device of `array`, or None."""
        return self._grad

    @grad.setter
    def grad(self, value: Array) -> None:
        self._grad = None if value is None else self._checked_gradient("grad", value)

    def _checked_gradient(self, name: str, value: Array) -> Array:
        if isinstance(value, np.generic):
            value = np.asarray(value)
        if not cuda.is_array(value):
            raise TypeError(f"{name} must be a NumPy or CuPy array, got {type(value).__name__}")
        value = plain(value, self._changes_in_place)
        array = self._values()
        if value.shape != array.shape:
            raise ValueError(f"{name} must have the variable's shape, {array.shape}, got {value.shape}")
        if value.dtype != array.dtype:
            raise TypeError(f"{name} must have the variable's dtype, {array.dtype}, got {value.dtype}")
        if not type(value) is type(array) is np.ndarray:
            cuda.common_device(name, (array, value))
        return value

    def swap_arrays(self, array: Array, grad: Array) -> None:
        """Replace the array and gradient unchecked, and stay in the graph. The caller restores them."""
        self._array, self._grad = array, grad

    def _values(self) -> Array:
        if self._array is None:
            raise RuntimeError(
                f"{type(self).__name__} {self.name or ''} has no array yet: run the model once, "
                "or give the layer its input size"
            )
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        if self.traced is not None:
            return self.traced.shape()
        held = self._deferred or self._array
        return (self._values() if held is None else held).shape

    @property
    def ndim(self) -> int:
        held = self._deferred or self._array
        return (self._values() if held is None else held).ndim

    @property
    def size(self) -> int:
        return (self._deferred or self._values()).size if self.traced is None else math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        held = self._deferred or self._array
        return (self._values() if held is None else held).dtype

    @property
    def xp(self) -> ModuleType:
        """`numpy` or `cupy`, whichever holds the array."""
        return np if self._deferred else cuda.get_array_module(self._array)

    @property
    def creator(self) -> Any:
        """The Function that computed this variable, or None for a leaf."""
        return None if self._node is None else self._node.creator

    def _graph_node(self) -> graph.VariableNode:
        if self._node is None:
            self._node = graph.VariableNode(self)
        return self._node

    def backward(self, retain_grad: bool = False, *, loss_scale: float | None = None) -> None:
        """Add the gradient of this variable to `grad` of every leaf that it was computed from.

        The pass starts from `self.grad`, or from 1 if that is None and the variable has one element.

        Args:
            retain_grad: Also set `grad` of the variables in between.
            loss_scale: Multiply the starting gradient by this. Optimisers divide it out again.
        """
        backward_pass(self, retain_grad, loss_scale)()

    def _on_its_device(self) -> contextlib.AbstractContextManager[object]:
        return cuda.using_device(cuda.device_of(self._array))

    def _seed(self, name: str, gradient: Array) -> Array:
        if gradient is not None:
            return self._checked_gradient(name, gradient)
        if self.size != 1:
            raise ValueError(f"backward needs a scalar, or {name} set first; got shape {self.shape}")
        return self.xp.ones_like(self._array)

    def cleargrad(self) -> None:
        """Forget the gradient."""
        self._grad = self.grad_loss_scale = None

    def zerograd(self) -> None:
        """Set the gradient to zeros."""
        self.cleargrad()
        if self._array is not None:
            with self._on_its_device():
                self._grad = self.xp.zeros_like(self._array)

    def unchain(self) -> None:
        """Make this variable a leaf."""
        if self._node is not None:
            self._node.creator = None

    def unchain_backward(self) -> None:
        """Make this variable and all that it was computed from leaves, which frees the graph behind it."""
        if self._node is not None:
            graph.unchain(self._node)

    def to_device(self, device: int | str) -> None:
        """Move the array and gradient, in place, to the CPU (-1) or a GPU (0, 1, ...)."""
        self._array, self._grad = cuda.to_device(device, (self._array, self._grad))

    def to_cpu(self) -> None:
        """Move the variable to the CPU, in place."""
        self.to_device(cuda.CPU)

    def to_gpu(self, device: int | str | None = None) -> None:
        """Move the variable to a GPU, by default the current one, in place."""
        self.to_device(cuda.gpu_number(device))

    def item(self) -> float:
        """Return the only element as a Python number."""
        return (self._values() if self._array is None else self.array).item()

    def __getstate__(self) -> dict[str, object]:
        # A copy is a new leaf: sharing the node would send its gradient to the original.
        array = self._array
        return {**self.__dict__, "_array": array, "_node": None}

    def __repr__(self) -> str:
        label = f"variable {self.name}" if self.name else "variable"
        if self._array is None:
            return f"{label}(None)"
        return f"{label}({np.array2string(cuda.to_cpu(self._array), prefix=label + '(')})"

    def __len__(self) -> int:
        return int(self.shape[0]) if self.ndim else len(self._values())


class Parameter(Variable):
    """A variable that a link owns and an optimiser trains.

    Args:
        initializer: An array, a number, or a callable that fills a NumPy array in place; None fills with NaN.
            An array is used as it is if `shape` is None. Otherwise the dtype is float32, unless the callable
            has a `dtype` attribute.
        shape: The shape. If it is None or contains None, the array is made later, by `initialize`.
        name: A label; a link sets it to the attribute's name.

    Attributes:
        update_rule: The optimiser's state for this parameter, or None before `setup`.
        default_dtype: The dtype of an array made by an initializer that names none.
        path: For messages, its path in the model that an optimiser was last set up on.
    """

    path: str | None = None
    update_rule: Any = None
    _bounds: tuple[float, float] | None = None
    default_dtype: DTypeLike = np.float32
    _binary = False
    _changes_in_place = True
    _device = cuda.CPU  # where a lazily shaped array will be made

    def __init__(
        self,
        initializer: InitialValue = None,
        shape: int | Sequence[int | None] | None = None,
        name: str | None = None,
    ) -> None:
        self._changes = [0]  # in a list, which the parameters that share an array share too
        given = cuda.is_array(initializer)
        if not (
            given or initializer is None or callable(initializer) or isinstance(initializer, numbers.Real)
        ):
            raise TypeError(f"initializer must be an array, a number or a callable, got {initializer!r}")
        super().__init__(initializer if given and shape is None else None, name=name)
        self.update_switch = types.SimpleNamespace(on=True)  # shared with every update rule that it gets
        self.initializer = None if self._array is not None else initializer
        self._pattern = None if shape is None else unpacked((shape,))
        if self._pattern is not None and None not in self._pattern:
            self.initialize(self._pattern)

    def note_change(self) -> None:
        """Count a change of the values in place, after which an earlier graph has no backward."""
        self._changes[0] += 1

    @property
    def update_enabled(self) -> bool:
        """Whether optimisers change the parameter. It is `update_rule.enabled`, but exists before `setup`."""
        return self.update_switch.on and (self.update_rule is None or self.update_rule.enabled)

    @update_enabled.setter
    def update_enabled(self, value: bool) -> None:
        self.update_switch.on = bool(value)
        if value and self.update_rule is not None:
            self.update_rule.enabled = True

    @property
    def bounds(self) -> tuple[float, float] | None:
        """None, or (low, high): every optimiser clips the parameter to that range after its update."""
        return self._bounds

    @bounds.setter
    def bounds(self, value: Sequence[float] | None) -> None:
        ends = [n for n in value if isinstance(n, numbers.Real)] if isinstance(value, (tuple, list)) else []
        if value is not None and not (len(ends) == 2 and len(value) == 2 and ends[0] <= ends[1]):
            raise ValueError(f"bounds must be None or two numbers, (low, high), got {value!r}")
        self._bounds = None if value is None else (float(ends[0]), float(ends[1]))

    @property
    def is_binary_weight(self) -> bool:
        """Whether a layer quantises this to one bit, which is what `Bop` and `FlipRatio` look for."""
        return self._binary

    @is_binary_weight.setter
    def is_binary_weight(self, value: bool) -> None:
        self._binary = bool(value)

    @property
    def known_shape(self) -> tuple[Any, ...] | None:
        """The shape; until there is an array, the one given at construction, which may be or hold None."""
        return self._pattern if self._array is None else self._array.shape

    @property
    def device(self) -> int:
        """The number of the GPU that holds the array, or will; -1 for the CPU."""
        return self._device if self._array is None else cuda.device_of(self._array)

    def initial_dtype(self) -> np.dtype:
        """Return the dtype that `initialize` gives the array."""
        dtype = getattr(self.initializer, "dtype", None) if callable(self.initializer) else None
        return np.dtype(dtype if dtype is not None and np.dtype(dtype).kind == "f" else self.default_dtype)

    def initialize(self, shape: int | Sequence[int]) -> None:
        """Make the array. Values are drawn on the host, so a seed gives the same ones on every device."""
        array = np.full(shape, np.nan, self.initial_dtype())
        if callable(self.initializer):
            self.initializer(array)
        elif self.initializer is not None:
            values = cuda.to_cpu(self.initializer) if cuda.is_array(self.initializer) else self.initializer
            try:
                array[...] = values
            except ValueError:
                raise ValueError(
                    f"the initial value must have shape {array.shape}, got {np.shape(values)}"
                ) from None
        self.array = cuda.to_device(self._device, array)
        self.cleargrad()

    def to_device(self, device: int | str) -> None:
        """Move the array, gradient and optimiser state, in place, to the CPU (-1) or a GPU (0, 1, ...)."""
        self._device = cuda.device_number(device)
        super().to_device(self._device)
        if self.update_rule is not None:
            self.update_rule.to_device(self._device)


def as_variable(value: Variable | Array) -> Variable:
    """Return a Variable as it is, and an array as a Variable that needs no gradient."""
    if isinstance(value, Variable):
        return value
    if type(value) is np.ndarray:
        variable = wrap(plain(value))
    elif isinstance(value, np.ndarray):  # perhaps a traced Variable's
        variable = Variable(value, requires_grad=False)
    elif isinstance(value, np.generic):
        variable = wrap(np.asarray(value))
    elif cuda.on_gpu(value):
        variable = wrap(value)
    else:
        raise TypeError(f"expected a Variable or a NumPy or CuPy array, got {type(value).__name__}")
    variable._exposed = True
    return variable


def held_array(x: Variable) -> Array:
    """Return `x.array`, unseen by a tracer: for checks and first values, on which no result depends."""
    return x._array


def deferred_value(x: Variable) -> Deferred | None:
    """Return what stands for the array of x, if nothing has read that yet."""
    return x._deferred


def wrap_deferred(value: Deferred) -> Variable:
    """`wrap` for an array that is computed when it is first read."""
    variable = object.__new__(Variable)
    variable._deferred = value
    variable.requires_grad = False
    return variable


def wrap(array: Array) -> Variable:
    """Make a constant Variable of a checked array that no caller will change. It is quick."""
    variable = object.__new__(Variable)
    variable._array = array
    variable.requires_grad = False
    return variable


def backward_pass(y: Variable, retain_grad: bool, loss_scale: float | None) -> Callable[[], None]:
    """Return a call that does `y.backward`, once, and does not hold y.

    So if nothing else does, each function's arrays are freed as soon as it has run.
    """
    device, last = cuda.device_of(y._array), y._node if retain_grad else None
    with cuda.using_device(device):
        seed = y._seed("grad", y._grad)
        seed = seed if loss_scale is None else seed * y.dtype.type(loss_scale)
    if not y.requires_grad and y._grad is None:
        raise RuntimeError(
            "the loss has no graph, so backward would do nothing: compute it outside no_backprop_mode, "
            "from Variables that require a gradient"
        )
    gradients = graph.backpropagate(
        {y._node: seed} if y._node and y.creator is not None else {}, keep_all=retain_grad
    )
    if y._grad is None and (retain_grad or y.creator is None):
        y._grad, y.grad_loss_scale = seed, loss_scale

    def run() -> None:
        with cuda.using_device(device):
            _accumulate(((n, g) for n, g in gradients if n is not last), seed, loss_scale)

    return run


def grad(
    outputs: Sequence[Variable],
    inputs: Sequence[Variable],
    grad_outputs: Sequence[Variable | Array] | None = None,
) -> list[Variable | None]:
    """Return the gradient of the sum of `outputs` for each of `inputs`, and change no `grad`.

    `grad_outputs` gives the starting gradient of each output; the default is ones. An input that the outputs
    do not depend on gets None. The results are constants: there is no double backward.
    """
    for name, variables in (("outputs", outputs), ("inputs", inputs)):
        if not isinstance(variables, (list, tuple)) or not all(isinstance(v, Variable) for v in variables):
            raise TypeError(f"{name} must be a list or tuple of Variables, got {type(variables).__name__}")
    if grad_outputs is not None and len(grad_outputs) != len(outputs):
        raise ValueError(f"grad_outputs must have {len(outputs)} entries, got {len(grad_outputs)}")
    seeds: dict[graph.VariableNode, Array] = {}
    nodes = [x._graph_node() for x in inputs]
    with cuda.using_device(cuda.common_device("grad", [y.array for y in outputs])):
        for y, g in zip(outputs, grad_outputs or [None] * len(outputs)):
            seed = y.xp.ones_like(y.array) if g is None else y._seed("grad_outputs", as_variable(g).array)
            node = y._graph_node()
            seeds[node] = seeds[node] + seed if node in seeds else seed
        found = dict(graph.backpropagate(seeds, keep=set(nodes)))
    return [as_variable(found[node]) if node in found else None for node in nodes]


def _accumulate(
    gradients: Iterable[tuple[graph.VariableNode, Array]], seed: Array, loss_scale: float | None
) -> None:
    """Store gradients so that no two variables share memory: users and hooks change them in place."""
    owners = {id(retention.owner(seed))}
    for node, gradient in gradients:
        variable = node.variable()
        if variable is None or variable._node is not node:
            continue
        if variable._grad is not None and node.creator is None:
            earlier = variable._grad
            if variable.grad_loss_scale != loss_scale:
                earlier = earlier * ((loss_scale or 1) / (variable.grad_loss_scale or 1))
            gradient = earlier + gradient
        elif id(retention.owner(gradient)) in owners or not _is_writable(gradient):
            gradient = gradient.copy()
        variable._grad = np.asarray(gradient) if isinstance(gradient, np.generic) else gradient
        variable.grad_loss_scale = loss_scale
        owners.add(id(retention.owner(variable._grad)))


def _is_writable(array: Array) -> bool:
    return 0 not in array.strides and (not isinstance(array, np.ndarray) or array.flags.writeable)
