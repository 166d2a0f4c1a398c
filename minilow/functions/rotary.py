"""Rotary position embedding."""

import math
from typing import Any

import numpy as np

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.cuda import Array, get_array_module
from minilow.functions.checks import check_integers
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense
from minilow.utils.arguments import flag, floating, real, require
from minilow.utils.lengths import may_equal


class RotaryEmbedding(Operation, name="RotaryEmbedding"):
    """Its inputs are x and, unless they count from 0, the positions."""

    keeps_inputs = False

    def __init__(self, base: float, interleaved: bool) -> None:
        self.base = real("base", base, 1)
        self.interleaved = flag("interleaved", interleaved)

    def frequencies(self, features: int, xp: Any = np) -> Array:
        """Return the angle, in float64, through which each pair turns from one position to the next."""
        return self.base ** (xp.arange(0, features, 2) / -features)

    def pairing(self, features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each feature its pair, the other feature of that, and the sign of its sine."""
        feature, half = np.arange(features), features // 2
        pair = feature // 2 if self.interleaved else feature % half
        partner = feature ^ 1 if self.interleaved else (feature + half) % features
        return pair, partner, np.sign(feature - partner)

    def forward(self, inputs: Arrays) -> Arrays:
        x, *given = inputs
        self.infer(*inputs)
        xp, (tokens, features) = get_array_module(x), x.shape[-2:]
        positions = given[0] if given else xp.arange(tokens)
        rows = positions if positions.ndim == 2 else positions[None]
        angles = rows[:, :, None].astype(np.float64) * self.frequencies(features, xp)
        dtype = np.promote_types(x.dtype, np.float32)
        self._cos, self._sin = xp.cos(angles).astype(dtype), xp.sin(angles).astype(dtype)
        self._input_count = len(inputs)
        return (self._rotated(x, self._sin),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (self._rotated(grad_outputs[0], -self._sin), None)[: self._input_count]

    def _rotated(self, x: Array, sin: Array) -> Array:
        sets = len(sin)  # of positions: one for each sample, or one for all
        heads = math.prod(x.shape[:-2]) // max(sets, 1)
        vectors = dense(x).reshape(sets, heads, *x.shape[-2:])
        out = memory.empty(vectors.shape, vectors.dtype, x)
        backend(vectors).rotate_pairs(vectors, dense(self._cos), dense(sin), self.interleaved, out)
        return out.reshape(x.shape).astype(x.dtype, copy=False)

    def infer(self, x: Spec, positions: Spec | None = None) -> Spec:
        floating(x=x)
        is_even = x.ndim >= 2 and type(x.shape[-1]) is int and x.shape[-1] % 2 == 0
        require(is_even, f"x must have shape (..., tokens, features) with even features, got {x.shape}")
        if positions is not None:
            check_integers("positions", positions)
            tokens = x.shape[-2]
            shapes = [(tokens,), (1, tokens), (x.shape[0], tokens)] if x.ndim > 2 else [(tokens,)]
            fits = any(may_equal(positions.shape, shape) for shape in shapes)
            require(
                fits,
                f"positions must have shape (tokens,) or (batch, tokens), got {positions.shape} "
                f"for x of shape {x.shape}",
            )
        return x

    def is_separable(self, *inputs: Spec) -> bool:
        return inputs[0].ndim > 2  # or else the samples are the tokens


def rotary_embedding(
    x: Any, positions: Any = None, base: float = 10000.0, interleaved: bool = False
) -> Variable:
    """Turn pairs of features by angles that grow with the token's position (Su et al. 2021).

    x has shape (..., T, D), with D even. At position p, pair i = (a, b) becomes (a·cos θ − b·sin θ,
    b·cos θ + a·sin θ), for θ = p·base^(−2i/D). The angles are float64, so far positions lose nothing; each
    product and sum is rounded. Position 0 leaves finite values as they are, and NaN spreads to its pair.

    Args:
        positions: Integers of shape (T,), or (batch, T) for x of shape (batch, ..., T, D). By default 0 to
            T − 1.
        interleaved: Whether pair i is features 2i and 2i + 1, as in GGUF files, or i and i + D/2, as in
            Hugging Face's Llama.
    """
    function = RotaryEmbedding(base, interleaved)
    return function(x) if positions is None else function(x, positions)
