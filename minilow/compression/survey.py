"""Finding out from a trace in which order a model's layers run, and what else depends on their values."""

import collections
import math
from dataclasses import dataclass

from minilow.compression.batches import StoredBatches, run_on
from minilow.core.link import Link
from minilow.cuda import Array
from minilow.functions.batch_normalization import FixedBatchNormalization, feature_axes
from minilow.functions.convolution import Convolution2D
from minilow.functions.embedding import EmbedID
from minilow.functions.products import Linear
from minilow.functions.quantized_product import Product
from minilow.functions.recurrence import Recurrence
from minilow.inference.graph.nodes import leaves
from minilow.inference.tracing.stand_in import named_state, standing_in
from minilow.inference.tracing.tracer import Call, Trace, Value
from minilow.links.quantized import QuantizedLink
from minilow.utils.arguments import require


@dataclass
class LayerUse:
    """How a model uses one of its layers. Paths are those of `named_state`.

    Attributes:
        is_first: Whether it is the first layer to run.
        is_outer: Whether it is that, or the last, or an embedding.
        is_dense: Whether it is a dense layer or an embedding, whose weights can have groups.
        takes_tokens: Whether it is a dense layer that gets several vectors for each sample.
        is_head: Whether it takes tokens, is the last and widens them, as into a score for each word.
        groups: Those of a convolution's channels.
        weight: The path of its weight, or '' unless the values may change with no effect on anything but the
            layers that have the same path here.
        shift: The path of a vector that shifts its outputs and nothing else, or ''. That is its bias, or else
            the running mean of a batch norm, which is subtracted.
    """

    is_first: bool = False
    is_outer: bool = False
    is_dense: bool = False
    takes_tokens: bool = False
    is_head: bool = False
    groups: int = 1
    weight: str = ""
    shift: str = ""
    shift_is_subtracted: bool = False


def survey(model: Link, layers: list[QuantizedLink], batches: StoredBatches) -> dict[str, LayerUse]:
    """Return the use of those `layers` that the data reach, by path and in the order of their first calls."""
    paths = {link: path for path, link in model.namedlinks()}
    found = _Survey(model, {paths[layer] for layer in layers})
    with standing_in(model, batches.example()) as stand_in:
        for inputs in batches:
            trace = run_on(lambda *arrays: stand_in.trace(list(arrays), with_makers=True), inputs)
            found.add(trace)
            if found.wanted <= found.uses.keys():
                break
        for _, _, link in stand_in.copies[1:]:
            require(
                link not in paths,
                f"the model calls {paths.get(link)} from a lambda or a closure, so a copy of it would still "
                "run the original's layer: use a method instead",
            )
    return found.result()


