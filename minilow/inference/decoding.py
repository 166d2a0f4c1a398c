"""Running a language model token by token."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minilow import random
from minilow.core.link import Link
from minilow.inference.freezing import freeze
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph import causal
from minilow.inference.graph.checking import Sized
from minilow.inference.runtime.cached import Cache, CachingCompiler, until_last_attention
from minilow.inference.runtime.program import Recent
from minilow.kernels.device.dispatch import cpu
from minilow.utils.arguments import integer, real, require

CHUNK = 32  # tokens of a prompt that run at once
_FEW = 4  # up to so many run one by one, and not as a padded chunk


def frozen_language_model(model: Link | FrozenModel) -> FrozenModel:
    """Return the frozen form that takes ids (batch, tokens), for any number of tokens."""
    if not isinstance(model, FrozenModel):
        return freeze(model, np.array([[0, 1]], np.int32), dynamic=(1,))
    require(
        model.input_shapes == ((None,),) and model.input_dtypes[0].kind in "iu",
        "a frozen language model must take only ids, (batch, tokens), with any number of tokens: "
        "freeze it with dynamic=(1,), or save Decoder(model).frozen",
    )
    return model


class Decoder:
    """Feeds one sequence to a causal language model, and keeps its keys and values in place.

    A token runs as one native program, which is planned once, whatever the length. Its scores are those of
    `frozen` on the whole sequence, bit for bit if every layer with weights has a native plan there. Each
    thread needs a Decoder of its own; they may share one frozen model.

    Args:
        model: A Link from ids (batch, tokens) to scores (batch, tokens, vocabulary), such as
            `models.Transformer`; or its frozen form, with a dynamic axis of tokens. A ValueError names any
            layer, but causal attention, in which one token's values depend on another's.
        context: The most tokens in the sequence. The default is the model's own limit, or else 2,048. Memory
            is taken as the sequence grows.

    Attributes:
        frozen: The frozen model, which can be saved, and called on whole sequences.
        context: As above.
    """

    def __init__(self, model: Link | FrozenModel, context: int | None = None) -> None:
        self.frozen = frozen_language_model(model)
        graph = self.frozen._graph
        require(type(graph.outputs) is int, "model must return only its scores")
        limit = causal.most_tokens(graph)
        if context is None:
            context = limit or causal.USUAL_CONTEXT
        self.context = integer("context", context, 1, limit or causal.LONGEST)
        self._chunk = min(CHUNK, limit or CHUNK)
        self._sizes = {
            1: self.frozen._at_size(1, [(1,)]),
            self._chunk: self.frozen._at_size(1, [(self._chunk,)]),
        }
        try:
            causal.check_causal(graph, self._sizes[1].specs, self._sizes[self._chunk].specs)
        except ValueError as error:
            raise ValueError(f"cannot decode with the model: {error}") from None
        specs = self._sizes[1].specs
        tables = [node.inputs[1] for node in graph.nodes if node.op == "EmbedID"]
        self._vocabulary = (
            min(specs[table].shape[0] for table in tables) if tables else specs[graph.outputs].shape[2]
        )
        self._cache = Cache(self.context + self._chunk, self._chunk)
        self._programs = Recent(4)
        self._ids: list[int] = []
        self._cached = 0  # how many of them have their keys and values in the cache

    def reset(self, keep: int = 0) -> None:
        """Forget the sequence, apart from its first `keep` tokens, such as a prompt that is used again."""
        del self._ids[integer("keep", keep, 0, len(self)) :]
        self._cached = min(self._cached, len(self))

    def __len__(self) -> int:
        """The number of tokens in the sequence."""
        return len(self._ids)

    def feed(self, ids: ArrayLike) -> np.ndarray:
        """Add the 1-D `ids` to the sequence, and return the next token's scores, (vocabulary,).

        An id outside the vocabulary, or a token beyond the context, is a ValueError, and adds nothing.
        """
        new = self._checked(ids)
        require(len(self) + len(new) > self._cached, "ids must hold a token")
        self._ids += new
        return self._next_scores()

    def generate(self, ids: ArrayLike, count: int, temperature: float = 0, top_p: float = 1) -> Iterator[int]:
        """Add `ids` to the sequence, and yield `count` more, each of which joins it too.

        A token is drawn from softmax(scores/temperature) by minilow's generator, among the likeliest whose
        chances add up to `top_p`. At temperature 0 it is the first of the best. No token ends the text, so
        stop at `frozen.tokenizer.end_ids` yourself. `ids` may be empty if the sequence is not. A full context
        gives one last token. Asking for more, or NaN scores, raise a ValueError.
        """
        integer("count", count, 0)
        real("temperature", temperature, 0)
        require(0 < real("top_p", top_p) <= 1, f"top_p must be above 0 and at most 1, got {top_p}")
        new = self._checked(ids)
        require(self._ids or new, "ids must hold a token")
        return self._generate(new, count, temperature, top_p)

    def _generate(self, new: list[int], count: int, temperature: float, top_p: float) -> Iterator[int]:
        self._ids += new
        for _ in range(count):
            require(self._ids, "the sequence was reset while it was being generated")
            token = _drawn(self._next_scores(), temperature, top_p)
            self._ids.append(token)
            yield token

    def _checked(self, given: ArrayLike) -> list[int]:
        ids = np.asarray(given)
        require(ids.ndim == 1, f"ids must have one axis, got shape {ids.shape}")
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers, got {ids.dtype}")
        outside = ids[(ids < 0) | (ids >= self._vocabulary)]
        if outside.size:
            raise ValueError(f"ids must be from 0 to {self._vocabulary - 1}, got {outside[0]}")
        self._check_room(len(ids))
        return ids.tolist()

    def _check_room(self, count: int) -> None:
        if len(self) + count > self.context:
            raise ValueError(f"the context is {self.context} tokens, and this would make {len(self) + count}")

    def _next_scores(self) -> np.ndarray:
        """Run the tokens that the cache lacks. The last one always runs, since scores are not kept."""
        self._check_room(0)
        self._cached = min(self._cached, len(self) - 1)
        ids = np.array(self._ids[self._cached :], np.int64)
        done, last = 0, len(ids) - 1
        # Planning the chunks takes as long as running one token by token.
        few = _FEW if self._key(self._chunk) in self._programs.kept else self._chunk - 1
        while last - done > few:  # these need no scores
            part = ids[done : min(done + self._chunk, last)]
            self._run(np.resize(part, self._chunk), self._cached + done)
            done, few = done + len(part), _FEW
        for number in range(done, len(ids)):
            scores = self._run(ids[number : number + 1], self._cached + number)
        self._cached = len(self)
        return scores[0, 0]

    def _run(self, ids: np.ndarray, start: int) -> Any:
        """What padding leaves in the cache is overwritten before any token sees it."""
        positions = self._cache.positions[: len(ids)]
        np.minimum(np.arange(start, start + len(ids)), self.context - 1, out=positions)
        program, _ = self._programs(self._key(len(ids)), lambda: self._program(len(ids)))
        return program(ids[None])

    def _key(self, count: int) -> tuple[int, str, int]:
        return count, cpu().family, cpu().threads

    def _program(self, count: int) -> tuple[Callable[..., Any], CachingCompiler]:
        """The compiler must outlive its program."""
        graph = self.frozen._graph if count == 1 else until_last_attention(self.frozen._graph)
        compiler = CachingCompiler(graph, self.frozen._compiler(), self._cache, count)
        nodes, specs = self._sizes[count]
        return compiler.program(Sized(nodes[: len(graph.nodes)], specs)), compiler


def _drawn(scores: np.ndarray, temperature: float, top_p: float) -> int:
    best = int(scores.argmax())  # or the first NaN
    require(np.isfinite(scores[best]), "the model's scores are not finite: check its weights")
    if not temperature:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores[best]).astype(np.float64) / temperature)
    tokens = np.arange(len(scores))
    if top_p < 1:
        # The tokens below this bound have less than 1 − top_p between them, so they need no sorting.
        wanted = top_p * weights.sum()
        tokens = np.flatnonzero(weights >= (weights.sum() - wanted) / len(weights))
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), wanted) + 1]
    ends = weights[tokens].cumsum()
    return int(tokens[np.searchsorted(ends, random.generator().random() * ends[-1], "right")])
