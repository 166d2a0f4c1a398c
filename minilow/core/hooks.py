"""Hooks that watch links and functions as they run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from minilow.core.configuration import using_config
from minilow.cuda import Array, using_device

if TYPE_CHECKING:
    from minilow.core.function import Function
    from minilow.core.link import Link

HookT = TypeVar("HookT", bound="Hook")
Interceptor = Callable[["Function", Sequence[Any]], Any]


class _Entered(threading.local):
    """The hooks of this thread's open `with` blocks, by name, and its interceptor."""

    def __init__(self) -> None:
        self.link_hooks: dict[str, LinkHook] = {}
        self.function_hooks: dict[str, FunctionHook] = {}
        self.interceptor: Interceptor | None = None


entered = _Entered()


@contextlib.contextmanager
def intercepted_by(interceptor: Interceptor | None) -> Iterator[None]:
    """In a `with` block, `interceptor(function, inputs)` stands for each call outside further links."""
    previous, entered.interceptor = entered.interceptor, interceptor
    try:
        yield
    finally:
        entered.interceptor = previous


class Hook:
    """What the two kinds of hook share: a name, and the `with` block."""

    name: str

    def added(self, owner: Link | Function | None) -> None:
        """Called when the hook is added to `owner`, or with None when its `with` block starts."""

    def deleted(self, owner: Link | Function | None) -> None:
        """Called when the hook is taken off `owner`, or with None when its `with` block ends."""

    def _thread_hooks(self) -> dict[str, Any]:
        return entered.link_hooks if isinstance(self, LinkHook) else entered.function_hooks

    def __enter__(self: HookT) -> HookT:
        add_hook(self._thread_hooks(), Hook, self, None, None)
        return self

    def __exit__(self, *details: object) -> None:
        delete_hook(self._thread_hooks(), self.name, None)


def add_hook(
    hooks: dict[str, Any], kind: type[Hook], hook: object, name: str | None, owner: Link | Function | None
) -> None:
    """Put a hook of this `kind` among the `hooks` of `owner`."""
    if not isinstance(hook, kind):
        raise TypeError(f"hook must be a {kind.__name__}, got {hook!r}")
    name = hook.name if name is None else name
    if name in hooks:
        raise KeyError(f"there is a hook named {name} already: give this one another name")
    hook.added(owner)
    hooks[name] = hook


def delete_hook(hooks: dict[str, Any], name: str, owner: Link | Function | None) -> None:
    """Take the hook called `name` from the `hooks` of `owner`."""
    if name not in hooks:
        raise KeyError(f"there is no hook named {name}; there are {list(hooks)}")
    hooks.pop(name).deleted(owner)


@dataclass
class LinkCall:
    """One call of a link, as a LinkHook sees it. `out`, the result, is None until `forward` has run."""

    link: Link
    forward_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any = None


class LinkHook(Hook):
    """Sees the inputs and outputs of links. Override the methods that you need.

    `link.add_hook(hook)` watches one link, and `with hook:` every link that this thread calls in the block.
    Hooks that are active together need different names.
    """

    name = "LinkHook"

    def forward_preprocess(self, args: LinkCall) -> None:
        """Called before a link runs. `args` has the `link`, and the `args` and `kwargs` of its call."""

    def forward_postprocess(self, args: LinkCall) -> None:
        """Called after a link has run. `args` also has the result, `out`."""


def call_link(link: Link, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `forward(*args, **kwargs)`, called on the device of `link`, between the hooks that watch it."""
    hooks = (entered.link_hooks | link.local_link_hooks).values()
    before = LinkCall(link, "forward", args, kwargs)
    with using_device(link._device):
        with using_config("_tracer", None):  # a hook may read what a traced model may not
            for hook in hooks:
                hook.forward_preprocess(before)
        after = LinkCall(link, "forward", args, kwargs, forward(*args, **kwargs))
        with using_config("_tracer", None):
            for hook in hooks:
                hook.forward_postprocess(after)
    return after.out


class FunctionHook(Hook):
    """Sees the arrays that Functions get, forward and backward. Override the methods that you need.

    `function.add_hook(hook)` watches one Function, and `with hook:` every one that this thread runs in the
    block. In backward, `in_data` has None for each input that the Function did not retain.
    """

    name = "FunctionHook"

    def forward_preprocess(self, function: Function, in_data: tuple[Array, ...]) -> None:
        """Called before `function.forward`."""

    def forward_postprocess(self, function: Function, in_data: tuple[Array, ...]) -> None:
        """Called after `function.forward`."""

    def backward_preprocess(
        self, function: Function, in_data: tuple[Array, ...], out_grad: tuple[Array, ...]
    ) -> None:
        """Called before `function.backward`, with the gradients of the outputs."""

    def backward_postprocess(
        self, function: Function, in_data: tuple[Array, ...], out_grad: tuple[Array, ...]
    ) -> None:
        """Called after `function.backward`."""
