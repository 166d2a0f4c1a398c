"""A language model's tokenizer, as data that go with the model into its files."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from minilow.utils.arguments import import_extra, integer, require

_GREATEST_ID = 2**31 - 1


@dataclasses.dataclass(frozen=True, repr=False)
class Tokenizer:
    """Turns text into token ids and back. Its methods need the `hub` extra.

    Attributes:
        definition: The text of Hugging Face's tokenizer.json.
        start_id: The token that marks the start of a text, or None. `encode` adds it if the definition does.
        end_ids: The tokens with which the model ends its text.
        chat_template: None, or a text that is only handed on to GGUF files.
    """

    definition: str
    start_id: int | None = None
    end_ids: tuple[int, ...] = ()
    chat_template: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.definition, str), "definition must be the text of a tokenizer.json")
        require(isinstance(self.chat_template, str | None), "chat_template must be text or None")
        if self.start_id is not None:
            integer("start_id", self.start_id, 0)
        object.__setattr__(self, "end_ids", tuple(integer("an end id", n, 0) for n in self.end_ids))

    def fields(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __getstate__(self) -> dict[str, Any]:
        return self.fields()

    @functools.cached_property
    def _engine(self) -> Any:
        tokenizers = import_extra("tokenizers", "hub", "a tokenizer")
        try:
            engine = tokenizers.Tokenizer.from_str(self.definition)
            return engine.compile() if hasattr(engine, "compile") else engine  # since version 1
        except Exception as error:  # the library raises no narrower kind
            raise ValueError(f"the tokenizer's definition is damaged or unknown ({error})") from None

    def encode(self, text: str) -> np.ndarray:
        """Return the ids of a text, as int32."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:  # as from a command line in another encoding
            raise ValueError(f"text must be valid Unicode ({error})") from None
        return np.array(self._engine.encode(text).ids, np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of some ids, without the special tokens. Part of a character gives U+FFFD."""
        return self._engine.decode([integer("an id", n, 0, _GREATEST_ID) for n in ids])

    def stream(self, ids: Iterable[int], after: Iterable[int] = ()) -> Iterator[str]:
        """Yield the text of `ids` as they come, in whole characters. They follow the ids of `after`.

        The pieces add up to what `decode` gives, unless the ids spell bytes that are not UTF-8.
        """
        earlier = list(after)  # a token's text may depend on those before it
        waiting: list[int] = []

        def new_text() -> str:
            return self.decode(earlier + waiting)[len(self.decode(earlier)) :]

        for token in ids:
            waiting.append(token)
            text = new_text()
            if text and not text.endswith("\ufffd"):
                yield text
                earlier, waiting = waiting, []
        if rest := new_text():
            yield rest
