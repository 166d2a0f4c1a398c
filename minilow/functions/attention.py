"""Scaled dot-product attention (Vaswani et al. 2017)."""

import itertools
from typing import Any

import numpy as np

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.cuda import Array
from minilow.kernels.ops.attention import Stacks
from minilow.utils.arguments import floating
from minilow.utils.arrays import batches_fit, broadcasts_to
from minilow.utils.lengths import broadcast, is_known, may_equal


class Attention(Operation, name="Attention"):
    """Backward keeps the inputs alone, and works the scores out again."""

    def __init__(self, causal: bool) -> None:
        self.causal = causal

    def forward(self, inputs: Arrays) -> Arrays:
        shape = self.infer(*inputs).shape
        return (self._stacks(inputs).attend().reshape(shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        g = _split_heads(grad_outputs[0], self.key_groups(*inputs[:3]))
        gradients = self._stacks(inputs).gradients(g, any(self.needs_grad[3:]))
        return tuple(gx if gx is None else gx.reshape(x.shape) for x, gx in zip(inputs, gradients))

    def _stacks(self, inputs: Arrays) -> Stacks:
        groups = self.key_groups(*inputs[:3])
        return Stacks(self.causal, *(_split_heads(x, groups) for x in inputs))

    @staticmethod
    def key_groups(q: Spec, k: Spec, v: Spec) -> int:
        """Return the heads of k and v if each serves several of q's, but not all; or else 0."""
        heads = tuple(x.shape[-3] if x.ndim > 3 else 0 for x in (q, k, v))
        is_grouped = is_known(heads) and 1 < heads[1] == heads[2] < heads[0] and heads[0] % heads[1] == 0
        return heads[1] if is_grouped else 0

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None = None) -> Spec:
        floating(q=q, k=k, v=v)
        shapes = [q.shape, k.shape, v.shape]
        if self.key_groups(q, k, v):
            shapes = [(*shape[:-3], q.shape[-3], *shape[-2:]) for shape in shapes]
        fits = min(map(len, shapes)) > 1 and may_equal((v.shape[-2], q.shape[-1]), k.shape[-2:])
        if not (
            fits and q.shape[-1] and all(batches_fit(a, b) for a, b in itertools.combinations(shapes, 2))
        ):
            raise ValueError(
                "q, k and v must have shapes (..., T, d), (..., S, d) and (..., S, e), with d ≥ 1 and "
                f"leading axes that broadcast; got {q.shape}, {k.shape} and {v.shape}"
            )
        rows = (*broadcast(*(shape[:-2] for shape in shapes)), q.shape[-2])
        if mask is not None:
            if mask.dtype not in ("bool", q.dtype):
                raise TypeError(
                    f"mask must be boolean, or {q.dtype} like q to be added to the scores; got {mask.dtype}"
                )
            scores = (*rows, k.shape[-2])
            if not broadcasts_to(mask.shape, scores):
                raise ValueError(f"mask must broadcast to the scores' shape, {scores}, got {mask.shape}")
        return Spec((*rows, v.shape[-1]), q.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        return all(is_known(x.shape[-2:]) for x in inputs)  # or the samples are the tokens


def _split_heads(x: Array, groups: int) -> Array:
    """Give each group of heads an axis, along which its keys and values broadcast."""
    if not groups or x.ndim < 3:
        return x
    count = min(groups, x.shape[-3])
    return x.reshape(*x.shape[:-3], count, x.shape[-3] // count, *x.shape[-2:])


def attention(q: Any, k: Any, v: Any, causal: bool = False, mask: Any = None) -> Variable:
    """Return softmax(q·kᵀ/√d)·v, of shape (..., T, e), for q (..., T, d), k (..., S, d) and v (..., S, e).

    The leading axes broadcast, so heads may share their keys and values. With the axes (batch, heads, ...), k
    and v may also have any divisor of q's heads, and each then serves a run of those: grouped-query attention
    (Ainslie et al. 2023). The scores exist only for a band of queries at a time, forward and backward, so
    memory grows with T + S and not with T·S.

    A query that may see no key gives zeros, and passes no gradient. A score of NaN or +∞ makes its query's
    result NaN. A hidden value still meets a weight of 0, so padding must be finite.

    Args:
        causal: Query i sees the keys up to i + S − T: the queries are the last T of S tokens, as they are
            when earlier keys and values were kept. It combines with `mask`.
        mask: It broadcasts to (..., T, S). A boolean one is true where a query may see a key. One of q's
            dtype is added to the scores, where −∞ hides a key, and gets a gradient if it is a Variable.
    """
    if not isinstance(causal, (bool, np.bool_)):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}; pass a mask as mask=")
    function = Attention(bool(causal))
    return function(q, k, v) if mask is None else function(q, k, v, mask)
