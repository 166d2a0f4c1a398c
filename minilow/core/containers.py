"""Links that are made of other links."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minilow.core.link import Link, note_structure_change
from minilow.core.serializer import Serializer

Layer = Callable[..., Any]  # a link or, in a Sequential, a function


class Chain(Link):
    """A link made of named links, given as keywords or assigned as attributes."""

    def __init__(self, **links: Link) -> None:
        for name, link in links.items():
            self.add_link(name, link)

    def add_link(self, name: str, link: Link) -> None:
        """Register `link` as attribute `name`."""
        if not isinstance(link, Link):
            raise TypeError(f"{name} must be a Link, got {type(link).__name__}")
        setattr(self, name, link)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class ChainList(Link):
    """A link made of a list of links, whose names are their positions."""

    def __init__(self, *links: Layer) -> None:
        self._items: list[Any] = []
        self.extend(links)

    def _check(self, item: object) -> None:
        if not isinstance(item, Link):
            raise TypeError(f"link must be a Link, got {type(item).__name__}")

    def _numbered(self) -> list[tuple[str, Link]]:
        # Only links are counted, as in Chainer.
        return [(str(i), link) for i, link in enumerate(x for x in self._items if isinstance(x, Link))]

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return (self._numbered() if kind is Link else []) + super()._members(kind)

    def _replace(self, items: list[Layer]) -> None:
        for item in items:
            self._check(item)
        self._items = items
        note_structure_change()
        for name, link in self._numbered():
            link.name = name

    def insert(self, index: int, link: Layer) -> None:
        """Put `link` before position `index`."""
        self._replace([*self._items[:index], link, *self._items[index:]])

    def extend(self, links: Iterable[Layer]) -> None:
        """Put `links` at the end."""
        self._replace([*self._items, *links])

    def append(self, link: Layer) -> None:
        """Put `link` at the end; `add_link` is another name for this."""
        self.extend([link])

    add_link = append

    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __setitem__(self, index: Any, link: Any) -> None:
        items = list(self._items)
        items[index] = link
        self._replace(items)

    def __delitem__(self, index: int | slice) -> None:
        del self._items[index]
        self._replace(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Sequential(ChainList):
    """Links and plain functions, called one after another. A tuple result becomes several arguments."""

    def _check(self, item: object) -> None:
        if not callable(item):
            raise TypeError(f"each layer must be a Link or a function, got {type(item).__name__}")

    def forward(self, *inputs: Any) -> Any:
        if not self._items:
            raise RuntimeError("Sequential needs at least one layer, got none")
        result: Any = inputs
        for layer in self._items:
            result = layer(*result) if isinstance(result, tuple) else layer(result)
        return result

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            return NotImplemented
        return Sequential(*self, *other)

    def _saved_children(self, serializer: Serializer) -> list[tuple[str, Link]]:
        if not serializer.chainer_order:
            return super()._saved_children(serializer)
        # Chainer files every link it appends at 1 + the first link's position among all layers, functions
        # included. So the links from that place on are numbered backwards.
        kept = next((i + 1 for i, layer in enumerate(self._items) if isinstance(layer, Link)), 0)
        links = [link for _, link in self._numbered()]
        numbered = [(str(i), link) for i, link in enumerate(links[:kept] + links[kept:][::-1])]
        return numbered + super()._saved_children(serializer)[len(links) :]

    def _printed_children(self) -> list[tuple[str, object]]:
        return [(str(i), layer) for i, layer in enumerate(self._items)]
