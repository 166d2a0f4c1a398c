"""The course of one update: the base classes of optimisers, and of wrappers around them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from minilow import serializers
from minilow.core.link import Link, saved_params, structure_version
from minilow.core.serializer import Serializer
from minilow.core.unregistered import check_children, live_optimizers
from minilow.core.variable import Parameter, Variable, backward_pass
from minilow.cuda import using_device
from minilow.optimizers.group import Group
from minilow.optimizers.loss_scaling import LossScaler, unscaled
from minilow.optimizers.update_rule import Held, Hyperparameter, Shapes, UpdateHooks, UpdateRule
from minilow.utils import mistakes
from minilow.utils.arguments import integer, real

OptimizerT = TypeVar("OptimizerT", bound="GradientMethod")
WrapperT = TypeVar("WrapperT", bound="Wrapper")
_USUAL_SETTINGS = ("lr", "alpha", "learning_rate", "momentum", "weight_decay", "epsilon")


class Shared:
    """What an optimiser and all wrappers around it have in common, so that any of them can be addressed."""

    def __init__(self) -> None:
        self.target: Link | None = None
        self.t = 0
        self.epoch = 0
        self.checked_version: int | None = None  # of the links, when an update last checked them
        self.hyperparam = Hyperparameter()
        self.rules: dict[Parameter, UpdateRule] = {}
        self.hooks = UpdateHooks()
        self.scaler = LossScaler()
        self.group = Group()
        self.wrapper: GradientMethod | None = None  # the outermost one whose method is running


def _shared(name: str) -> Any:
    return property(
        lambda self: getattr(self._shared, name), lambda self, value: setattr(self._shared, name, value)
    )


class GradientMethod:
    """The base class of optimisers. A subclass defines `create_update_rule`.

    Clipping to `Parameter.bounds`, hooks, loss scaling, saving and data-parallel training then all work.
    Whatever is set on `hyperparam` is also an attribute of the optimiser, and may be changed at any time.

    Args:
        hyperparameters: A shorter way to define them. These must stay non-negative numbers, and setting any
            other name on `hyperparam` then raises.

    Attributes:
        target: The link given to `setup`.
        t: The number of calls of `update`.
        epoch: The number of calls of `new_epoch`.
        hyperparam: The hyperparameters, as attributes.
        process_group: The processes that train the model together.
    """

    target = _shared("target")
    t = _shared("t")
    epoch = _shared("epoch")
    hyperparam = _shared("hyperparam")
    process_group = _shared("group")

    def __init__(self, **hyperparameters: float) -> None:
        self._shared = Shared()
        self.hyperparam._declare(hyperparameters, closed=bool(hyperparameters))

    def create_update_rule(self) -> UpdateRule:
        """Return a new rule for one parameter, made with `self.hyperparam`."""
        raise NotImplementedError(f"{type(self).__name__} must define create_update_rule")

    def __getattr__(self, name: str) -> Any:
        if "_shared" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        return getattr(self.hyperparam, name)

    def __setattr__(self, name: str, value: object) -> None:
        if "_shared" in vars(self) and name in vars(self.hyperparam):
            setattr(self.hyperparam, name, value)
        else:
            if name[0] != "_" and self._has_all_attributes() and not hasattr(self, name):
                mistakes.warn_of_unknown(self, name, self.hyperparam.get_dict(), _USUAL_SETTINGS)
            super().__setattr__(name, value)

    def _has_all_attributes(self) -> bool:
        """Until `setup`, a user's subclass may still be making its own."""
        return "_shared" in vars(self) and (mistakes.is_built_in(self) or self.target is not None)

    def setup(self: OptimizerT, link: Link) -> OptimizerT:
        """Start afresh on the parameters of `link`, present and future; return the optimiser."""
        if not isinstance(link, Link):
            raise TypeError(f"link must be a Link, got {type(link).__name__}")
        check_children(link)
        if next(link.params(), None) is None:
            raise ValueError(f"link must have parameters to train; this {type(link).__name__} has none")
        (self._shared.wrapper or self)._check_target(link)
        self.target = link
        self.t = 0
        self.epoch = 0
        self._shared.rules = {}
        self._shared.checked_version = None
        live_optimizers.add(self._shared)
        for path, param in link.namedparams():
            param.path = path
            self._rule(param)
        self._shared.group.start(link)
        return self

    def update(self, lossfun: Callable[..., Variable] | None = None, *args: object, **kwds: object) -> None:
        """Take one step, along the gradient of `lossfun(*args, **kwds)` or else the gradients already there.

        A gradient of None counts as zeros. A parameter with no array yet is passed over, and so is one with
        no gradient that requires none. A loss without a graph, as under `no_backprop_mode`, raises.
        """
        shared = self._shared
        target = target_of(self)
        outer = shared.wrapper or self
        if lossfun is not None:
            if not callable(lossfun):
                raise TypeError(f"lossfun must be a function or a link, got {type(lossfun).__name__}")
            loss = lossfun(*args, **kwds)
            if not isinstance(loss, Variable):
                raise TypeError(f"lossfun must return a Variable, got {type(loss).__name__}")
            target.cleargrads()
            backward = backward_pass(loss, False, shared.scaler.scale)
            del loss  # so that the gradients can take the place of the activations
            shared.scaler.backward(backward)
        if shared.checked_version != structure_version():  # now the gradients show what the model uses
            live_optimizers.add(shared)  # a copy of an optimiser has had no `setup`
            check_children(target)
            shared.checked_version = structure_version()
        # A chain of links that were moved beforehand does not know their device.
        device = target.device if target.device >= 0 else next(iter(shared.rules), target).device
        with using_device(device), shared.group.step(target):
            present = [param for param in target.params() if param.array is not None]
            params = [p for p in present if self._rule(p).enabled and outer._updates(p)]
            for param in params:
                if param.grad is None:
                    param.zerograd()
            if not shared.scaler.accepts(params):
                shared.t += 1
                return
            with unscaled(present):
                self._call_hooks("pre", params)
                shared.t += 1
                for param in params:
                    rule = param.update_rule
                    rule.t += 1
                    param.note_change()
                    if param.dtype == np.float16:
                        with rule._in_float32(param):
                            outer._step(param, rule)
                    else:
                        outer._step(param, rule)
                self._call_hooks("post", params)

    def _call_hooks(self, timing: str, params: list[Parameter]) -> None:
        for hook in self._shared.hooks.at(timing):
            if getattr(hook, "call_for_each_param", False):
                for param in params:
                    hook(param.update_rule, param)
            else:
                hook(self._shared.wrapper or self)
        for param in params:
            if param.update_rule._hooks.by_name:
                param.update_rule._call_hooks(timing, param)

    def add_hook(self, hook: Callable[..., None], name: str | None = None, timing: str = "auto") -> None:
        """Call `hook(optimizer)` at every step; `hook(rule, param)` if `hook.call_for_each_param` is true.

        `timing` is 'pre' (on the unscaled gradients), 'post', or 'auto': `hook.timing`, else 'pre'.
        """
        self._shared.hooks.add(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        """Remove the hook called `name`."""
        self._shared.hooks.remove(name)

    def new_epoch(self) -> None:
        """Add one to `epoch`."""
        self.epoch += 1

    def use_fp32_update(self, flag: bool = True) -> None:
        """Do nothing: a float16 parameter is always updated through a float32 copy. False raises."""
        if not flag:
            raise ValueError("flag must be true: float16 parameters are always updated in float32")

    def loss_scaling(self, interval: int = 1000, scale: float | None = None) -> None:
        """Multiply the loss by a factor for backward, and divide the gradients by it before hooks and update.

        With `scale`, the factor is fixed. Otherwise it is a power of two from 1 to 32768: it starts at 1 and
        doubles at every step until a gradient is infinite or NaN. Such a step is skipped and halves it, and
        from then on it doubles after `interval` good steps in a row. That reads one scalar per step.
        """
        interval = integer("interval", interval, 1)
        if scale is not None and real("scale", scale) <= 0:
            raise ValueError(f"scale must be positive, got {scale}")
        self._shared.scaler = LossScaler(1.0, interval) if scale is None else LossScaler(float(scale))

    @property
    def loss_scale(self) -> float | None:
        """The factor for the next `loss.backward(loss_scale=...)`, or None without loss scaling."""
        return self._shared.scaler.scale

    def serialize(self, serializer: Serializer) -> None:
        """Save or load step counts, per-parameter state, the loss scale and the state of `minilow.random`."""
        target = target_of(self)
        self.t = serializers.serialize_count(serializer, "t", self.t)
        self.epoch = serializers.serialize_count(serializer, "epoch", self.epoch)
        self._shared.scaler.serialize(serializer["loss_scaling"])
        self._shared.group.serialize(serializer)
        for path, param in saved_params(target, serializer):
            self._serialize_rule(serializer[path], param)

    def _serialize_rule(self, serializer: Serializer, param: Parameter) -> None:
        rule = self._rule(param)
        outer = self._shared.wrapper or self
        shapes = present = outer._state_shapes(param, rule, rule.state.__contains__)
        if not serializers.is_saving(serializer) and serializers.is_stored(serializer, "t"):
            shapes = outer._state_shapes(param, rule, functools.partial(serializers.is_stored, serializer))
        rule._saved_shapes = shapes
        rule.serialize(serializer)
        rule._serialize_copy(serializer, param.known_shape)
        if serializers.is_loading(serializer):
            for name in present.keys() - shapes.keys():
                rule.state.pop(name, None)
            rule.to_device(param.device)

    def _rule(self, param: Parameter) -> UpdateRule:
        rule = self._shared.rules.get(param)
        if rule is None:
            rule = self._adopted(param, self.create_update_rule(), "create_update_rule must return")
        elif param.update_rule and not getattr(param.update_rule, "_owned", False):  # the user assigned it
            rule = self._adopted(param, param.update_rule, "update_rule must be")
        if param.update_rule is not rule:  # it is new, or another optimiser has had the parameter meanwhile
            rule.to_device(param.device)
            param.update_rule = rule
        return rule

    def _adopted(self, param: Parameter, rule: object, demand: str) -> UpdateRule:
        if not isinstance(rule, UpdateRule) or "_hooks" not in vars(rule):
            raise TypeError(f"{demand} an UpdateRule whose __init__ calls super().__init__, got {rule!r}")
        if type(rule).update is not UpdateRule.update:
            mistakes.warn(f"an optimiser never calls {type(rule).__name__}.update: override update_core")
        self._shared.rules[param] = rule
        rule._switch = param.update_switch
        rule._owned = True
        return rule

    # A wrapper changes the next four.

    def _check_target(self, link: Link) -> None:
        """Raise if this optimiser cannot train `link`."""

    def _updates(self, param: Parameter) -> bool:
        """Return whether this step treats `param`."""
        return param.requires_grad or param.grad is not None

    def _state_shapes(self, param: Parameter, rule: UpdateRule, held: Held) -> Shapes:
        """Return the entries of `rule.state` that are saved; `held` tells which optional ones there are."""
        return rule._state_shapes(param)

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        """Update `param.array` from `param.grad`, and apply the bounds."""
        rule._step(param)


def target_of(optimizer: GradientMethod) -> Link:
    """Return the model of an optimiser, which must have been set up."""
    if optimizer.target is None:
        raise RuntimeError(f"{type(optimizer).__name__} has no model yet: call setup(model) first")
    return optimizer.target


class Wrapper(GradientMethod):
    """An optimiser around another, whose model, hyperparameters, hooks, loss scale and rules it shares.

    A subclass overrides what it changes; wrappers nest in any order.
    """

    def __init__(self, argument: str, inner: GradientMethod, **hyperparameters: float) -> None:
        if not isinstance(inner, GradientMethod):
            raise TypeError(f"{argument} must be an optimiser, such as Adam(), got {inner!r}")
        self._inner = inner
        self._shared = inner._shared
        if self.target is not None:
            self._check_target(self.target)
        self.hyperparam._declare(hyperparameters)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and hasattr(self._inner, name):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def _around(self, method: Callable[..., object], /, *args: object, **kwds: object) -> None:
        """Run a method of the inner optimiser, which may be a user's own, with this wrapper's changes."""
        previous = self._shared.wrapper
        self._shared.wrapper = previous or self
        try:
            method(*args, **kwds)
        finally:
            self._shared.wrapper = previous

    def setup(self: WrapperT, link: Link) -> WrapperT:
        self._around(self._inner.setup, link)
        return self

    def update(self, lossfun: Callable[..., Variable] | None = None, *args: object, **kwds: object) -> None:
        self._around(self._inner.update, lossfun, *args, **kwds)

    def serialize(self, serializer: Serializer) -> None:
        self._around(self._inner.serialize, serializer)

    def create_update_rule(self) -> UpdateRule:
        return self._inner.create_update_rule()

    def _check_target(self, link: Link) -> None:
        self._inner._check_target(link)

    def _updates(self, param: Parameter) -> bool:
        return self._inner._updates(param)

    def _state_shapes(self, param: Parameter, rule: UpdateRule, held: Held) -> Shapes:
        return self._inner._state_shapes(param, rule, held)

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        self._inner._step(param, rule)
