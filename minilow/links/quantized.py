"""What all layers with a Precision share, and `set_precision`, which changes it in a finished model."""

import copy
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minilow import initializers
from minilow.core.link import Link
from minilow.core.unregistered import check_children
from minilow.core.variable import InitialValue, Parameter, Variable, held_array
from minilow.links.result_quantizers import remove_result_quantizers
from minilow.quantizers import stored
from minilow.quantizers.base import Quantizer, active
from minilow.quantizers.precision import FORWARD_SLOTS, GRADIENT_SLOTS, Precision, checked
from minilow.quantizers.slots import assign, is_link, is_quantizer
from minilow.utils import mistakes
from minilow.utils.arguments import require

MIN_TELLING_SIZE = 16  # fewer inputs may all be positive by chance

# An element of a bias that waits for its layer's input size. Writes into an array cannot be observed, and the
# layer may be saved meanwhile, so the mark is in the values. It adds as 0 does, but a written 0 differs.
UNSET = -0.0


def start_bias(bias: Parameter, fan_in: int) -> None:
    """Draw the bias uniformly in ±1/√fan_in, apart from the elements that were written meanwhile."""
    written = bias.array
    xp = bias.xp
    bias.initializer = initializers.Uniform(fan_in**-0.5, bias.dtype)
    bias.initialize(bias.shape)
    bias.array = xp.where((written == 0) & xp.signbit(written), bias.array, written)


def mark_weight(weight: Parameter, quantizer: Quantizer | None) -> None:
    """Tell optimisers how `weight` is quantised: its clipping range, and whether it is binary."""
    weight.bounds = None if quantizer is None else quantizer.bounds
    weight.is_binary_weight = quantizer is not None and quantizer.bits == 1


def warn_of_float64(x: Variable, weight: Parameter) -> None:
    if x.dtype == np.float64 and weight.dtype != np.float64:
        mistakes.warn(
            f"its weights are {weight.dtype} but its input is float64, which keeps it off the bit kernels "
            "and is many times slower: convert the input with astype(numpy.float32)"
        )


class QuantizedLink(Link):
    """A layer whose products follow a Precision.

    Attributes:
        quantize_input, quantize_weight: While one is false, that operand is left as it is. Both are saved.
        input_quantizer, weight_quantizer, output_quantizer: Setting one changes that slot of `precision`.
    """

    quantize_input = True
    quantize_weight = True
    multiplies = True  # an embedding does not
    _switches: tuple[str, ...] = ("quantize_input", "quantize_weight")
    _precision: Precision | None = None
    _batches_to_check = 0

    def __setattr__(self, name: str, value: Any) -> None:
        slot = name.removesuffix("_quantizer")
        if slot != name and slot in FORWARD_SLOTS:
            precision = dataclasses.replace(self._precision or Precision(), **{slot: value})
            if name in vars(self):
                delattr(self, name)  # it may have been a child
            vars(self)[name] = value  # so that it is not copied
            self.precision = precision
            return
        if name in ("_precision", "quantize_input", "quantize_weight"):
            self._batches_to_check = 4
        super().__setattr__(name, value)

    def _weights(self) -> Iterable[Parameter]:
        raise NotImplementedError

    def _weight_shapes(self) -> Iterable[Any]:
        """Return the weights' shapes as their quantiser sees them, with None for what is not yet known."""
        return [weight.known_shape for weight in self._weights()]

    @property
    def precision(self) -> Precision | None:
        """The layer's Precision. A quantiser that has parameters is copied, and becomes a child link."""
        return self._precision

    @precision.setter
    def precision(self, precision: Precision | None) -> None:
        checked(precision)
        for slot in GRADIENT_SLOTS:
            if (shared := getattr(precision, slot, None)) is not None:
                assign(shared, slot)
        owned: dict[str, Any] = {}
        for slot in FORWARD_SLOTS:
            name = f"{slot}_quantizer"
            quantizer: Any = getattr(precision, slot, None)
            if is_link(quantizer):
                mine = quantizer is vars(self).get(name)
                owned[slot] = quantizer if mine else copy.deepcopy(quantizer).to_device(self.device)
                assign(owned[slot], slot, self._weight_shapes())
        for slot in FORWARD_SLOTS:
            name = f"{slot}_quantizer"
            if slot in owned:
                Link.__setattr__(self, name, owned[slot])
            elif name in vars(self) and getattr(precision, slot, None) is not vars(self)[name]:
                delattr(self, name)
        self._precision = precision and dataclasses.replace(precision, **owned)
        for weight in self._weights():
            mark_weight(weight, precision.weight if precision else None)

    def _precision_setting(self) -> dict[str, object]:
        return {"precision": self.precision} if self.precision else {}

    def _precision_for(self, x: Variable) -> Precision | None:
        """Return the precision with the switches applied. The first batches are checked for mistakes."""
        precision = self._precision
        if precision is not None and not (self.quantize_input and self.quantize_weight):
            precision = dataclasses.replace(
                precision,
                input=precision.input if self.quantize_input else None,
                weight=precision.weight if self.quantize_weight else None,
                accumulate="ordered" if precision.accumulate == "ordered" else "fast",  # no Accumulator
            )
        if self._batches_to_check and precision is not None:
            self._batches_to_check = self._batches_to_check - 1 if self._must_look_again(x, precision) else 0
        return precision

    def _must_look_again(self, x: Variable, precision: Precision) -> bool:
        """Warn of what is wrong with this input, and return whether it is too small or plain to tell."""
        quantizers = active(precision.input), active(precision.weight)
        if any(quantizer is not None and quantizer.bits == 1 for quantizer in quantizers):
            warn_of_float64(x, next(iter(self._weights())))
        format = stored.format_of(None if is_link(quantizers[0]) else quantizers[0])
        values = held_array(x)
        if format.threshold != 0 or not values.size:
            return not values.size
        least = float(values.min())
        if not (least > 0 or (least == 0 and not format.strict)):
            return False
        if values.size < MIN_TELLING_SIZE or least == float(values.max()):
            return True
        mistakes.warn(
            "no input is negative, so all their signs are +1 and the layer sees nothing: remove the ReLU "
            "before it, centre the data, or keep the input real (binarize_input=False, or exclude= in "
            "set_precision)"
        )
        return False


