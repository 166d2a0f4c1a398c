"""The rule and state of one parameter's update, with its hyperparameters and hooks."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minilow import cuda, serializers
from minilow.core.serializer import Pattern, Serializer
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.optimizers.loss_scaling import unscaled
from minilow.utils import mistakes
from minilow.utils.arguments import choice, real
from minilow.utils.arrays import widen

Shapes = dict[str, Pattern | None]  # of state entries by name, with None for a length that is not known yet
Held = Callable[[str], bool]  # whether the state that is being saved or loaded has an entry of this name
_COPY = "float32_copy"


class Hyperparameter:
    """Settings as attributes. One that is not set here is read from the parent."""

    _parent: Hyperparameter | None = None
    _numbers: frozenset[str] = frozenset()  # the names whose values are checked
    _closed = False  # whether a new name is taken for a misspelling

    def __init__(self, parent: Hyperparameter | None = None) -> None:
        vars(self)["_parent"] = parent

    def _declare(self, numbers: dict[str, float], closed: bool = False) -> None:
        if taken := numbers.keys() & self.get_dict().keys() - self._numbers:
            raise ValueError(f"the inner optimiser must not have a hyperparameter called {min(taken)}")
        vars(self).update({name: _checked(name, value) for name, value in numbers.items()})
        vars(self).update(_numbers=self._numbers | set(numbers), _closed=self._closed or closed)

    def get_dict(self) -> dict[str, Any]:
        """Return all values by name."""
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return own if self._parent is None else self._parent.get_dict() | own

    def _values(self) -> dict[str, Any]:
        """Like `get_dict`, with private entries too. It is quicker than reading inherited attributes."""
        return vars(self) if self._parent is None else self._parent._values() | vars(self)

    def __getattr__(self, name: str) -> Any:
        if self._parent is None or name.startswith("_"):
            raise self._unknown(name)
        return getattr(self._parent, name)

    def __setattr__(self, name: str, value: object) -> None:
        root = self._parent or self
        if root._closed and name not in self.get_dict():
            raise self._unknown(name)
        vars(self)[name] = _checked(name, value) if name in root._numbers else value

    def _unknown(self, name: str) -> AttributeError:
        return AttributeError(f"{name!r} is not among the hyperparameters: {', '.join(self.get_dict())}")

    def __repr__(self) -> str:
        return f"Hyperparameter({', '.join(f'{name}={value}' for name, value in self.get_dict().items())})"


def _checked(name: str, given: object) -> float:
    value = real(name, given, 0, 1 if name == "gamma" else None)
    if name in ("beta1", "beta2") and value >= 1:
        raise ValueError(f"{name} must be below 1, got {value}")
    return value


class UpdateHooks:
    """Named functions that run before ('pre') or after ('post') an update, in the order of their adding."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[str, Callable[..., None]]] = {}

    def add(self, hook: Callable[..., None], name: str | None, timing: str) -> None:
        if not callable(hook) or isinstance(hook, type):
            raise TypeError(f"hook must be a function or a callable object, got {hook!r}")
        if choice("timing", timing, ("auto", "pre", "post")) == "auto":
            timing = choice("hook.timing", getattr(hook, "timing", "pre"), ("pre", "post"))
        name = name or getattr(hook, "name", None) or str(getattr(hook, "__name__", type(hook).__name__))
        if name in self.by_name:
            raise KeyError(f"there is a hook named {name} already: give this one another name")
        self.by_name[name] = (timing, hook)

    def remove(self, name: str) -> None:
        if name not in self.by_name:
            raise KeyError(f"there is no hook named {name}; there are {list(self.by_name)}")
        del self.by_name[name]

    def at(self, timing: str) -> list[Callable[..., None]]:
        return [hook for when, hook in self.by_name.values() if when == timing]


