"""Finding the values that a model keeps as floats between its layers, and giving them quantisers."""

import collections
import functools
import math
from collections.abc import Collection, Hashable
from typing import Any

from minilow.compression.batches import StoredBatches
from minilow.core.link import Link
from minilow.core.variable import Variable
from minilow.functions.quantized_product import Product
from minilow.inference.tracing.stand_in import standing_in
from minilow.inference.tracing.tracer import Call, Trace, Value
from minilow.links.result_quantizers import Followed, result_quantizers
from minilow.quantizers.base import Quantize
from minilow.quantizers.learned import LearnedInteger, learned_in
from minilow.utils.arguments import require

Site = tuple[str, str]  # a link's path, and a result's name there
_AVERAGES = ("Mean", "AveragePooling2D")
_MOVES = ("MaxPooling2D", "Reshape", "Transpose", "GetItem", "Pad", "Concat")  # which keep a step
# With rounded inputs, C has a table for each of these, or for a softmax stores bytes.
_CURVES = ("Sigmoid", "Tanh", "SiLU", "Mish", "Softmax")
_CURVE_BITS = 8  # at least, since nothing multiplies these inputs


class _Sets:
    """Disjoint sets, each of which goes by one of its members."""

    def __init__(self) -> None:
        self.parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        while member in self.parents:
            member = self.parents[member]
        return member

    def join(self, first: Hashable, second: Hashable) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self.parents[second] = first


def round_stored_values(
    original: Link, model: Link, bits: int, spared: Collection[Link], batches: StoredBatches
) -> None:
    """In `model`, a copy of `original`, give a quantiser to each value that would be stored as floats.

    Values share one if they are only moved or joined into each other, and so do the layers that read them.
    So each is stored once, and rounded once. The original's `spared` links stay as they are.
    """
    trace, sites = _traced(original, batches)
    links = dict(model.namedlinks())
    sets = _Sets()
    untouched = {path for path, link in original.namedlinks() if link in spared}
    layers = []
    for call in trace.calls:
        if call.function.label in _MOVES:
            for x in _varying(call):
                sets.join(x, call.outputs[0])
        elif isinstance(call.function, Product) and _awaits_step(links.get(call.caller), bits):
            layers.append(call.caller)
            sets.join(call.inputs[0], call.caller)
    wanted: dict[Site, int] = {}
    for value, width in _wanted_bits(trace, bits).items():
        require(value in sites, "integer_only needs a model that defines forward, and not __call__")
        if sites[value][0] not in untouched:
            wanted[sites[value]] = width
            sets.join(value, sites[value])

    quantizers: dict[Hashable, LearnedInteger] = {}
    for site in sorted(wanted, key=wanted.__getitem__):  # the narrowest member decides for its set
        if sets.find(site) not in quantizers:
            quantizers[sets.find(site)] = LearnedInteger(wanted[site]).to_device(model.device)
    for path, name in wanted:
        quantizer = quantizers[sets.find((path, name))]
        results = result_quantizers(links[path])
        if not hasattr(results, name) or results[name].bits > quantizer.bits:
            results.add_link(name, quantizer)
    for path in layers:
        if path not in untouched and sets.find(path) in quantizers:
            links[path].input_quantizer = quantizers[sets.find(path)]


def _traced(model: Link, batches: StoredBatches) -> tuple[Trace, dict[Value, Site]]:
    """Return a trace of the model without any earlier rounding of results, and where each value is made."""
    sites: dict[Value, Site] = {}

    def note(path: str, name: str, y: Variable) -> Variable:
        sites.setdefault(y.traced, (path, name))
        return y

    with standing_in(model, batches.example()) as stand_in:
        for path, link in list(stand_in.model.namedlinks()):
            link.forward = Followed(link.forward, functools.partial(note, path))
        return stand_in.trace(list(next(iter(batches)))), sites


def _varying(call: Call) -> list[Value]:
    return [x for x in call.inputs if x.varies]


def _awaits_step(layer: Link | None, bits: int) -> bool:
    """Return whether `quantize` has just given the layer's input a quantiser, which may so be replaced."""
    own: Any = getattr(layer, "input_quantizer", None)
    if layer is None or own not in learned_in(layer):
        return False
    return own.signed is None and not own.has_step and own.bits == bits


def _wanted_bits(trace: Trace, bits: int) -> dict[Value, int]:
    """Return the floats that need rounding, or a narrower one than they have, and to how many bits."""
    readers: dict[Value, list[Call]] = collections.defaultdict(list)
    for call in trace.calls:
        for x in _varying(call):
            readers[x].append(call)
    present = _present_bits(trace)
    before_layers = _before_layers(trace)
    wanted = {}
    for call in trace.calls:
        y = call.outputs[0]
        if len(call.outputs) > 1 or y.array.dtype.kind != "f":
            continue
        if len(readers[y]) > 1 or any(map(_needs_stored_inputs, readers[y])):
            wanted[y] = bits
        elif y in before_layers and readers[y][0].function.label in _CURVES:
            wanted[y] = max(bits, _CURVE_BITS)
    return {y: width for y, width in wanted.items() if present.get(y, math.inf) > width}


def _needs_stored_inputs(call: Call) -> bool:
    return len(_varying(call)) > 1 or call.function.label in _AVERAGES


def _present_bits(trace: Trace) -> dict[Value, int]:
    """Return the values that the model rounds already, each with its bits."""
    present: dict[Value, int] = {}
    for call in trace.calls:
        inputs = _varying(call)
        if isinstance(call.function, Quantize):
            present[call.outputs[0]] = call.function.quantizer.bits
        elif call.function.label in _MOVES and len(inputs) == 1 and inputs[0] in present:
            present[call.outputs[0]] = present[inputs[0]]
    return present


def _before_layers(trace: Trace) -> set[Value]:
    """Return the values on which some layer's input depends."""
    found: set[Value] = set()
    for call in reversed(trace.calls):
        if isinstance(call.function, Product) or not found.isdisjoint(call.outputs):
            found.update(_varying(call))
    return found
