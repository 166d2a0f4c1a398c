"""The interface through which links, optimisers and trainers save and load their state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from minilow.core.link import Link

Pattern = tuple[int | None, ...]  # a shape, with None for a length that is free


class Serializer(Protocol):
    """What `serialize` methods are given. The same method saves, checks a file and loads it."""

    chainer_order: bool  # whether the file numbers the links of a Sequential as Chainer does

    def __getitem__(self, key: str) -> Serializer:
        """Return the serializer of a child."""

    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        """Save `value`, or load it (an array in place), and return what the caller should now hold.

        If `value` is None, a load returns a NumPy array, or None again if None was saved; `shape`, with None
        for a free axis, says what would fit. A value that equals `default` is left out of the file.
        """

    def note_link(self, link: Link) -> None:
        """Say that the entries here are those of `link`, before any of them is saved or loaded."""


class Serializable(Protocol):
    """What can be saved, such as a link, an optimiser, an iterator or a trainer."""

    def serialize(self, serializer: Serializer) -> None: ...


def is_loading(serializer: Serializer) -> bool:
    """Return whether `serializer` loads; otherwise the object must stay as it is.

    While it loads, `serialize` may raise for a value that it cannot use: the whole load is then undone.
    """
    return getattr(serializer, "loads", False)