class _Survey:
    """Gathers the weights and shifts that each layer has used, and the roles in which each array was read.

    A weight's role is the kind of its product, a shift's is its layer, and any other is None. An array may
    change if it has only one role.
    """

    def __init__(self, model: Link, wanted: set[str]) -> None:
        self.wanted = wanted
        self.links = dict(model.namedlinks())
        self.state = named_state(model)
        self.uses: dict[str, LayerUse] = {}
        self.weights: dict[str, set[str]] = collections.defaultdict(set)  # by layer
        self.shifts: dict[str, set[str]] = collections.defaultdict(set)
        self.readers: dict[str, set[object]] = collections.defaultdict(set)  # by array

    def add(self, trace: Trace) -> None:
        # None stands for the caller, who reads the outputs.
        readers: dict[Value, list[Call | None]] = collections.defaultdict(list)
        for y in leaves(trace.outputs):
            readers[y].append(None)
        for call in trace.calls:
            for x in call.inputs:
                readers[x].append(call)
        roles: dict[tuple[int, Value], object] = {}
        products = [(layer, call) for call in trace.calls if (layer := self._layer_of(call))]
        for number, (layer, call) in enumerate(products):
            if layer in self.wanted:
                use = self.uses.setdefault(layer, LayerUse())
                use.is_first |= number == 0
                use.is_outer |= number in (0, len(products) - 1) or isinstance(call.function, EmbedID)
                use.is_dense |= isinstance(call.function, (Linear, EmbedID))
                use.takes_tokens |= _takes_tokens(call, trace.inputs[0].array)
                use.is_head |= use.takes_tokens and number == len(products) - 1 and _widens(call)
                roles |= self._add_product(layer, call, readers[call.outputs[0]])
        for x, calls in readers.items():
            for source in _sources(x):
                self.readers[source.path] |= {roles.get((id(call), x)) for call in calls}

    def _add_product(
        self, layer: str, call: Call, readers: list[Call | None]
    ) -> dict[tuple[int, Value], object]:
        """Note the weight and the shift of a call. Return the roles in which calls read those two."""
        use = self.uses[layer]
        W = call.inputs[1]
        own = getattr(self.links[layer], "W", None)
        is_own = own is not None and W.path and self.state[W.path] is own.array
        if not (is_own and isinstance(call.function, (Linear, Convolution2D))):
            self.weights[layer].add("")
            return {}
        use.groups = getattr(call.function, "groups", 1)
        self.weights[layer].add(W.path)
        roles: dict[tuple[int, Value], object] = {(id(call), W): (type(call.function), use.groups)}
        user, shift = _shift_of(call, readers)
        self.shifts[layer].add(shift.path if shift else "")
        if shift:
            use.shift_is_subtracted = user is not call
            roles[id(user), shift] = layer
        return roles

    def _layer_of(self, call: Call) -> str:
        """Return the path of the layer whose product this is, or ''."""
        path = ""
        if isinstance(call.function, (Product, EmbedID)):
            path = call.caller
        elif isinstance(call.function, Recurrence):  # an RNN runs its cells without calling them
            path = call.inputs[call.function.sides[0].weight].path.rpartition("/")[0] or "/"
        return path if isinstance(self.links.get(path), QuantizedLink) else ""

    def result(self) -> dict[str, LayerUse]:
        owners = collections.defaultdict(set)
        for path, array in self.state.items():
            owners[id(array)].add(self.links[path.rpartition("/")[0] or "/"])
        quantised = {self.links[layer] for layer in self.uses}
        for layer, use in self.uses.items():
            weight = self._sole(self.weights[layer])
            if weight and owners[id(self.state[weight])] <= quantised:
                use.weight = weight
            shift = self._sole(self.shifts[layer])
            if shift and len(owners[id(self.state[shift])]) == 1:
                use.shift = shift
        return self.uses

    def _sole(self, paths: set[str]) -> str:
        """Return the one path of a set, if all that reads its array does so in the same role; or else ''."""
        path = min(paths, default="")
        roles = self.readers[path]
        return path if len(paths) == len(roles) == 1 and None not in roles else ""


def _takes_tokens(call: Call, first_input: Array) -> bool:
    """A sequence may also come as a matrix, with the tokens of all the samples one below the other."""
    x = call.inputs[0].array
    samples = math.prod(first_input.shape[:1])
    return isinstance(call.function, Linear) and (x.ndim > 2 or len(x) > samples)


def _widens(call: Call) -> bool:
    outputs, inputs = call.inputs[1].array.shape
    return outputs > inputs


def _shift_of(call: Call, readers: list[Call | None]) -> tuple[Call | None, Value | None]:
    """Return the call that adds a product's bias, or subtracts its mean, and that vector."""
    if call.function.has_bias:
        return call, call.inputs[2]
    norm = readers[0] if len(readers) == 1 else None
    if norm is None or not isinstance(norm.function, FixedBatchNormalization):
        return None, None
    y, _, _, mean, _ = norm.inputs
    axes = feature_axes(y.array.ndim, mean.array.ndim, norm.function.axis)
    return (norm, mean) if axes == [call.function.axes[2] % y.array.ndim] else (None, None)


def _sources(value: Value) -> set[Value]:
    """Return a value, and the constants that it was computed from."""
    found = {value}
    stack = [value]
    while stack:
        maker = stack.pop().maker
        new = set(maker.inputs) - found if maker else set()
        found |= new
        stack += new
    return found
