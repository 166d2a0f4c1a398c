"""The last pass. Nodes with weights become links, and other trained constants become parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import minilow.functions as F
import minilow.links as L
from minilow.core.link import Link
from minilow.core.variable import Parameter, Variable
from minilow.interchange.importing import precisions
from minilow.interchange.importing.draft import Draft, Rule
from minilow.interchange.importing.operators.layers import Sliding
from minilow.interchange.importing.operators.levels import Rounding
from minilow.interchange.importing.patterns import is_dense, per_channel
from minilow.interchange.importing.roundings import ROUNDING, rounding_of
from minilow.interchange.importing.running import MEMBER, numbers
from minilow.interchange.network import NetworkNode

_KEEP_VALUES = (
    "",
    ROUNDING,
    "Cast",
    "Identity",
    "Reshape",
    "Unsqueeze",
    "Transpose",
    "Expand",
    "Gather",
    "Slice",
)


def _call(link: Link, x: Variable) -> Variable:
    return link(x)


def _on_last_axis(link: Link, x: Variable) -> Variable:
    """Any other link that has taken a dense layer's place gets the vectors as a batch."""
    if x.ndim == 2:
        return link(x)
    if isinstance(link, L.Linear):
        return link(x, n_batch_axes=x.ndim - 1)
    y = link(x.reshape(-1, x.shape[-1]))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _look_up(link: L.EmbedID, ids: Variable) -> Variable:
    """ONNX counts negative indices from the end."""
    return link(F.where(ids < 0, ids + len(link.W), ids))


def _itself(param: Parameter) -> Parameter:
    return param


def _held_weights(link: L.Linear) -> Parameter:
    return link.W


def _as_rules(methods: dict[str, Callable[[NetworkNode], NetworkNode | None]]) -> dict[str, Rule]:
    return dict.fromkeys(methods, lambda draft, node: methods[node.op](node))


def _has_zero(rounding: Rounding) -> bool:
    return rounding.span is not None and precisions.has_whole_zero(rounding, rounding.span)


def _is_trained(x: np.ndarray | None) -> bool:
    """Guess whether a constant was. One with a single value is a setting, and one with two is a mask."""
    if x is None or x.dtype.kind != "f" or not x.size or not np.isfinite(x).all():
        return False
    return bool(((x.min() < x) & (x < x.max())).any())


def _place(matrix: np.ndarray) -> Hashable:
    """Return what two views of a constant have in common only if they hold it alike."""
    return matrix.ctypes.data, matrix.shape, matrix.strides


