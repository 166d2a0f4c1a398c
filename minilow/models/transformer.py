"""A decoder transformer: a Llama, or under `Precision.bitnet()` BitNet b1.58 (Ma et al. 2024)."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import minilow.functions as F
import minilow.links as L
from minilow import initializers
from minilow.core.containers import Chain, ChainList
from minilow.core.variable import InitialValue, Variable, as_variable
from minilow.datasets.tokenizer import Tokenizer
from minilow.models import checkpoints
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, flag, integer, real, require


class DecoderBlock(Chain):
    """Causal self-attention and then a gated SiLU layer, each after an RMS norm and with a shortcut.

    `rotary_base` is None if the positions are not rotary. `options` are those of each `L.Linear`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        hidden: int,
        rotary_base: float | None,
        eps: float,
        **options: Any,
    ) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> L.Linear:
            return L.Linear(inputs, outputs, nobias=True, **options)

        self.heads, self.kv_heads, self.rotary_base = heads, kv_heads, rotary_base
        self.head_size = width // heads
        self.attention_norm = L.RMSNormalization(width, eps)
        self.query = linear(width, width)
        self.key = linear(width, kv_heads * self.head_size)
        self.value = linear(width, kv_heads * self.head_size)
        self.output = linear(width, width)
        self.gate_norm = L.RMSNormalization(width, eps)
        self.gate = linear(width, hidden)
        self.up = linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x: Variable, past: Any = None) -> Any:
        """With `past`, the earlier tokens' keys and values, it also returns those of all the tokens."""
        batch, tokens, width = x.shape
        h = self.attention_norm(x)
        q, k, v = (
            layer(h, n_batch_axes=2).reshape(batch, tokens, heads, self.head_size).transpose(0, 2, 1, 3)
            for layer, heads in (
                (self.query, self.heads),
                (self.key, self.kv_heads),
                (self.value, self.kv_heads),
            )
        )
        if self.rotary_base is not None:
            positions = None
            if past is not None:
                start = past[0].shape[2]
                positions = x.xp.arange(start, start + tokens, dtype=np.int32)
            q, k = (F.rotary_embedding(each, positions, self.rotary_base) for each in (q, k))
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

    `inference.Decoder` writes text with it. To go on from earlier tokens yourself, call `scores, keys, values
    = model(ids, keys, values)`. The keys and the values are each (batch, depth, kv_heads, earlier tokens,
    width / heads), and at the start there are no earlier tokens.

    Args:
        width: The size of a token's vector, a multiple of `heads`.
        hidden: The size of the gated layers. The default is twice the width.
        context: The most tokens in a sequence.
        precision: That of the blocks' linear layers. The embeddings, attention and the head are in floats.
        kv_heads: The heads of the keys and values, a divisor of `heads`. The default is as many.
        positions: 'learned' adds a trained vector for each position. 'rotary' turns the queries and keys by
            `F.rotary_embedding` with `rotary_base`, as Llama does.
        tie_head: Whether the head's weights are the embedding's.
        eps: That of the RMS norms.
        initialW: For the embeddings and all linear layers, in place of their own defaults.

    Attributes:
        tokenizer: None, or a `datasets.Tokenizer`, which goes with the model into frozen and GGUF files.
    """

    tokenizer: Tokenizer | None = None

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
        kv_heads: int | None = None,
        positions: str = "learned",
        tie_head: bool = False,
        rotary_base: float = 10000.0,
        eps: float = 1e-6,
        initialW: InitialValue = None,
    ) -> None:
        super().__init__()
        if integer("width", width, 1) % integer("heads", heads, 1):
            raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
        kv_heads = heads if kv_heads is None else integer("kv_heads", kv_heads, 1)
        require(heads % kv_heads == 0, f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
        is_rotary = choice("positions", positions, ("learned", "rotary")) == "rotary"
        require(
            not (is_rotary and width // heads % 2),
            f"rotary positions need an even width / heads, got {width // heads}",
        )
        base = real("rotary_base", rotary_base, 1) if is_rotary else None
        hidden = 2 * width if hidden is None else integer("hidden", hidden, 1)
        self.context = integer("context", context, 1)

        initial_table = initialW
        if flag("tie_head", tie_head) and initialW is None:
            initial_table = initializers.LeCunNormal()  # as a head's, or the first scores would be vast
        self.embed = L.EmbedID(integer("vocabulary", vocabulary, 1), width, initial_table)
        self.position = None if is_rotary else L.EmbedID(context, width, initial_table)
        self.blocks = ChainList()
        for _ in range(integer("depth", depth, 1)):
            self.blocks.append(
                DecoderBlock(
                    width, heads, kv_heads, hidden, base, eps, precision=precision, initialW=initialW
                )
            )
        self.norm = L.RMSNormalization(width, eps)
        self.head = L.Linear(width, vocabulary, nobias=True, initialW=0 if tie_head else initialW)
        if tie_head:
            self.head.W = self.embed.W

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str]) -> Transformer:
        """Return a Llama-family checkpoint in float32, with its `tokenizer` if it has a tokenizer.json.

        It takes a folder with config.json and .safetensors files, or a model's name on Hugging Face, such as
        'HuggingFaceTB/SmolLM2-135M-Instruct', which is downloaded. It needs the `hub` extra, and never runs
        or unpickles anything. A ValueError names each setting of config.json that is not implemented, such as
        `rope_scaling` or biases, and each weight that does not fit.
        """
        folder = checkpoints.folder_of(name_or_folder)
        settings, weights = checkpoints.settings_in(folder), checkpoints.weights_in(folder)
        try:
            checkpoints.check_sizes(settings, weights)
            model = cls(**settings, initialW=0)
            checkpoints.move_weights(weights, model)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{folder} does not fit its config.json: {error}") from None
        model.tokenizer = checkpoints.tokenizer_in(folder)
        return model

    def forward(self, ids: Any, keys: Any = None, values: Any = None) -> Any:
        ids = as_variable(ids)
        start = 0 if keys is None and values is None else self._earlier_tokens(len(ids), keys, values)
        if ids.ndim != 2 or start + ids.shape[1] > self.context:
            raise ValueError(
                f"ids must have shape (batch, tokens), with at most {self.context - start} tokens; "
                f"got {ids.shape}"
            )
        x = self.embed(ids)
        if self.position is not None:
            x = x + self.position.W[start : start + ids.shape[1]].reshape(1, ids.shape[1], -1)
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
        shapes = [getattr(x, "shape", None) for x in (keys, values)]
        front, size = (batch, len(self.blocks), self.blocks[0].kv_heads), self.blocks[0].head_size
        if not (shapes[0] and shapes[0] == shapes[1] == (*front, *shapes[0][3:4], size)):
            raise ValueError(
                f"keys and values must both have shape {(*front, 'tokens', size)}, "
                f"got {shapes[0]} and {shapes[1]}"
            )
        return shapes[0][3]