class UpdateRule:
    """How one parameter is updated, and what is remembered for it: its `update_rule`.

    A subclass defines `update_core`, or its `_cpu` and `_gpu` forms, and `init_state` if it has state.
    They see a float16 parameter as float32: the rule keeps such a copy, so that small steps add up.

    Args:
        parent_hyperparam: The optimiser's `hyperparam`.

    Attributes:
        enabled: The parameter is updated only while this is true. `Link.disable_update` sets it too.
        hyperparam: Values set here replace the optimiser's, for this parameter alone.
        state: Arrays and numbers by name. They are saved, and moved with the parameter.
        t: The number of updates that this parameter has had, the current one included.
    """

    _applies_bounds = False  # whether `update_core` clips, in the same pass

    def __init__(self, parent_hyperparam: Hyperparameter | None = None) -> None:
        self._enabled = True
        self._switch = types.SimpleNamespace(on=True)  # becomes the parameter's `update_switch`
        self._float32: Array = None
        self.hyperparam = Hyperparameter(parent_hyperparam)
        self.state: dict[str, Any] = {}
        self.t = 0
        self._hooks = UpdateHooks()
        self._started = False
        self._owned = False  # by an optimiser
        self._made: tuple[str, ...] = ()  # the entries that this rule has put into `state`
        self._saved_shapes: Shapes | None = None  # from the optimiser, which knows the parameter

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self) and vars(self).get("_owned") and name in self.hyperparam.get_dict():
            mistakes.warn(f"setting {name} on an update rule has no effect: set its hyperparam.{name}")
        super().__setattr__(name, value)

    @property
    def enabled(self) -> bool:
        return self._enabled and self._switch.on

    @enabled.setter
    def enabled(self, value: bool) -> None:
        # Switching off concerns this rule alone: as in Chainer, another optimiser's starts enabled.
        self._enabled = bool(value)
        if value and "_switch" in vars(self):
            self._switch.on = True

    def init_state(self, param: Parameter) -> None:
        """Give every entry of `state` its first value. By default there are none.

        Saving and loading also call it, on a copy of the rule, to learn the entries' names and shapes.
        """

    def update_core(self, param: Parameter) -> None:
        """Change `param.array`, given `param.grad`. It is clipped to `param.bounds` afterwards."""
        (self.update_core_gpu if cuda.on_gpu(param.array) else self.update_core_cpu)(param)

    def update_core_cpu(self, param: Parameter) -> None:
        """`update_core` for NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define update_core or update_core_cpu")

    def update_core_gpu(self, param: Parameter) -> None:
        """`update_core` for CuPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define update_core or update_core_gpu")

    def update(self, param: Parameter) -> None:
        """Take one step without an optimiser, hooks included. An optimiser calls `update_core`, not this."""
        self._switch = param.update_switch
        if self.enabled:
            with cuda.using_device(param.device), self._in_float32(param), unscaled([param]):
                self._call_hooks("pre", param)
                self.t += 1
                param.note_change()
                self._step(param)
                self._call_hooks("post", param)

    def add_hook(self, hook: Callable[..., None], name: str | None = None, timing: str = "auto") -> None:
        """Call `hook(rule, param)` at every update of this parameter."""
        self._hooks.add(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        """Remove the hook called `name`."""
        self._hooks.remove(name)

    def to_device(self, device: int) -> None:
        """Move the state to the CPU (-1) or a GPU."""
        self.state |= {name: cuda.to_device(device, x) for name, x in self.state.items() if cuda.is_array(x)}
        if self._float32 is not None:
            self._float32 = cuda.to_device(device, self._float32)

    def serialize(self, serializer: Serializer) -> None:
        """Save or load `t` and `state`."""
        self.t = serializers.serialize_count(serializer, "t", self.t)
        shapes = dict.fromkeys(self.state) if self._saved_shapes is None else self._saved_shapes
        for name, shape in shapes.items():
            held = self.state.get(name) if serializers.is_saving(serializer) else None
            loaded = serializer(name, held, shape=shape)
            if serializers.is_loading(serializer):
                self._started = False
                if loaded is not None:
                    self.state[name] = np.array(loaded, order="C")
                elif self.t == 0 or serializers.is_stored(serializer, name):
                    self.state.pop(name, None)
        if self._saved_shapes is None:  # otherwise the optimiser does it, whatever a subclass overrides
            self._serialize_copy(serializer, None)

    def _serialize_copy(self, serializer: Serializer, shape: Pattern | None) -> None:
        if serializers.is_saving(serializer):
            if self._float32 is not None:
                serializer(_COPY, self._float32)
        elif serializers.is_stored(serializer, "t"):
            loaded = None
            if serializers.is_stored(serializer, _COPY):
                loaded = serializer(_COPY, None, shape=shape)
            if serializers.is_loading(serializer):
                self._float32 = None if loaded is None else np.array(loaded, np.float32, order="C")

    @contextlib.contextmanager
    def _in_float32(self, param: Parameter) -> Iterator[None]:
        """For the block, give a float16 parameter its float32 copy and gradient; then round them back."""
        array = param.array
        grad = param.grad
        if array is None or array.dtype != np.float16:
            yield
            return
        values = widen(array)
        if self._float32 is not None and self._float32.shape == array.shape:
            # An element that its copy no longer rounds to was loaded or edited meanwhile.
            kept = cuda.to_device(param.device, self._float32)
            values = param.xp.where(kept.astype(np.float16) == array, kept, values)
        param.swap_arrays(values, None if grad is None else widen(grad))
        try:
            yield
        finally:
            self._float32 = array[...] = param.array
            param.swap_arrays(array, None if param.grad is None else param.grad.astype(np.float16))

    def _call_hooks(self, timing: str, param: Parameter) -> None:
        for hook in self._hooks.at(timing):
            hook(self, param)

    def _step(self, param: Parameter) -> None:
        if not self._started:
            self._start(param)
        count = len(self.state)
        self.update_core(param)
        if len(self.state) > count:
            self._made += tuple(self.state)[count:]
        if not self._applies_bounds:
            apply_bounds(param)

    def _start(self, param: Parameter) -> None:
        """Run `init_state`, and keep the entries that were there before, such as loaded ones."""
        before = dict(self.state)
        self.init_state(param)
        self._made += tuple(self.state)[len(before) :]
        for name, value in before.items():
            fresh: Array = self.state.get(name)
            if cuda.is_array(value) and isinstance(fresh, (int, float)):
                value = value.item()  # a file holds only arrays
            elif cuda.is_array(value) and cuda.is_array(fresh) and fresh.dtype.kind == "f":
                value = value.astype(np.promote_types(value.dtype, fresh.dtype), copy=False)
            self.state[name] = value
        self._started = True

    def _state_shapes(self, param: Parameter) -> Shapes:
        """Return the entries that a file holds for `param`, found by starting a copy of this rule."""
        shape = param.known_shape
        trial = tuple(2 if n is None else n for n in ((None,) if shape is None else shape))
        twin = copy.copy(self)
        stand_in = copy.copy(param)
        stand_in.swap_arrays(*[np.zeros(trial, np.float32)] * 2)
        twin.state = {}
        twin.init_state(stand_in)
        alike = {name: shape for name, value in twin.state.items() if np.shape(value) == trial}
        return dict.fromkeys([*twin.state, *self._made]) | alike

    def _array(self, name: str, param: Parameter) -> Array:
        """Return a C-contiguous state array, zeros at first; float32 for a float16 parameter."""
        p = param.array
        dtype = p.dtype if p.itemsize > 2 else np.dtype(np.float32)
        array = self.state.get(name)
        if array is None:
            array = self.state[name] = param.xp.zeros(p.shape, dtype)
        elif array.shape != p.shape:
            raise ValueError(
                f"the optimiser's state for {param.name} has shape {array.shape}, but the parameter has "
                f"{p.shape}: call setup again"
            )
        elif array.dtype != dtype:
            array = self.state[name] = array.astype(dtype)
        return array


def apply_bounds(param: Parameter) -> None:
    """Clip `param` to its bounds, in place; NaN stays NaN."""
    if param.bounds is not None:
        param.xp.clip(param.array, *param.bounds, out=param.array)
