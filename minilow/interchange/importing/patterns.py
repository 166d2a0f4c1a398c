"""The third pass. What an exporter spelt out in several nodes becomes one of minilow's own operations."""

from __future__ import annotations

import math

import numpy as np

from minilow.interchange.importing.draft import Draft, Pattern, Rule
from minilow.interchange.importing.operators.layers import Sliding
from minilow.interchange.network import NetworkNode

_CENTRED = "centred=Sub", "x", ("mean=ReduceMean", "x")
_OUTPUT_AXES = {"MatMul": -1, "LayerNormalization": -1, "Conv": 1}  # of the layers that take a bias
_HIDING = -1e30  # adding so low a number to a score gives that number


def _divided_by_root(x: Pattern, name: str) -> list[Pattern]:
    """Return the usual ways to write x/√(mean(x²) + eps), where x is called `name`."""
    roots = [
        ("Sqrt", ("Add", ("squares=ReduceMean", square), "eps"))
        for square in (("Pow", name, 2), ("Mul", name, name))
    ]
    return [
        form
        for root in roots
        for form in (("Div", x, root), ("Mul", x, ("Reciprocal", root)), ("Mul", x, ("Div", 1, root)))
    ]


def _gelus(odd: Pattern) -> list[Pattern]:
    """Return the orders in which x·(1 + odd)/2 is multiplied out."""
    gate = "Add", odd, 1
    return [
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
        ("Mul", "x", ("Mul", gate, 0.5)),
    ]


