"""A table of what quantising costs each layer."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.compression.summary import kind_of
from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook
from minilow.core.link import Link
from minilow.cuda import Array
from minilow.functions.quantized_product import FULL, Product
from minilow.functions.recurrence import Recurrence
from minilow.inference.tracing.stand_in import example_arrays, standing_in
from minilow.inference.tracing.tracer import Call
from minilow.quantizers.base import Quantize, Quantizer, active
from minilow.quantizers.clipping import count_clipped
from minilow.quantizers.precision import Precision
from minilow.utils.tables import print_table

# The key in a row, its heading, and how it is printed.
_COLUMNS = (
    ("layer", "layer", ""),
    ("kind", "kind", ""),
    ("input_bits", "input bits", ""),
    ("weight_bits", "weight bits", ""),
    ("snr", "SNR (dB)", ".1f"),
    ("snr_alone", "alone (dB)", ".1f"),
    ("input_clipped", "inputs clipped", ".3%"),
    ("weight_clipped", "weights clipped", ".3%"),
)


def error_report(
    model: Link, example: Array | tuple[Array, ...], original: Link | None = None
) -> list[dict[str, Any]]:
    """Print each layer's error in evaluation, against the same model with every quantiser switched off.

    There is a row for each product, recurrent cell and quantiser that stands alone or on an output. The rows
    are also returned, as dicts:

        layer, kind                      its path and its class
        input_bits, weight_bits          the widths of its operands
        snr                              10·log₁₀(Σ y² / Σ (ŷ − y)²) for its output ŷ, and y in floats
        snr_alone                        the same when it is given the float model's input
        input_clipped, weight_clipped    the share of values beyond the range, or None if no range is fixed

    `snr` includes the error of all the layers before, and `snr_alone` shows where it arises; each bit is
    worth about 6 dB, and no error gives infinity. `example` is a batch, or a tuple of them. `model` is left
    unchanged. The layers that take no precision, such as BiRealLinear, have no row, and stay binary in both.

    `minilow.quantize` leaves the weights rounded, so switching their quantisers off shows no error of theirs.
    Give the model that it started from as `original`, which is then the one that runs in floats.
    """
    rows = layer_errors(model, example, original)
    print_errors(rows)
    return rows


def layer_errors(
    model: Link, example: Array | tuple[Array, ...], original: Link | None
) -> list[dict[str, Any]]:
    with standing_in(model if original is None else original, example) as stand_in, _InFloats():
        arrays = example_arrays(example)
        exact = _shown(stand_in.trace([x.copy() for x in arrays], keep=True).calls)
    with standing_in(model, example) as stand_in, cuda.using_device(model.device):
        rounded = _shown(stand_in.trace([x.copy() for x in arrays], keep=True).calls)
        if original is not None:  # which may lack the quantisers of shortcuts
            known = {call.caller for call in exact}
            rounded = [x for x in rounded if x.caller in known or not isinstance(x.function, Quantize)]
        if list(map(_outline, exact)) != list(map(_outline, rounded)):
            raise ValueError("model must run the same layers on the same shapes in floats, but it does not")
        links = dict(stand_in.model.namedlinks())
        layers: dict[tuple[str, str], _Tally] = collections.defaultdict(_Tally)
        for call, in_floats in zip(rounded, exact):
            alone = isinstance(call.function, Quantize)
            kind = type(call.function.quantizer).__name__ if alone else kind_of(call, links.get(call.layer))
            layers[call.layer or call.caller, kind].add(call, in_floats)
    return [{"layer": path, "kind": kind, **tally.row()} for (path, kind), tally in layers.items()]


def print_errors(rows: list[dict[str, Any]]) -> None:
    cells = [
        ["" if row[key] is None else format(row[key], form) for key, _, form in _COLUMNS] for row in rows
    ]
    print_table([[heading for _, heading, _ in _COLUMNS], *cells], range(2, len(_COLUMNS)))


class _Unchanged(Quantizer):
    def quantize(self, x: Array) -> Array:
        return x


class _InFloats(FunctionHook):
    """Takes the quantisers from each Function, so that those outside any link are reached too."""

    name = "minilow.InFloats"

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        if isinstance(function, Quantize):
            function.quantizer = _Unchanged()
        elif isinstance(function, Product):  # its output's quantiser runs afterwards, as a Quantize
            function.precision = Precision(output=function.precision.output)
        elif isinstance(function, Recurrence):
            function.sides = [side._replace(precision=FULL) for side in function.sides]


def _shown(calls: list[Call]) -> list[Call]:
    return [call for call in calls if isinstance(call.function, (Quantize, Product, Recurrence))]


def _outline(call: Call) -> object:
    return type(call.function), call.caller, [x.array.shape for x in call.inputs if x.varies]


def _operands(call: Call) -> Iterator[tuple[str, Quantizer | None, Array]]:
    """Yield each operand's slot, quantiser and values. A cell's outputs are its hidden states."""
    function = call.function
    arrays = [x.array for x in call.inputs]
    if isinstance(function, Quantize):
        yield "input", function.quantizer, arrays[0]
    elif isinstance(function, Product):
        yield from zip(("input", "weight"), function.quantizers, function.arranged(*arrays[:2]))
    else:
        for side, x in zip(function.sides, (arrays[0], call.outputs[0].array)):
            yield "input", active(side.precision.input), x
            yield "weight", active(side.precision.weight), arrays[side.weight]


class _Tally:
    """Sums over all the calls of one layer."""

    def __init__(self) -> None:
        self.bits: dict[str, int] = {}
        self.sums: dict[str, float] = collections.defaultdict(float)

    def add(self, call: Call, in_floats: Call) -> None:
        y = in_floats.outputs[0].array.astype(np.float64)
        exact = (x for x in in_floats.inputs if x.varies)
        alone = call.function.forward(tuple((next(exact) if x.varies else x).array for x in call.inputs))[0]
        for name, values in (("signal", y), ("noise", call.outputs[0].array - y), ("own noise", alone - y)):
            self.sums[name] += float((values * values).sum())
        for slot, quantizer, x in _operands(call):
            self.bits[slot] = 8 * x.itemsize if quantizer is None else quantizer.bits
            if (count := count_clipped(quantizer, x)) is not None:
                self.sums[f"{slot} clipped"] += count
                self.sums[f"{slot} size"] += x.size

    def row(self) -> dict[str, object]:
        sums = self.sums
        slots = ("input", "weight")
        shares = [sums[f"{x} clipped"] / sums[f"{x} size"] if sums[f"{x} size"] else None for x in slots]
        ratios = [decibels(sums["signal"], sums[noise]) for noise in ("noise", "own noise")]
        return dict(zip((key for key, *_ in _COLUMNS[2:]), (*map(self.bits.get, slots), *ratios, *shares)))


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two sums of squares, which is infinite if there is no noise."""
    with np.errstate(all="ignore"):
        return float(10 * np.log10(signal / np.float64(noise))) if noise else math.inf
