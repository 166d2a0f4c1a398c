"""Quantisers as JSON, and constants stored at the width of their quantiser."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minilow import quantizers
from minilow.inference.graph import (
    FLOATS,
    MAX_CONSTANT,
    MAX_ELEMENTS,
    Operation,
    Spec,
    Step,
    checked_array,
    checked_shape,
    leaves,
    require,
)
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import Quantizer
from minilow.quantizers.formats import BlockFormat
from minilow.utils.arguments import choice, integer

QUANTIZERS: dict[str, type] = {
    "ActivationBinarizer": ActivationBinarizer,
    **{name: getattr(quantizers, name) for name in quantizers.__all__ if name != "Quantizer"},
}
_ELEMENTWISE = ("Sign", "Step", "ActivationBinarizer", "DoReFaActivation")
MAX_TABLE_BITS = 16
MAX_CODE_BITS = 32


def is_built_in(quantizer: Quantizer) -> bool:
    return type(quantizer) in QUANTIZERS.values()


def describe(quantizer: Any) -> dict[str, Any] | None:
    """Return what `rebuild` needs to evaluate a built-in quantiser."""
    if quantizer is None:
        return None
    name = type(quantizer).__name__
    if not is_built_in(quantizer):
        raise ValueError(f"its quantiser, {name}, is not one of minilow's, and a frozen model holds no code")
    if name == "ActivationBinarizer":
        return {"name": name, "rho": quantizer.rho.array.item(), "tau": quantizer.tau.array.tolist()}
    if name in ("Sign", "Step"):
        return {"name": name, "zero": quantizer.zero}
    return {"name": name, **quantizer._settings()}


def rebuild(description: dict[str, Any] | None) -> Any:
    if description is None:
        return None
    settings = dict(description)
    kind = QUANTIZERS[choice("the quantiser", settings.pop("name", None), QUANTIZERS)]
    if kind is not ActivationBinarizer:
        sizes = [n for n in leaves(list(settings.values())) if isinstance(n, int)]
        require(max(sizes, default=0) <= MAX_ELEMENTS, f"{description} passes the limit of {MAX_ELEMENTS}")
        return kind(**settings)
    binarizer = ActivationBinarizer(len(settings["tau"]))
    binarizer.rho.array = np.array([float(settings["rho"])])
    binarizer.tau.array = np.array([float(value) for value in settings["tau"]])
    binarizer.initialized = True
    return binarizer


def checked_quantizer(description: dict[str, Any] | None, x: Spec, axis: int) -> None:
    """Raise unless the quantiser can take `x`, whose channels are on `axis`."""
    quantizer = rebuild(description)
    choice("the input's dtype", x.dtype, FLOATS)
    if isinstance(quantizer, ActivationBinarizer):
        channels = len(quantizer.tau)
        require(len(x.shape) > 1 and x.shape[axis] == channels, f"{x.shape} must have {channels} channels")


def is_elementwise(description: dict[str, Any] | None) -> bool:
    """Return whether the quantiser is one that never reads a scale off its input."""
    return description is None or description["name"] in _ELEMENTWISE


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Return unsigned integers as a stream of `bits` bits each, lowest bit first."""
    octets = codes.astype("<u4").reshape(-1, 1).view(np.uint8)
    return np.packbits(np.unpackbits(octets, axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack_codes(stream: np.ndarray, bits: int, shape: Any) -> np.ndarray:
    digits = np.unpackbits(stream, count=math.prod(shape) * bits, bitorder="little").reshape(-1, bits)
    octets = np.zeros((len(digits), 1 if bits <= 8 else 2 if bits <= 16 else 4), np.uint8)
    octets[:, : -(-bits // 8)] = np.packbits(digits, axis=1, bitorder="little")
    return octets.view(f"<u{octets.shape[1]}").reshape(shape)


def stored_weight(quantizer: Any, W: np.ndarray, axis: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the op, settings and arrays of the smallest step that gives exactly the quantised `W`."""
    values = quantizer._along(W, axis)
    settings: dict[str, Any] = {"shape": list(W.shape), "dtype": W.dtype.name}
    coded = is_built_in(quantizer) and isinstance(quantizer, BlockFormat) and quantizer.bits < MAX_CODE_BITS
    if coded and (arrays := _to_codes(quantizer, quantizer._view(W, axis))):
        codes = quantizer._unview(arrays["codes"], axis)
        settings |= {"quantizer": describe(quantizer), "axis": axis}
        return "CodedWeight", settings, arrays | {"codes": pack_codes(codes, quantizer.bits)}
    for rows in (1, len(W)):
        found = [np.unique(row, return_inverse=True) for row in values.reshape(rows, -1)]
        bits = max(1, (max(len(levels) for levels, _ in found) - 1).bit_length())
        small = rows * 2**bits * W.itemsize + W.size * bits / 8 < W.nbytes
        if small and bits <= min(quantizer.bits, MAX_TABLE_BITS):
            table = np.stack([np.pad(levels, (0, 2**bits - len(levels))) for levels, _ in found])
            stream = pack_codes(np.stack([indices for _, indices in found]), bits)
            return "TableWeight", settings | {"bits": bits}, {"codes": stream, "table": table}
    return "Constant", {}, {"value": values}


def _to_codes(quantizer: BlockFormat, W: np.ndarray) -> dict[str, np.ndarray] | None:
    try:
        return quantizer._to_codes(W)
    except ValueError:  # an infinity, or a float64 that float32 scales cannot give back
        return None


def _constant(step: Step) -> Spec:
    value = step.arrays["value"]
    return Spec(checked_shape(value.shape, MAX_CONSTANT), value.dtype.name)


def _codes(step: Step, bits: int) -> Spec:
    shape = checked_shape(step.settings["shape"], MAX_CONSTANT)
    checked_array(step, "codes", "uint8", (-(-math.prod(shape) * bits // 8),))
    return Spec(shape, choice("dtype", step.settings["dtype"], FLOATS))


def _table_weight(step: Step) -> Spec:
    bits = integer("bits", step.settings["bits"], 1, MAX_TABLE_BITS)
    spec = _codes(step, bits)
    rows = 1 if len(step.arrays["table"]) == 1 else spec.shape[0]
    checked_array(step, "table", spec.dtype, (rows, 2**bits))
    return spec


def _look_up(step: Step) -> np.ndarray:
    table, shape = step.arrays["table"], step.settings["shape"]
    codes = unpack_codes(step.arrays["codes"], step.settings["bits"], shape)
    return np.take_along_axis(table, codes.reshape(len(table), -1), axis=1).reshape(shape)


def _coded_weight(step: Step) -> Spec:
    spec = _codes(step, integer("bits", rebuild(step.settings["quantizer"]).bits, 1, MAX_CODE_BITS))
    integer("axis", step.settings["axis"], -len(spec.shape), len(spec.shape) - 1)
    require(_decode(step).shape == spec.shape, "the scales do not fit the codes")
    return spec


def _decode(step: Step) -> np.ndarray:
    quantizer, axis = rebuild(step.settings["quantizer"]), step.settings["axis"]
    codes = quantizer._view(unpack_codes(step.arrays["codes"], quantizer.bits, step.settings["shape"]), axis)
    with np.errstate(all="ignore"):
        values = quantizer._from_codes(step.arrays | {"codes": codes})
        return np.ascontiguousarray(quantizer._unview(values, axis), step.settings["dtype"])


CONSTANTS = {
    "Constant": Operation((), _constant, lambda step: lambda: step.arrays["value"], ("value",)),
    "TableWeight": Operation(
        ("shape", "dtype", "bits"), _table_weight, lambda step: lambda: _look_up(step), ("codes", "table")
    ),
    "CodedWeight": Operation(
        ("shape", "dtype", "quantizer", "axis"), _coded_weight, lambda step: lambda: _decode(step), None
    ),
}