_NORMS = {
    "LayerNormalization": _divided_by_root(_CENTRED, "centred"),
    "RMSNormalization": _divided_by_root("x", "x"),
}
_CUBES = ("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))
_TANHS = [("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))) for cube in _CUBES]
_ERFS = ("Erf", ("Div", "x", math.sqrt(2))), ("Erf", ("Mul", "x", math.sqrt(0.5)))
_ACTIVATIONS: list[tuple[Pattern, str, dict[str, str]]] = [
    (("Mul", "x", ("Sigmoid", "x")), "Swish", {}),
    *((form, "Gelu", {}) for odd in _ERFS for form in _gelus(odd)),
    *((form, "Gelu", {"approximate": "tanh"}) for odd in _TANHS for form in _gelus(odd)),
]


def _is_row_mean(draft: Draft, name: str) -> bool:
    node = draft.makers[name]
    axes = node.attributes.get("axes", draft.constants.get("".join(node.reads[1:]), ()))
    return node.attributes.get("keepdims", 1) and list(axes) in ([-1], [len(draft.shape(node.reads[0])) - 1])


def per_channel(draft: Draft, name: str, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """Return a constant as a vector, if it has one value for each place on an axis of `shape`."""
    x = draft.constants.get(name)
    trailing = len(shape) - axis % len(shape)
    if x is None or not trailing <= x.ndim <= len(shape) or not x.size == x.shape[-trailing] == shape[axis]:
        return None
    return x.ravel()


def _multiply(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    for pattern, op, attributes in _ACTIVATIONS:
        if found := draft.match(pattern, node):
            return draft.replace(node, op, found["x"], **attributes)
    for op, forms in _NORMS.items():
        for found in filter(None, (draft.match(("Mul", form, "gamma"), node) for form in forms)):
            shape, eps = draft.shape(found["x"]), draft.scalar(found["eps"])
            means = [found[name] for name in ("mean", "squares") if name in found]
            if eps is None or eps < 0 or draft.shape(node.outputs[0]) != shape or len(shape) < 2:
                continue
            if per_channel(draft, found["gamma"], shape, -1) is not None and all(
                _is_row_mean(draft, x) for x in means
            ):
                return draft.replace(
                    node, op, found["x"], draft.emit("Reshape", found["gamma"], [-1]), epsilon=eps
                )
    return None


def _add(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """A constant for each output of a layer is its bias, which MatMul also takes as a third input."""
    for y, b in node.reads, node.reads[::-1]:
        layer = draft.makers.get(y)
        if layer is None or layer.op not in _OUTPUT_AXES or draft.readers[y] > 1 or any(layer.reads[2:]):
            continue
        shape, axis = draft.shape(y), _OUTPUT_AXES[layer.op]
        if (
            len(shape) < 2
            or layer.reads[1] not in draft.constants
            or (layer.op == "MatMul" and not is_dense(draft, layer))
        ):
            continue
        if draft.scalar(b) is not None and len(draft.shape(b)) <= len(shape) and shape[axis] == 1:
            b = draft.emit("Reshape", b, [1] * len(shape))
        if per_channel(draft, b, shape, axis) is not None:
            reads = [*layer.reads[:2], draft.emit("Reshape", b, [-1])]
            if layer.op != "LayerNormalization" or draft.shape(reads[1]) == shape[-1:]:
                return layer._replace(reads=reads, outputs=node.outputs)
    return None


def is_dense(draft: Draft, node: NetworkNode) -> bool:
    """Return whether a MatMul is a batch times a constant matrix."""
    x, W = node.reads[:2]
    return W in draft.constants and len(draft.shape(W)) == 2 <= len(draft.shape(x)) and all(draft.shape(W))


def _attention(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    weights, v = node.reads[:2]
    if found := draft.match(("MatMul", ("Where", ("IsNaN", "weights"), 0, "weights")), node):
        weights = found["weights"]  # F.attention too gives zeros where every key is hidden
    softmax = draft.maker(weights, "Softmax")
    if softmax is None or draft.readers[node.reads[0]] > 1 or v in draft.constants or len(draft.shape(v)) < 2:
        return None
    scores, shape = softmax.reads[0], draft.shape(weights)
    if softmax.attributes.get("axis", -1) not in (-1, len(shape) - 1):
        return None
    masks: list[NetworkNode] = []
    while (step := draft.makers.get(scores)) and (inner := _unmasked(draft, step, shape)):
        masks.append(step._replace(reads=["" if name == inner else name for name in step.reads]))
        scores = inner
    scores, scale, factors = _unscaled(draft, scores)
    product = draft.maker(scores, "MatMul")
    if product is None or any(
        name in draft.constants or len(draft.shape(name)) != len(shape) for name in product.reads
    ):
        return None
    q, q_scale, q_factors = _unscaled(draft, product.reads[0])
    keys, k_scale, k_factors = _unscaled(draft, product.reads[1])
    axes = list(range(len(shape)))
    if (transpose := draft.maker(keys, "Transpose")) and "perm" in transpose.attributes:
        keys, axes = transpose.reads[0], transpose.attributes["perm"]
    axes = [*axes[:-2], axes[-1], axes[-2]]
    k = keys if axes == sorted(axes) else draft.emit("Transpose", keys, perm=axes)
    mask = ""
    for step in reversed(masks):
        if step.op == "Add":
            term = "".join(step.reads)
            mask = draft.emit("Add", mask, term) if mask else term
        else:
            zero = np.zeros((), draft.constants["".join(step.reads[1:])].dtype)
            mask = draft.emit("Where", *(name or mask or zero for name in step.reads))
    factors += q_factors + k_factors
    return draft.replace(node, "minilow.Attention", q, k, v, mask, *factors, scale=scale * q_scale * k_scale)


def _unmasked(draft: Draft, node: NetworkNode, shape: tuple[int, ...]) -> str | None:
    """If a node adds a mask to scores of this shape, or hides some, return the scores that it reads."""
    if node.op not in ("Add", "Where") or len(set(node.reads)) < len(node.reads):
        return None
    pairs = (node.reads[-2:], node.reads[:-3:-1])
    for scores, other in sorted(
        pairs, key=lambda pair: not draft.maker(_unscaled(draft, pair[0])[0], "MatMul")
    ):
        if draft.shape(scores) == shape and (node.op == "Add" or (draft.scalar(other) or 0) < _HIDING):
            return scores
    return None


def _unscaled(draft: Draft, x: str) -> tuple[str, float, list[str]]:
    """Return x without a last factor, that factor if it is a constant, and else its name."""
    node = draft.makers.get(x)
    if node is None or node.op not in ("Mul", "Div"):
        return x, 1, []
    for y, factor in (node.reads, node.reads[::-1]) if node.op == "Mul" else (node.reads,):
        if factor in draft.free and math.prod(draft.shape(factor)) == 1 and draft.shape(y) == draft.shape(x):
            if number := draft.scalar(factor):
                return y, number if node.op == "Mul" else 1 / number, []
            return y, 1, [factor if node.op == "Mul" else draft.emit("Reciprocal", factor)]
    return x, 1, []


def _pooling(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """At a fixed size, uneven padding is often just a last window that overhangs, which needs no copy."""
    settings = dict(node.attributes)
    kept = {name: settings.pop(name, 0) for name in ("ceil_mode", "count_include_pad", "storage_order")}
    if draft.has_open_axes or kept["ceil_mode"] or kept["count_include_pad"]:
        return None
    window = Sliding(draft.shape(node.reads[0]), **settings)
    if (overhangs := window.cover_all()) is None or max(np.subtract(window.after, window.ksize)) >= 0:
        return None
    return node._replace(
        attributes=settings | {"auto_pad": "NOTSET", "pads": window.before * 2, "ceil_mode": overhangs}
    )


RULES: dict[str, Rule] = {
    "Mul": _multiply,
    "Add": _add,
    "MatMul": _attention,
    "MaxPool": _pooling,
    "AveragePool": _pooling,
}
