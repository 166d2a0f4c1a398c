"""How a model hands values, such as its loss, to whoever is training or evaluating it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

from minilow.core.link import Link
from minilow.core.variable import Variable, held_array, wrap

__all__ = ["report"]


class _Listener(threading.local):
    observation: dict[str, object] | None = None
    names: Mapping[int, str] = {}


_listener = _Listener()


def report(values: Mapping[str, object], observer: Link | None = None) -> None:
    """Add `values` to the observation of the running trainer or evaluator; outside one, do nothing.

    The name of `observer`, a link of the model, goes before each key: `report({'loss': loss}, self)` in the
    top link gives 'main/loss'. A Variable is kept without its graph.
    """
    observation = _listener.observation
    if observation is None:
        return
    if observer is not None and id(observer) not in _listener.names:
        raise KeyError(f"observer must be a link of the model in use, got {type(observer).__name__}")
    prefix = "" if observer is None else f"{_listener.names[id(observer)]}/"
    for key, value in values.items():
        if isinstance(value, Variable):
            count = value.label_count
            value = wrap(held_array(value))
            value.label_count = count
        observation[prefix + key] = value


def observer_names(targets: Mapping[str, Link], prefix: str = "") -> dict[int, str]:
    """Name every link in and below `targets`, by its id."""
    return {
        id(link): f"{prefix}{name}{path}".rstrip("/")
        for name, target in targets.items()
        for path, link in target.namedlinks()
    }


@contextlib.contextmanager
def listening(names: Mapping[int, str]) -> Iterator[dict[str, object]]:
    """Yield a dict that collects what this thread reports inside the block."""
    previous = _listener.observation, _listener.names
    observation: dict[str, object] = {}
    _listener.observation = observation
    _listener.names = names
    try:
        yield observation
    finally:
        _listener.observation, _listener.names = previous
