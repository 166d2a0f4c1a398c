"""The lowerings of a transformer's own operations: embeddings, rotary positions and attention."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilow.core.specs import ENCODED
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime.arena import placeholder
from minilow.inference.runtime.fused import Producer, RowTile, TaskList
from minilow.inference.runtime.integers import stored_weights
from minilow.inference.runtime.planner import Lowering, Planner
from minilow.kernels.matmul.products import has_pool

_ONE = np.ones((), np.float32)


def look_up(p: Planner, y: int, ids: np.ndarray, table: np.ndarray) -> None:
    """Make y from the rows of a float table that the flat int64 ids name."""

    def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
        tasks.call("look_up_rows", ids[tile.rows], table, out)

    p.start(y, -1, Producer(write, 0.1))


def _embedding(node: NodeView) -> Lowering | None:
    if not node.only_x_varies or node.settings["ignore_label"] is not None:
        return None

    def of_floats(p: Planner) -> None:
        table = p.once(node.sources[1], lambda: node.constant(1))
        look_up(p, node.result, p.entered(node.source, np.int64).ravel(), table)

    def of_integers(p: Planner) -> None:
        ids, w = p.entered(node.source, np.int64).ravel(), stored_weights(p, node)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            tasks.call("look_up_packed", ids[tile.rows], w.strips, w.format, *w.groups, w.factor[0], out)

        p.start(node.result, -1, Producer(write, 1))

    if node.inputs[1].dtype != ENCODED:
        return Lowering(of_floats)
    return Lowering(of_integers) if operation_of(node.makers[1]).fits_strips else None


def rotate(p: Planner, node: NodeView, positions: np.ndarray) -> None:
    """Add a RotaryEmbedding at the int64 positions, (T,) or (batch, T). The layers share their angles."""
    rotary, (tokens, features) = node.operation, node.x.shape[-2:]
    key = id(positions), rotary.base, features
    if key not in p.encodings:
        angles = [placeholder((positions.size, features // 2), np.float32) for _ in range(2)]
        p.call("rotary_angles", positions.ravel(), rotary.frequencies(features), *angles)
        p.encodings[key] = [each.reshape(-1, 1, tokens, features // 2) for each in angles]
    x = p.floats(node.source)
    x = x if x.strides[-1] == x.itemsize else p.dense(node.source, -1)
    out = placeholder(x.shape, np.float32)
    samples = zip(x, out) if x.ndim > 2 else [(x, out)]
    for number, (vectors, target) in enumerate(samples):
        cos, sin = (each[number % len(each)] for each in p.encodings[key])
        more = (None,) * (4 - vectors.ndim)
        p.call("rotate_pairs", vectors[more], cos, sin, rotary.interleaved, target[more])
    p.made(node.result, out)


def _rotary(node: NodeView) -> Lowering | None:
    def emit(p: Planner) -> None:
        tokens = node.x.shape[-2]
        if len(node.inputs) == 1:
            positions = p.encodings.setdefault(("positions", tokens), np.arange(tokens, dtype=np.int64))
        else:
            positions = p.entered(node.sources[1], np.int64)
        rotate(p, node, positions)

    return None if any(node.makers) else Lowering(emit)


def heads_side_by_side(node: NodeView) -> np.ndarray:
    """Return memory for an attention's result, in which joining the heads copies nothing."""
    batch, heads, tokens, width = node.y.shape
    return placeholder((batch, tokens, heads, width), np.float32).swapaxes(1, 2)


def in_groups(x: np.ndarray, groups: int) -> np.ndarray:
    """View one sample's heads, (heads, ...), as (groups, heads that share keys, ...)."""
    return x.reshape(groups, -1, *x.shape[1:]) if len(x) > 1 else x[None]


def _attention(node: NodeView) -> Lowering | None:
    if node.y.ndim != 4 or any(node.makers[:3]) or not has_pool(_ONE):
        return None
    batch, heads = node.y.shape[:2]
    groups = node.operation.key_groups(*node.inputs[:3])

    def emit(p: Planner) -> None:
        q, k, v = (p.floats(x) for x in node.sources[:3])
        q = np.broadcast_to(q, (batch, heads, *q.shape[-2:]))
        k, v = (np.broadcast_to(x, (batch, groups or heads, *x.shape[-2:])) for x in (k, v))
        out, masks = heads_side_by_side(node), _masks(p, node)
        calls = [(q, k, v, masks, out)]
        if groups:  # the kernel has two leading axes, so it takes a sample at a time
            k, v = (
                np.broadcast_to(x[:, :, None], (batch, groups, heads // groups, *x.shape[2:])) for x in (k, v)
            )
            calls = []
            for i in range(batch):
                own = [x if x is None else in_groups(x[i % len(x)], groups) for x in masks]
                calls.append((in_groups(q[i], groups), k[i], v[i], own, in_groups(out[i], groups)))
        for q, k, v, masks, target in calls:
            p.call("attend", q, k, v, node.settings["causal"], *masks, target, may_split=True)
        p.made(node.result, out)

    return Lowering(emit)


def _masks(p: Planner, node: NodeView) -> list[np.ndarray | None]:
    """Return which keys an attention may see, and what it adds to its scores, each with four axes or None."""
    if len(node.inputs) < 4:
        return [None, None]
    is_boolean = node.inputs[3].dtype == "bool"
    if node.makers[3]:
        dtype = np.uint8 if is_boolean else np.float32
        mask = p.once((node.makers[3], "mask"), lambda: node.constant(3).astype(dtype))
    else:
        mask = p.entered(node.sources[3], np.uint8) if is_boolean else p.floats(node.sources[3])
    mask = mask[(None,) * (4 - mask.ndim)]
    return [mask, None] if is_boolean else [None, mask]


LOWERINGS: dict[str, Callable[[NodeView], Lowering | None]] = {
    "EmbedID": _embedding,
    "RotaryEmbedding": _rotary,
    "Attention": _attention,
}
