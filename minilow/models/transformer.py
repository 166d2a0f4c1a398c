"""A decoder transformer, which under `Precision.bitnet()` is BitNet b1.58 (Ma et al. 2024)."""

from typing import Any

import minilow.functions as F
import minilow.links as L
from minilow.core.containers import Chain, ChainList
from minilow.core.variable import Variable, as_variable
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import integer


class DecoderBlock(Chain):
    """Causal self-attention and then a gated SiLU layer, each after an RMS norm and with a shortcut."""

    def __init__(self, width: int, heads: int, hidden: int, precision: Precision | None) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> L.Linear:
            return L.Linear(inputs, outputs, nobias=True, precision=precision)

        self.heads = heads
        self.attention_norm = L.RMSNormalization(width)
        self.query, self.key, self.value, self.output = (linear(width, width) for _ in range(4))
        self.gate_norm = L.RMSNormalization(width)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x: Variable, past: Any = None) -> Any:
        """With `past`, the earlier tokens' keys and values, it also returns those of all the tokens."""
        batch, tokens, width = x.shape
        h = self.attention_norm(x)
        q, k, v = (
            layer(h, n_batch_axes=2)
            .reshape(batch, tokens, self.heads, width // self.heads)
            .transpose(0, 2, 1, 3)
            for layer in (self.query, self.key, self.value)
        )
        if past is not None:
            k, v = F.concat([past[0], k], 2), F.concat([past[1], v], 2)
        h = F.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(batch, tokens, width)
        x = x + self.output(h, n_batch_axes=2)
        h = self.gate_norm(x)
        h = F.silu(self.gate(h, n_batch_axes=2)) * self.up(h, n_batch_axes=2)
        x = x + self.down(h, n_batch_axes=2)
        return x if past is None else (x, k, v)


class Transformer(Chain):
    """From token ids (batch, tokens) to the scores of each one's successor, (batch, tokens, vocabulary).

    To go on from earlier tokens, call `scores, keys, values = model(ids, keys, values)`. The keys and the
    values are each (batch, depth, heads, earlier tokens, width / heads), and at the start there are no
    earlier tokens.

    Args:
        width: The size of a token's vector, a multiple of `heads`.
        hidden: The size of the gated layers. The default is twice the width.
        context: The most tokens in a sequence. Each position has a trained vector.
        precision: That of the blocks' linear layers. The embeddings, attention and the head are in floats.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int = 256,
        depth: int = 4,
        heads: int = 4,
        hidden: int | None = None,
        context: int = 128,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        if integer("width", width, 1) % integer("heads", heads, 1):
            raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
        hidden = 2 * width if hidden is None else integer("hidden", hidden, 1)
        self.context = integer("context", context, 1)
        self.embed = L.EmbedID(integer("vocabulary", vocabulary, 1), width)
        self.position = L.EmbedID(context, width)
        self.blocks = ChainList(
            *(DecoderBlock(width, heads, hidden, precision) for _ in range(integer("depth", depth, 1)))
        )
        self.norm = L.RMSNormalization(width)
        self.head = L.Linear(width, vocabulary, nobias=True)

    def forward(self, ids: Any, keys: Any = None, values: Any = None) -> Any:
        ids = as_variable(ids)
        start = 0 if keys is None and values is None else self._earlier_tokens(len(ids), keys, values)
        if ids.ndim != 2 or start + ids.shape[1] > self.context:
            raise ValueError(
                f"ids must have shape (batch, tokens), with at most {self.context - start} tokens; "
                f"got {ids.shape}"
            )
        places = self.position.W[start : start + ids.shape[1]]
        x = self.embed(ids) + places.reshape(1, ids.shape[1], -1)
        kept = []
        for i, block in enumerate(self.blocks):
            if keys is None:
                x = block(x)
            else:
                x, *pair = block(x, (as_variable(keys)[:, i], as_variable(values)[:, i]))
                kept.append(pair)
        scores = self.head(self.norm(x), n_batch_axes=2)
        return scores if keys is None else (scores, *(F.stack(parts, 1) for parts in zip(*kept)))

    def _earlier_tokens(self, batch: int, keys: Any, values: Any) -> int:
        shapes, heads = [getattr(x, "shape", None) for x in (keys, values)], self.blocks[0].heads
        front, size = (batch, len(self.blocks), heads), self.position.W.shape[1] // heads
        if not (shapes[0] and shapes[0] == shapes[1] == (*front, *shapes[0][3:4], size)):
            raise ValueError(
                f"keys and values must both have shape {(*front, 'tokens', size)}, "
                f"got {shapes[0]} and {shapes[1]}"
            )
        return shapes[0][3]
