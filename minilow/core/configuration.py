"""Modes, such as training and evaluation."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from minilow.utils.arguments import choice

# The values of each mode, with its default first.
_OPTIONS: dict[str, tuple[object, ...]] = {
    "train": (True, False),
    "enable_backprop": (True, False),
    "use_cudnn": ("auto", "always", "never", True, False),
}


class Configuration(threading.local):
    """The modes. What the main thread assigns is the default of every thread.

    An assignment in another thread or inside `using_config` holds for that thread alone.

    Attributes:
        train: Batch statistics, dropout and stochastic rounding apply while this is true.
        enable_backprop: Functions record the graph while this is true.
        use_cudnn: 'never' or False keeps GPU convolutions off cuDNN.
    """

    train: bool = True
    enable_backprop: bool = True
    use_cudnn: str | bool = "auto"
    # Called with (function, input variables, output variables) after every forward.
    _tracer: Any = None

    def __setattr__(self, name: str, value: object) -> None:
        _check(name, value)
        is_main = threading.current_thread() is threading.main_thread()
        if name in vars(self) or name not in _OPTIONS or not is_main:
            vars(self)[name] = value
        else:
            setattr(Configuration, name, value)  # which a thread reads where it has no value of its own

    def __delattr__(self, name: str) -> None:
        """Undo an assignment, as a test's patch does."""
        if name in vars(self):
            del vars(self)[name]
        else:
            setattr(self, name, _OPTIONS[choice("name", name, _OPTIONS)][0])

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={getattr(self, name)!r}' for name in _OPTIONS)})"


config = Configuration()


def _check(name: str, value: object) -> None:
    if name != "_tracer":
        choice(name, value, _OPTIONS[choice("name", name, _OPTIONS)])


@contextlib.contextmanager
def using_config(name: str, value: object) -> Iterator[None]:
    """Set `config.<name>` in this thread for the length of a `with` block."""
    _check(name, value)
    own = vars(config)  # of this thread
    had_own = name in own
    previous = own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had_own:
            own[name] = previous
        else:
            own.pop(name, None)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Record no graph, and so keep no arrays for backward, inside a `with` block."""
    return using_config("enable_backprop", False)
