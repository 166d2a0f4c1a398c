"""The record of attention."""

from __future__ import annotations

import math
from typing import Any

from minilow.functions.attention import Attention
from minilow.inference.graph.lengths import broadcast, is_known, may_equal
from minilow.inference.graph.nodes import FrozenStep, Spec, flag, require
from minilow.inference.records.base import Record, Work, float_dtype


def _shape(step: FrozenStep, q: Spec, k: Spec, v: Spec, mask: Spec | None = None) -> Spec:
    flag(step, "causal")
    fits = min(len(x.shape) for x in (q, k, v)) > 1
    fits = fits and may_equal((q.shape[-1], v.shape[-2]), (k.shape[-1], k.shape[-2]))
    require(fits, "q, k and v must have shapes (..., T, d), (..., S, d) and (..., S, e)")
    dtype, leading = float_dtype(q, k, v), broadcast(*(x.shape[:-2] for x in (q, k, v)))
    if mask is not None:
        scores = (*leading, q.shape[-2], k.shape[-2])
        require(mask.dtype in ("bool", dtype), f"the mask must be bool or {dtype}")
        require(may_equal(broadcast(scores, mask.shape), scores), f"the mask must broadcast to {scores}")
    return Spec((*leading, q.shape[-2], v.shape[-1]), dtype)


def _separable(step: FrozenStep, *inputs: Spec) -> bool:
    return all(is_known(x.shape[-2:]) for x in inputs)  # or the samples are the tokens


def _work(call: Any) -> Work:
    q, k, y = (value.array for value in (*call.inputs[:2], call.outputs[0]))
    macs = math.prod(y.shape[:-1]) * k.shape[-2] * (q.shape[-1] + y.shape[-1])
    return Work("attention", (8 * q.itemsize,) * 2, macs=macs)


RECORDS = [Record("Attention", Attention, ("causal",), _shape, separable=_separable, work=_work)]
