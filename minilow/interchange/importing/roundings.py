"""The second pass. Quantisers become nodes with a `Rounding`, and move down to the layers that read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.variable import as_variable
from minilow.interchange.importing.draft import Draft, Rule
from minilow.interchange.importing.operators import levels
from minilow.interchange.importing.operators.levels import Rounding
from minilow.interchange.importing.running import evaluate, numbers
from minilow.interchange.network import NetworkNode

ROUNDING = "minilow.Rounding"
QUANTIZERS = "Quant", "IntQuant", "BipolarQuant", "QuantizeLinear", "DequantizeLinear"
# The operators whose result is the same whether a rounding comes before or after them.
_MOVES = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace")
_PICKS = ("Slice", "Split", "Gather", "Expand", "Tile", "Pad", "MaxPool")


def rounding_of(draft: Draft, name: str) -> tuple[str, Rounding] | None:
    """For a value that a Rounding makes, return that and what it rounds."""
    node = draft.maker(name, ROUNDING)
    return (node.reads[0], node.attributes["rounding"]) if node else None


def _rounded(draft: Draft, node: NetworkNode, x: str | np.ndarray, rounding: Rounding) -> NetworkNode:
    found = rounding_of(draft, x) if isinstance(x, str) else None
    if (
        found
        and not found[1].dtype
        and found[1].span == rounding.span
        and found[1].has_grid(rounding.step, rounding.zero)
    ):
        x, rounding = found[0], dataclasses.replace(found[1], dtype=rounding.dtype)  # again changes nothing
    return draft.replace(node, ROUNDING, x, rounding=rounding)


def _of_settings(describe: Callable[..., Rounding]) -> Rule:
    return lambda draft, node: _rounded(
        draft, node, node.reads[0], describe(*draft.settings(node.reads[1:]), **node.attributes)
    )


def _quantize_linear(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    x, *others = node.reads
    settings = draft.settings(others)
    if (
        x not in draft.constants and settings[0].size > 1
    ):  # where those scales go depends on the input's shape
        return None
    shape = draft.constants[x].shape if x in draft.constants else ()
    return _rounded(draft, node, x, levels.of_quantize_linear(shape, *settings, **node.attributes))


def _dequantize_linear(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    x, scale, zero = *node.reads[:2], "".join(node.reads[2:])
    if (
        not all(name in draft.constants for name in (scale, zero or scale))
        or node.attributes.get("output_dtype", 1) > 1
    ):
        return None
    settings = [draft.constants[scale], draft.constants[zero] if zero else np.zeros((), np.int8)]
    if settings[0].dtype != np.float32 or "int" not in settings[1].dtype.name:
        return None
    if x not in draft.constants and max(each.size for each in settings) > 1:
        return None
    shape = draft.constants[x].shape if x in draft.constants else ()
    layout = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    step, offset = levels.grid(*(levels.spread(each, shape, *layout) for each in settings))
    found = rounding_of(draft, x)
    if found and found[1].dtype and found[1].has_grid(step, offset):
        return _rounded(draft, node, found[0], dataclasses.replace(found[1], dtype=None))
    if not levels.is_usable(step):
        return None
    if x in draft.constants:
        return _stored(draft, node, numbers(draft.constants[x]), step, offset)
    dtype = settings[1].dtype if zero else np.dtype(draft.network.inputs.get(x, (0, np.int32))[1])
    if dtype.itemsize > 1:
        return None
    # Rounding these floats again changes nothing, and lets a layer multiply the integers.
    floats = draft.emit("Mul", draft.emit("Sub", draft.emit("Cast", x, to=1), offset), step)
    return _rounded(draft, node, floats, Rounding(step, offset, levels.span_of_type(dtype.name)))


def _stored(
    draft: Draft, node: NetworkNode, codes: np.ndarray, step: np.ndarray, zero: np.ndarray
) -> NetworkNode | None:
    """Weights that are stored as integers get the fewest bits that hold them, and no needless zero point."""
    if codes.dtype.itemsize > 1 or not codes.size:
        return None
    centred = codes - zero
    span = min(int(centred.min()), -1), max(int(centred.max()), 1)
    if span[0] >= -128 and span[1] <= 127:
        return _rounded(draft, node, centred * step, Rounding(*levels.grid(step, 0), span))
    return _rounded(draft, node, centred * step, Rounding(step, zero, levels.span_of_type(codes.dtype.name)))


def _clip(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """Between QuantizeLinear and its inverse, it makes a narrower integer."""
    found = rounding_of(draft, node.reads[0])
    if not (found and found[1].dtype and found[1].span) or node.attributes:
        return None
    ends: list[Any] = [
        draft.scalar(name) if name else end for name, end in zip([*node.reads[1:], "", ""], found[1].span)
    ]
    if None in ends:
        return None
    low, high = np.clip(found[1].span, *ends).astype(int).tolist()
    return _rounded(draft, node, found[0], dataclasses.replace(found[1], span=(low, high)))


def _pools_within_steps(node: NetworkNode, rounding: Rounding) -> bool:
    return node.op == "MaxPool" and set(rounding.step.shape[-len(node.attributes["kernel_shape"]) :]) == {1}


def _fill(draft: Draft, pad: NetworkNode) -> float | None:
    """Return the number that a Pad adds, if that is a constant."""
    given = "".join(pad.reads[2:3])
    return draft.scalar(given) if given else pad.attributes.get("value", 0)


def _is_level(rounding: Rounding, value: float) -> bool:
    return rounding.is_uniform and rounding(as_variable(np.array(value, np.float32))).array == value


def _move(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """Round after this node and not before it."""
    found = rounding_of(draft, node.reads[0])
    if found is None or (any(node.outputs[1:]) and node.op != "Split"):
        return None
    (x, rounding), others = found, list[object](node.reads[1:])
    mode = node.attributes.get("mode", "constant" if node.op == "Pad" else "")
    if mode == "constant":
        fill = _fill(draft, node)
        if fill is None or not rounding.is_uniform:
            return None
        if rounding.dtype:
            fill = ((fill - rounding.zero) * rounding.step).item()
            others[1:2] = [np.float32(fill)]
        if not _is_level(dataclasses.replace(rounding, dtype=None), fill):
            return None
    if x in draft.constants and not all(name in draft.constants for name in filter(None, node.reads)):
        return None  # such as a table of embeddings
    if x in draft.constants and not rounding.is_uniform and node.op not in ("Split", "MaxPool"):
        whole = (np.broadcast_to(each, draft.shape(x)) for each in (rounding.step, rounding.zero))
        step, zero = (
            np.asarray(evaluate(node, [each, *draft.settings(node.reads[1:])])[0]) for each in whole
        )
        rounding = dataclasses.replace(rounding, step=step, zero=zero)
    elif not (rounding.is_uniform or _pools_within_steps(node, rounding)):
        return None
    moved = draft.replace(node, node.op, x, *others, **node.attributes)
    draft.add(moved := moved._replace(outputs=[draft.new_name() for _ in node.outputs]))
    *earlier, last = (
        _rounded(draft, node._replace(outputs=[y]), source, rounding)
        for y, source in zip(node.outputs, moved.outputs)
        if y
    )
    for each in earlier:
        draft.add(each)
    return last


def _resize(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    return _move(draft, node) if node.attributes.get("mode", "nearest") == "nearest" else None


def _unpadded(draft: Draft, name: str) -> tuple[str, np.ndarray] | None:
    """For images with zeros around them, return the images alone and the widths."""
    node = draft.makers.get(name)
    if node and (
        node.op == "minilow.MinMax" or (node.op == ROUNDING and _is_level(node.attributes["rounding"], 0))
    ):
        inner = _unpadded(draft, node.reads[0])
        return inner and (draft.emit(node.op, inner[0], **node.attributes), inner[1])
    if (
        node is None
        or node.op != "Pad"
        or any(node.reads[3:])
        or node.attributes.get("mode", "constant") != "constant"
    ):
        return None
    widths = node.attributes.get("pads", draft.constants.get("".join(node.reads[1:2])))
    if widths is None or _fill(draft, node) != 0:
        return None
    widths = np.reshape(widths, (2, -1))
    return None if widths[:, :2].any() or widths.min() < 0 else (node.reads[0], widths[:, 2:].ravel())


def _conv(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """Take in a Pad with zeros, which would otherwise copy the images, or keep bits off their kernel."""
    found = None if "SAME" in node.attributes.get("auto_pad", "") else _unpadded(draft, node.reads[0])
    if found is None:
        return None
    padding = {"pads": (found[1] + node.attributes.get("pads", 0)).tolist(), "auto_pad": "NOTSET"}
    return draft.replace(node, "Conv", found[0], *node.reads[1:], **node.attributes | padding)


def _shape(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    found = rounding_of(draft, node.reads[0])
    return node._replace(reads=[found[0]]) if found else None


RULES: dict[str, Rule] = {
    **dict.fromkeys(_MOVES + _PICKS, _move),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Quant", "IntQuant"), _of_settings(levels.of_quant)),
    "BipolarQuant": _of_settings(levels.of_bipolar_quant),
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
    "Clip": _clip,
    "Shape": _shape,
    "Conv": _conv,
}
