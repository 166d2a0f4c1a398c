"""The records of constants, among them weights that are stored at the width of their quantiser."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minilow.inference.graph.nodes import (
    FLOATS,
    MAX_CONSTANT,
    FrozenStep,
    Spec,
    checked_array,
    checked_shape,
    require,
)
from minilow.inference.records.base import Record, quantizer_of
from minilow.quantizers import stored
from minilow.utils.arguments import choice, integer

MAX_TABLE_BITS = 16
MAX_CODE_BITS = 32


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Return unsigned integers as a stream of `bits` bits each, lowest bit first."""
    octets = codes.astype("<u4").reshape(-1, 1).view(np.uint8)
    return np.packbits(np.unpackbits(octets, axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack_codes(stream: np.ndarray, bits: int, shape: Any) -> np.ndarray:
    if 8 % bits == 0:  # many times as fast
        fields = [stream >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=1).ravel()[: math.prod(shape)].reshape(shape)
    digits = np.unpackbits(stream, count=math.prod(shape) * bits, bitorder="little").reshape(-1, bits)
    octets = np.zeros((len(digits), 1 if bits <= 8 else 2 if bits <= 16 else 4), np.uint8)
    octets[:, : -(-bits // 8)] = np.packbits(digits, axis=1, bitorder="little")
    return octets.view(f"<u{octets.shape[1]}").reshape(shape)


def _constant(step: FrozenStep) -> Spec:
    value = step.arrays["value"]
    return Spec(checked_shape(value.shape, MAX_CONSTANT), value.dtype.name)


def _codes(step: FrozenStep, bits: int) -> Spec:
    shape = checked_shape(step.settings["shape"], MAX_CONSTANT)
    checked_array(step, "codes", "uint8", (-(-math.prod(shape) * bits // 8),))
    return Spec(shape, choice("dtype", step.settings["dtype"], FLOATS))


def _table_weight(step: FrozenStep) -> Spec:
    bits = integer("bits", step.settings["bits"], 1, MAX_TABLE_BITS)
    spec = _codes(step, bits)
    rows = 1 if len(step.arrays["table"]) == 1 else spec.shape[0]
    checked_array(step, "table", spec.dtype, (rows, 2**bits))
    return spec


def _look_up(step: FrozenStep) -> np.ndarray:
    table, shape = step.arrays["table"], step.settings["shape"]
    codes = unpack_codes(step.arrays["codes"], step.settings["bits"], shape)
    return np.take_along_axis(table, codes.reshape(len(table), -1), axis=1).reshape(shape)


def _coded_weight(step: FrozenStep) -> Spec:
    spec = _codes(step, integer("bits", quantizer_of(step.settings["quantizer"]).bits, 1, MAX_CODE_BITS))
    integer("axis", step.settings["axis"], -len(spec.shape), len(spec.shape) - 1)
    require(_decode(step).shape == spec.shape, "the scales do not fit the codes")
    return spec


def _decode(step: FrozenStep) -> np.ndarray:
    quantizer = quantizer_of(step.settings["quantizer"])
    codes = unpack_codes(step.arrays["codes"], quantizer.bits, step.settings["shape"])
    with np.errstate(all="ignore"):
        values = stored.from_codes(quantizer, step.arrays | {"codes": codes}, step.settings["axis"])
        return np.ascontiguousarray(values, step.settings["dtype"])


def _record(name: str, settings: tuple[str, ...], arrays: Any, shape: Any, value: Any) -> Record:
    return Record(name, None, settings, shape, run=lambda step: lambda: value(step), arrays=arrays)


RECORDS = [
    CONSTANT := _record("Constant", (), ("value",), _constant, lambda step: step.arrays["value"]),
    _record("TableWeight", ("shape", "dtype", "bits"), ("codes", "table"), _table_weight, _look_up),
    _record("CodedWeight", ("shape", "dtype", "quantizer", "axis"), None, _coded_weight, _decode),
]
