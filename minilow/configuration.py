"""Modes of the current thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from minilow.utils.arguments import choice

_OPTIONS: dict[str, tuple[Any, ...]] = {
    "train": (True, False),
    "enable_backprop": (True, False),
    "use_cudnn": ("auto", "always", "never", True, False),
}


class Configuration(threading.local):
    """Modes of the current thread; a new thread starts from the defaults.

    Attributes:
        train: Batch statistics, dropout and stochastic rounding apply while this is true.
        enable_backprop: Functions record the graph while this is true.
        use_cudnn: 'never' or False keeps GPU convolutions off cuDNN.
    """

    train: bool = True
    enable_backprop: bool = True
    use_cudnn: str | bool = "auto"
    # Called with (function, input variables, output variables) after every forward.
    _tracer: Callable[..., None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_tracer":
            choice(name, value, _OPTIONS[choice("name", name, _OPTIONS)])
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={getattr(self, name)!r}' for name in _OPTIONS)})"


config = Configuration()


@contextlib.contextmanager
def using_config(name: str, value: Any) -> Iterator[None]:
    """Set `config.<name>` in this thread for the length of a `with` block."""
    previous = getattr(config, name, None)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, previous)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Record no graph, and so keep no arrays for backward, inside a `with` block."""
    return using_config("enable_backprop", False)
