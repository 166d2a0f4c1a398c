"""Hyperparameters, hooks and the state that an optimiser keeps for each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from minilow import cuda, serializers
from minilow.cuda import Array
from minilow.link import Serializer
from minilow.utils.arguments import choice, real
from minilow.variable import Parameter


class Hyperparameter:
    """Checked numbers, as attributes. One that is not set here is read from the parent."""

    _parent: Hyperparameter | None = None

    def __init__(self, parent: Hyperparameter | None = None) -> None:
        vars(self)["_parent"] = parent

    def _define(self, **values: float) -> None:
        vars(self).update({name: _checked(name, value) for name, value in values.items()})

    def get_dict(self) -> dict[str, float]:
        """Return all values by name."""
        own = {name: value for name, value in vars(self).items() if name != "_parent"}
        return own if self._parent is None else {**self._parent.get_dict(), **own}

    def __getattr__(self, name: str) -> float:
        if self._parent is None or name.startswith("_"):
            raise self._unknown(name)
        return getattr(self._parent, name)

    def __setattr__(self, name: str, value: float) -> None:
        if name not in self.get_dict():
            raise self._unknown(name)
        self._define(**{name: value})

    def _unknown(self, name: str) -> AttributeError:
        return AttributeError(f"{name!r} is not among the hyperparameters: {', '.join(self.get_dict())}")

    def __repr__(self) -> str:
        return f"Hyperparameter({', '.join(f'{name}={value}' for name, value in self.get_dict().items())})"


def _checked(name: str, value: float) -> float:
    value = real(name, value, 0, 1 if name == "gamma" else None)
    if name in ("beta1", "beta2") and value >= 1:
        raise ValueError(f"{name} must be below 1, got {value}")
    return value


class Hooks:
    """Named functions that run before ('pre') or after ('post') an update, in the order of their adding."""

    def __init__(self) -> None:
        self._hooks: dict[str, tuple[str, Callable[..., None]]] = {}

    def add(self, hook: Callable[..., None], name: str | None, timing: str) -> None:
        if not callable(hook) or isinstance(hook, type):
            raise TypeError(f"hook must be a function or a callable object, got {hook!r}")
        if choice("timing", timing, ("auto", "pre", "post")) == "auto":
            timing = choice("hook.timing", getattr(hook, "timing", "pre"), ("pre", "post"))
        name = name or getattr(hook, "name", None) or str(getattr(hook, "__name__", type(hook).__name__))
        if name in self._hooks:
            raise KeyError(f"there is a hook named {name} already: give this one another name")
        self._hooks[name] = (timing, hook)

    def remove(self, name: str) -> None:
        if name not in self._hooks:
            raise KeyError(f"there is no hook named {name}; there are {list(self._hooks)}")
        del self._hooks[name]

    def at(self, timing: str) -> list[Callable[..., None]]:
        return [hook for when, hook in self._hooks.values() if when == timing]


class UpdateRule:
    """What an optimiser keeps for one parameter: its `update_rule`.

    Attributes:
        enabled: The parameter is updated only while this is true.
        hyperparam: Values set here replace the optimiser's, for this parameter alone.
        state: Arrays with the parameter's shape, by name, made at their first use.
        t: The number of updates that this parameter has had.
    """

    def __init__(self, hyperparam: Hyperparameter) -> None:
        self.enabled = True
        self.hyperparam = Hyperparameter(hyperparam)
        self.state: dict[str, Array] = {}
        self.t = 0
        self._hooks = Hooks()

    def add_hook(self, hook: Callable[..., None], name: str | None = None, timing: str = "auto") -> None:
        """Call `hook(rule, param)` at every update of this parameter."""
        self._hooks.add(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        """Remove the hook called `name`."""
        self._hooks.remove(name)

    def to_device(self, device: int) -> None:
        """Move the state to the CPU (-1) or a GPU."""
        self.state = {name: cuda.to_device(device, array) for name, array in self.state.items()}

    def _array(self, name: str, param: Parameter) -> Array:
        """Return a C-contiguous state array, zeros at first; float32 for a float16 parameter."""
        p = param.array
        dtype = np.promote_types(p.dtype, np.float32)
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

    def _serialize(self, serializer: Serializer, param: Parameter, names: Iterable[str]) -> None:
        self.t = serializer("t", self.t)
        shape = param._pattern if param.array is None else param.shape
        device = param._device if param.array is None else cuda.device_of(param.array)
        for name in names:
            held = self.state.get(name) if serializers.is_saving(serializer) else None
            loaded = serializer(name, held, shape=shape)
            if serializers.is_loading(serializer) and loaded is not None:
                self.state[name] = cuda.to_device(device, np.array(loaded, order="C"))
            elif serializers.is_loading(serializer) and self.t == 0:
                self.state.pop(name, None)