class WeightedLink(QuantizedLink):
    """A layer with one weight W, whose input size may wait for the first input, and an optional bias b."""

    W: Parameter
    b: Parameter | None
    # Chainer's links start from Gaussian weights and no bias, minilow's own uniformly in ±1/√fan-in.
    _uniform_start = False

    def __setattr__(self, name: str, value: object) -> None:
        if name == "W" and isinstance(value, Parameter) and self._precision and self._precision.weight:
            mark_weight(value, self._precision.weight)  # a weight that is tied or replaced later
        super().__setattr__(name, value)

    def _create(
        self, shape: tuple[int | None, ...], nobias: bool, initialW: InitialValue, initial_bias: InitialValue
    ) -> None:
        if initialW is None and self._uniform_start:
            initialW = initializers.LeCunUniform(math.sqrt(1 / 3))
        elif initialW is None:
            initialW = initializers.LeCunNormal()
        self.W = Parameter(initialW, shape)
        self.b = None
        self._bias_waits = initial_bias is None and self._uniform_start
        if not nobias:
            zeros = initializers.Constant(UNSET if self._bias_waits else 0.0, self.W.initial_dtype())
            (filters,) = self._weight_shapes()
            self.b = Parameter(zeros if initial_bias is None else initial_bias, filters[:1])
        elif initial_bias is not None:
            raise ValueError("initial_bias must be None when nobias is true")
        if self.W.array is not None:
            self._start_bias()

    def _complete(self, size: int) -> None:
        """Make a lazily shaped weight, whose missing length is `size`."""
        if self.W.array is None:
            self.W.initialize(tuple(size if n is None else n for n in self.W.known_shape or ()))
            self._start_bias()

    def _start_bias(self) -> None:
        if self.b is not None and self._bias_waits:
            start_bias(self.b, math.prod(self.W.shape[1:]))

    def _weights(self) -> Iterable[Parameter]:
        return (self.W,)

    def _common_settings(self) -> dict[str, object]:
        return {"nobias": self.b is None, **self._precision_setting()}


def forward_formats(link: Link) -> dict[str, str]:
    """Return the number formats of a layer's forward pass by name. A quantiser's own has the name ''."""
    formats = {"": stored.format_name(link)} if is_quantizer(link) else {}
    precision = link.precision if isinstance(link, QuantizedLink) else None
    if precision is None:
        return formats
    for slot in FORWARD_SLOTS:
        if (quantizer := getattr(precision, slot)) is not None:
            formats[f"{slot}_quantizer"] = stored.format_name(quantizer)
    if not isinstance(accumulator := precision.accumulate, str):
        formats["sum_quantizer"] = f"Accumulator(bits={accumulator.bits}, overflow={accumulator.overflow})"
    return formats


def set_precision(model: Link, precision: Precision | None, exclude: Iterable[str] = ()) -> None:
    """Give every linear, convolutional and recurrent layer of `model` this precision, in place.

    `exclude` holds link paths such as '/fc'; those links, and all below them, stay as they are. Weights keep
    their values and get the clipping range of the weight quantiser. None returns the layers to plain floats,
    and also embeddings and what `quantize` rounded for `integer_only`, which are otherwise passed over.
    BNNLinear, BGEMMLinear, BiRealLinear and ElasticLinear take no precision, and stay binary.
    """
    checked(precision)
    spared = links_at(model, exclude)
    layers = layers_of(model, spared)
    require(any(getattr(link, "multiplies", False) for link in model.links()), _no_layer(model))
    for layer in layers:
        if layer.multiplies or precision is None:
            layer.precision = precision
    if precision is None:
        for link in set(model.links()) - spared:
            remove_result_quantizers(link)


def _no_layer(model: Link) -> str:
    return f"model must have a layer that takes a precision, got {type(model).__name__} with none"


def links_at(model: Link, exclude: Iterable[str]) -> set[Link]:
    """Return the links at and below the paths of `exclude`."""
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, got {type(model).__name__}")
    check_children(model)
    links = dict(model.namedlinks())
    spared: set[Link] = set()
    for path in [exclude] if isinstance(exclude, str) else exclude:
        link = links.get("/" + path.strip("/")) if isinstance(path, str) else None
        if link is None:
            raise ValueError(f"exclude must hold link paths of the model ({', '.join(links)}), got {path!r}")
        spared.update(link.links())
    return spared


def layers_of(model: Link, spared: set[Link]) -> list[QuantizedLink]:
    """Return the layers that take a precision and are not `spared`."""
    layers = [link for link in model.links() if isinstance(link, QuantizedLink)]
    require(layers, _no_layer(model))
    return [layer for layer in layers if layer not in spared]
