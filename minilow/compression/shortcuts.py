"""Finding the values that a model keeps as floats between its layers, and giving them quantisers."""

import collections
import functools
from collections.abc import Collection, Hashable

from minilow.compression.batches import StoredBatches
from minilow.core.link import Link
from minilow.core.variable import Variable
from minilow.functions.quantized_product import Product
from minilow.inference.tracing.stand_in import standing_in
from minilow.inference.tracing.tracer import Call, Trace, Value
from minilow.links.result_quantizers import Followed, result_quantizers
from minilow.quantizers.base import Quantize
from minilow.quantizers.learned import LearnedInteger
from minilow.utils.arguments import require

Site = tuple[str, str]  # a link's path, and a result's name there
_AVERAGES = ("Mean", "AveragePooling2D")
_MOVES = ("MaxPooling2D", "Reshape", "Transpose", "GetItem", "Pad", "Concat")  # which keep a step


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
    links, sets = dict(model.namedlinks()), _Sets()
    untouched = {path for path, link in original.namedlinks() if link in spared}
    layers = []
    for call in trace.calls:
        if call.function.label in _MOVES:
            for x in _varying(call):
                sets.join(x, call.outputs[0])
        elif isinstance(call.function, Product) and _awaits_step(links.get(call.caller), bits):
            layers.append(call.caller)
            sets.join(call.inputs[0], call.caller)
    wanted = []
    for value in _stored_floats(trace, bits):
        require(value in sites, "integer_only needs a model that defines forward, and not __call__")
        if sites[value][0] not in untouched:
            wanted.append(sites[value])
            sets.join(value, sites[value])
    quantizers = {sets.find(site): LearnedInteger(bits).to_device(model.device) for site in wanted}
    for path, name in wanted:
        results = result_quantizers(links[path])
        if not hasattr(results, name) or results[name].bits > bits:
            results.add_link(name, quantizers[sets.find((path, name))])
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
    quantizer = getattr(layer, "input_quantizer", None)
    is_new = isinstance(quantizer, LearnedInteger) and quantizer.signed is None and not quantizer.has_step
    return is_new and getattr(quantizer, "bits", None) == bits


def _stored_floats(trace: Trace, bits: int) -> list[Value]:
    """Return the values that meet others, are averaged or are read twice, and are not rounded yet."""
    readers: dict[Value, list[Call]] = collections.defaultdict(list)
    narrow: set[Value] = set()
    for call in trace.calls:
        inputs = _varying(call)
        for x in inputs:
            readers[x].append(call)
        is_quantizer = isinstance(call.function, Quantize) and call.function.quantizer.bits <= bits
        if is_quantizer or (call.function.label in _MOVES and len(inputs) == 1 and inputs[0] in narrow):
            narrow.update(call.outputs)

    def is_stored(y: Value) -> bool:
        calls = readers[y]
        return len(calls) > 1 or any(len(_varying(c)) > 1 or c.function.label in _AVERAGES for c in calls)

    results = [call.outputs[0] for call in trace.calls if len(call.outputs) == 1]
    return [y for y in results if y.array.dtype.kind == "f" and y not in narrow and is_stored(y)]
