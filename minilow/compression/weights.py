"""The weights that `quantize` rounds: gathering their inputs' moments, and writing the results back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from minilow import cuda
from minilow.compression.batches import StoredBatches
from minilow.compression.compensation import WeightQuantizer, round_filters, steps_for
from minilow.compression.correction import Correction
from minilow.compression.moments import Moments, parts_of
from minilow.compression.survey import LayerUse
from minilow.core.configuration import using_config
from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook
from minilow.core.link import Link
from minilow.cuda import Array
from minilow.functions.quantized_product import Product
from minilow.inference.tracing.stand_in import StandIn, standing_in
from minilow.links.quantized import WeightedLink
from minilow.quantizers import slots
from minilow.quantizers.base import active
from minilow.utils.arguments import require

_PASS_BYTES = 1 << 28  # of the moments that one pass over the data gathers


@dataclass(eq=False)
class RoundedWeight:
    """A weight whose rounding is compensated, with the layers that multiply by it, and their uses by path."""

    quantizer: WeightQuantizer
    layers: list[WeightedLink] = field(default_factory=list)
    uses: dict[str, LayerUse] = field(default_factory=dict)

    def add_layer(self, path: str, layer: WeightedLink, use: LayerUse) -> None:
        """If the first layer has a quantiser, which is to go, the weight takes the values that it gave."""
        self.layers.append(layer)
        self.uses[path] = use
        old = active(layer.precision.weight) if layer.precision else None
        if old is not None and len(self.layers) == 1:
            with cuda.using_device(layer.device), using_config("train", False):
                self._assign(slots.rounded(old, cuda.to_device(layer.device, self.filters()), 1))

    @property
    def use(self) -> LayerUse:
        return self.uses[self.path]

    @property
    def path(self) -> str:
        return next(iter(self.uses))

    @property
    def has_shift(self) -> bool:
        """Whether its outputs can be corrected. Those of two layers would need different steps."""
        return len(self.uses) == 1 and bool(self.use.shift)

    def filters(self) -> np.ndarray:
        """Return the values on the host, with the outputs on axis 0."""
        layer = self.layers[0]
        W = cuda.to_cpu(layer.W.array)
        return layer.weight_layout().to_filters(W) if hasattr(layer, "weight_layout") else W

    def moment_bytes(self) -> int:
        terms = self.filters()[0].size
        return 4 * self.use.groups * terms * terms // len(parts_of(terms, self.use.groups))

    def round(self, moments: Moments) -> None:
        """Choose the steps and the integers, and hand them to the layers."""
        moments.finish()
        is_finite = all(np.isfinite(products).all() for products in moments.products)
        require(is_finite, f"the values that reach {self.path} must be finite, and their squares too")
        self._assign(round_filters(self.filters(), moments, self.quantizer, self.has_shift))
        self.quantizer.to_device(self.layers[0].device)
        for layer in self.layers:
            layer.weight_quantizer = self.quantizer  # one for all, so that training keeps their steps equal

    def correct(self, correction: Correction, shift: Array) -> None:
        """Put the gains into the steps, and the offsets into the bias or the running mean."""
        gain, offset = correction.gain_and_offset()
        require(np.isfinite(offset).all(), f"the outputs of {self.path} must be finite")
        integers = np.rint(self.filters() / self._steps())
        self.quantizer.step = (cuda.to_cpu(self.quantizer.step).T * gain).T
        self._assign(integers * self._steps())
        old = cuda.to_cpu(shift)
        new = old - offset if self.use.shift_is_subtracted else gain * old + offset
        cuda.assign(shift, new.astype(shift.dtype))

    def _steps(self) -> np.ndarray:
        return steps_for(self.quantizer, self.filters().shape)

    def _assign(self, filters: Array) -> None:
        layer = self.layers[0]
        W = layer.weight_layout().to_stored(filters) if hasattr(layer, "weight_layout") else filters
        cuda.assign(layer.W.array, W.astype(layer.W.dtype))


def in_stages(weights: list[RoundedWeight]) -> Iterator[list[RoundedWeight]]:
    """Cut the weights into runs that share a pass over the data.

    A large model's runs get as much memory as half of its weights, so more layers need no more passes.
    """
    room = max(_PASS_BYTES, sum(weight.layers[0].W.array.nbytes for weight in weights) // 2)
    stage: list[RoundedWeight] = []
    used = 0
    for weight in weights:
        size = weight.moment_bytes()
        if stage and used + size > room:
            yield stage
            stage = []
            used = 0
        stage.append(weight)
        used += size
    if stage:
        yield stage


def gather(model: Link, weights: list[RoundedWeight], batches: StoredBatches) -> dict[RoundedWeight, Moments]:
    """Run the model over the batches, and return the moments of what each weight was multiplied by."""
    moments = {
        weight: Moments(weight.use.groups, weight.filters()[0].size, len(batches)) for weight in weights
    }
    with standing_in(model, batches.example()) as stand_in, _Gatherer(stand_in, moments):
        for inputs in batches:
            stand_in(*inputs)
    return moments


class _Gatherer(FunctionHook):
    name = "minilow.quantize"

    def __init__(self, stand_in: StandIn, moments: dict[RoundedWeight, Moments]) -> None:
        self.running = stand_in.running
        self.layers = {
            path: (use, moments[weight]) for weight in moments for path, use in weight.uses.items()
        }

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        if isinstance(function, Product) and self.running[-1] in self.layers:
            use, moments = self.layers[self.running[-1]]
            moments.add(function, in_data[0], in_data[1], use.takes_tokens)
