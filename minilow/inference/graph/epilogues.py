"""Elementwise nodes as stages of an epilogue, which a back end fuses into the loop that makes their input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilow.functions.batch_normalization import feature_axes
from minilow.inference.graph.views import NodeView
from minilow.kernels.reference.epilogues import ADD, AT_LEAST, AT_MOST, DIVIDE, LEAK, MULTIPLY


class Epilogue(NamedTuple):
    """Stages, each a kind and a term. A term is one number, or one for each channel on `axis`."""

    stages: list[tuple[int, Any]]
    axis: int | None = None


def epilogue_of(node: NodeView) -> Epilogue | None:
    """Return what a node does to its one input that is no constant, if stages can do that."""
    if node.op not in EPILOGUES or len(node.varying) != 1:
        return None
    with np.errstate(all="ignore"):
        return EPILOGUES[node.op](node)


def _arithmetic(node: NodeView) -> Epilogue | None:
    op, constant_first = node.op, not node.only_x_varies
    constant, x = node.inputs if constant_first else node.inputs[::-1]
    axes = [axis for axis, n in enumerate(constant.shape, -constant.ndim) if n > 1]
    if len(axes) > 1 or x.shape != node.y.shape or (op == "Divide" and constant_first):
        return None
    term = node.vector(0 if constant_first else 1)
    if op != "Subtract":
        stages = [({"Add": ADD, "Multiply": MULTIPLY, "Divide": DIVIDE}[op], term)]
    elif constant_first:
        stages = [(MULTIPLY, -1), (ADD, term)]
    else:
        stages = [(ADD, -term)]
    return Epilogue(stages, *axes)


def _clip(node: NodeView) -> Epilogue:
    bounds = (AT_LEAST, node.settings["x_min"]), (AT_MOST, node.settings["x_max"])
    return Epilogue([stage for stage in bounds if stage[1] is not None])


def _quantize(node: NodeView) -> Epilogue | None:
    format = node.operation.format
    if not (format.is_bytes and format.is_plain and format.gain == 1):
        return None
    centring = [(ADD, -format.zero)] if format.zero else []
    return Epilogue([*format.stages(), *centring, (MULTIPLY, format.step)])


def _batch_norm(node: NodeView) -> Epilogue | None:
    axes = feature_axes(node.x.ndim, node.inputs[1].ndim, node.settings["axis"])
    if not node.only_x_varies or len(axes) != 1:
        return None
    mean, slope, beta = node.operation.terms(*map(node.constant, range(1, 5)))
    return Epilogue([(ADD, -mean), (MULTIPLY, slope), (ADD, beta)], *axes)


def _prelu(node: NodeView) -> Epilogue | None:
    ndim = node.inputs[1].ndim
    if not node.only_x_varies or ndim > 1:
        return None
    stages = [(LEAK, node.vector(1))]
    if node.inputs[2:]:
        stages = [(ADD, -node.vector(2)), *stages, (ADD, node.vector(3))]
    return Epilogue(stages, 1 if ndim else None)


EPILOGUES: dict[str, Callable[[NodeView], Epilogue | None]] = {
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Divide"), _arithmetic),
    "Negative": lambda node: Epilogue([(MULTIPLY, -1)]),
    "ReLU": lambda node: Epilogue([(AT_LEAST, 0)]),
    "LeakyReLU": lambda node: Epilogue([(LEAK, node.settings["slope"])]),
    "Clip": _clip,
    "PReLU": _prelu,
    "Quantize": _quantize,
    "FixedBatchNormalization": _batch_norm,
}