class LayerMaker:
    """Gives the rules of the pass, and remembers the parameters, so that tied weights stay tied."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.params: dict[Hashable, Parameter] = {}
        self.paths: dict[Hashable, str] = {}  # of the dense layers by their weights, and of lone parameters
        self.kept: list[np.ndarray] = []  # so that no other array takes the place of one
        self.tables = [
            draft.constants[node.reads[0]]
            for node in draft.nodes
            if node.op == "Gather" and node.reads[0] in draft.constants
        ]

    def layer_rules(self) -> dict[str, Rule]:
        return _as_rules(
            {
                "MatMul": self._linear,
                "Conv": self._convolution,
                "ConvTranspose": self._deconvolution,
                "BatchNormalization": self._batch_norm,
                "Gather": self._embedding,
                "PRelu": self._prelu,
                **dict.fromkeys(("LayerNormalization", "RMSNormalization"), self._row_norm),
                **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), self._group_norm),
            }
        )

    def last_rules(self) -> dict[str, Rule]:
        """Return the rules for what the layers have left."""
        readers = "Add", "Mul", "Concat", "Expand", "MatMul", "Einsum"
        return _as_rules({ROUNDING: self._quantizer, **dict.fromkeys(readers, self._with_parameters)})

    def _has_weights(self, node: NetworkNode) -> bool:
        return all(name in self.draft.constants for name in filter(None, node.reads[1:]))

    def _parameter(self, key: Hashable, array: np.ndarray) -> Parameter:
        if key not in self.params:
            self.params[key] = Parameter(np.array(numbers(array), order="C"))
        return self.params[key]

    def _vector(self, name: str) -> Parameter:
        array = self.draft.constants[name]
        origin = self.draft.origin(name)
        is_same = np.array_equal(array.ravel(), np.ravel(self.draft.constants.get(origin, ())))
        return self._parameter(origin if is_same else name, array.ravel())

    def _member(
        self, node: NetworkNode, link: Link, x: str, call: Callable[..., Variable] = _call
    ) -> NetworkNode:
        path = self.draft.hold(link, node, [name for name in node.reads if name in self.draft.constants])
        return self.draft.replace(node, MEMBER, x, path=path, call=call)

    def _weighted(self, node: NetworkNode, link: Any, W: np.ndarray, precision: Any) -> Link:
        """Give a layer its weights. It was made with no input size, so that it drew none of its own."""
        self.kept.append(W)
        link.W = self._parameter(_place(W), W)
        link.b = self._vector(node.reads[2]) if any(node.reads[2:]) else None
        link.precision = precision
        return link

    def _linear(self, node: NetworkNode) -> NetworkNode | None:
        draft = self.draft
        if not is_dense(draft, node):
            return None
        x, W, precision = precisions.of_layer(draft, node.reads[0], node.reads[1], axis=1)
        if precision is None and _place(W) in self.paths and _place(W.T) not in self.paths:
            # Another layer holds these weights the other way round, as in an autoencoder.
            weights = draft.emit(MEMBER, path=self.paths[_place(W)], call=_held_weights)
            y = draft.emit("MatMul", x, weights)
            return draft.replace(
                node, *(("Add", y, node.reads[2]) if any(node.reads[2:]) else ("Identity", y))
            )
        # An exporter may store the transpose of an embedding's table for the head that shares it.
        W = next((table for table in self.tables if np.array_equal(table, W.T)), W.T)
        link = self._weighted(node, L.Linear(None, len(W), nobias=True), W, precision)
        member = self._member(node, link, x, _on_last_axis)
        self.paths[_place(W)] = member.attributes["path"]
        return member

    def _convolution(self, node: NetworkNode) -> NetworkNode | None:
        if not self._has_weights(node):
            return None
        draft, (x, W) = self.draft, node.reads[:2]
        geometry: dict[str, Any] = node.attributes | {"kernel_shape": draft.shape(W)[2:]}
        groups = geometry.pop("group", 1)
        window = Sliding(draft.shape(x), **geometry)
        cover_all = False if window.is_even else None if draft.has_open_axes else window.cover_all()
        found = rounding_of(draft, x)
        pads_first = cover_all is None and found is not None and not _has_zero(found[1])
        if pads_first:
            draft.warn("its padding is uneven and 0 is none of its input's levels, so that stays floats")
            x = draft.emit("minilow.Padding", x, **geometry)
        x, weights, precision = precisions.of_layer(
            draft, x, W, 0, depthwise=groups == draft.shape(node.reads[0])[1]
        )
        if cover_all is None and not pads_first:
            x = draft.emit("minilow.Padding", x, **geometry)
        kind: Any = L.Convolution2D if window.ndim == 2 else L.Convolution1D
        pad = 0 if cover_all is None else window.before
        link = kind(
            None,
            len(weights),
            window.ksize,
            window.stride,
            pad,
            nobias=True,
            dilate=window.dilate,
            groups=groups,
            cover_all=bool(cover_all),
        )
        return self._member(node, self._weighted(node, link, weights, precision), x)

    def _deconvolution(self, node: NetworkNode) -> NetworkNode | None:
        if not self._has_weights(node):
            return None
        geometry = dict(node.attributes)
        groups = geometry.pop("group", 1)
        x, W, precision = precisions.of_layer(self.draft, node.reads[0], node.reads[1], 1, groups)
        window = Sliding(self.draft.shape(node.reads[0]), W.shape[2:], **geometry)
        link = L.Deconvolution2D(
            None,
            W.shape[1] * groups,
            window.ksize,
            window.stride,
            window.before,
            True,
            dilate=window.dilate,
            groups=groups,
        )
        return self._member(node, self._weighted(node, link, W, precision), x)

    def _batch_norm(self, node: NetworkNode) -> NetworkNode | None:
        if not self._has_weights(node):
            return None
        mean, var = map(numbers, self.draft.settings(node.reads[3:]))
        link = L.BatchNormalization(
            mean.shape,
            eps=node.attributes.get("epsilon", 1e-5),
            dtype=mean.dtype,
            initial_avg_mean=mean,
            initial_avg_var=var,
        )
        link.gamma, link.beta = map(self._vector, node.reads[1:3])
        return self._member(node, link, node.reads[0])

    def _row_norm(self, node: NetworkNode) -> NetworkNode | None:
        x, *vectors = filter(None, node.reads)
        shape = self.draft.shape(x)
        fits = self._has_weights(node) and all(self.draft.shape(name) == shape[-1:] for name in vectors)
        if not fits or node.attributes.get("axis", -1) % len(shape) != len(shape) - 1 or len(shape) < 2:
            return None
        link = getattr(L, node.op)(shape[-1], node.attributes.get("epsilon", 1e-5))
        link.gamma = self._vector(vectors[0])
        if node.op == "LayerNormalization":
            link.beta = (
                self._vector(vectors[1]) if vectors[1:] else Parameter(np.zeros_like(link.gamma.array))
            )
        return self._member(node, link, x)

    def _group_norm(self, node: NetworkNode) -> NetworkNode | None:
        if not self._has_weights(node):
            return None
        groups = node.attributes.get("num_groups") or self.draft.shape(node.reads[0])[1]
        link = L.GroupNormalization(groups, eps=node.attributes.get("epsilon", 1e-5))
        link.gamma, link.beta = map(self._vector, node.reads[1:])
        return self._member(node, link, node.reads[0])

    def _prelu(self, node: NetworkNode) -> NetworkNode | None:
        x, slope = node.reads
        shape = self.draft.shape(x)
        if not self._has_weights(node) or self.draft.constants[slope].dtype.kind != "f" or len(shape) < 2:
            return None
        link = L.PReLU()
        if self.draft.scalar(slope) is not None:
            link.W = Parameter(self.draft.constants[slope].reshape(()).copy())
        elif per_channel(self.draft, slope, shape, 1) is not None:
            link.W = self._vector(slope)
        else:
            return None
        return self._member(node, link, x)

    def _embedding(self, node: NetworkNode) -> NetworkNode | None:
        table = self.draft.constants.get(node.reads[0])
        if table is None or table.ndim != 2 or table.dtype.kind != "f" or node.attributes.get("axis", 0) % 2:
            return None
        link = L.EmbedID(1, 1, initialW=0)
        link.W = self._parameter(_place(table), table)
        return self._member(node, link, node.reads[1], _look_up)

    def _quantizer(self, node: NetworkNode) -> NetworkNode | None:
        """A rounding that is no layer's, as before a shortcut's addition, is a link of its own."""
        given = precisions.as_input(self.draft, node.reads[0], node.attributes["rounding"])
        if given is None or not isinstance(link := given[1], Link):
            return None
        member = self._member(node, link, given.source)
        return member._replace(attributes=member.attributes | {"only_rounds": True})

    def _is_stored(self, name: str) -> bool:
        """Return whether a value is one of the file's own constants, at most rearranged or dequantised."""
        while (
            (maker := self.draft.makers.get(name))
            and maker.op in _KEEP_VALUES
            and name in self.draft.constants
        ):
            name = maker.reads[0]
        return name in self.draft.network.constants

    def _with_parameters(self, node: NetworkNode) -> NetworkNode:
        """Constants such as a class token are trained too."""
        reads = list(node.reads)
        for i, name in enumerate(reads):
            if not (self._is_stored(name) and _is_trained(self.draft.constants[name])):
                continue
            if name not in self.paths:
                self.paths[name] = self.draft.hold(Parameter(self.draft.constants[name].copy()), node, [name])
            reads[i] = self.draft.emit(MEMBER, path=self.paths[name], call=_itself)
        return node._replace(reads=reads)
