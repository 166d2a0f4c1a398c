"""Quantising a trained model in one call."""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from minilow import cuda
from minilow.compression.batches import StoredBatches
from minilow.compression.calibration import set_steps
from minilow.compression.compensation import round_filters
from minilow.compression.correction import Correction, corrections
from minilow.compression.moments import Moments, parts_of
from minilow.compression.survey import LayerUse, survey
from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook
from minilow.core.link import Link, LinkT, own_params
from minilow.cuda import Array
from minilow.functions.quantized_product import Product
from minilow.inference.tracing.stand_in import StandIn, named_state, standing_in
from minilow.links.quantized import QuantizedLink, WeightedLink, layers_of
from minilow.quantizers.base import Quantizer
from minilow.quantizers.learned import LearnedInteger, learned_in
from minilow.quantizers.precision import Precision
from minilow.quantizers.stored import format_of
from minilow.quantizers.weights import Integer
from minilow.utils.arguments import require

_OUTER_BITS = 8  # the least width of the first and the last layer
_PASS_BYTES = 1 << 28  # of the moments that one pass over the data gathers


def quantize(
    model: LinkT,
    batches: Iterable[object],
    weight_bits: int = 8,
    input_bits: int = 8,
    *,
    exclude: Iterable[str] = (),
) -> LinkT:
    """Return a copy of a trained model whose layers multiply integers, as accurate as data alone can make it.

    Layers get `Precision.integer(weight_bits, input_bits)`, but the first and the last to run have at least 8
    bits, and a dense layer that reads tokens has a step for each, `Q.Integer(input_bits, "token")`. The other
    inputs' steps are those of `calibrate`. Each filter's step and integers are then chosen for the least
    error in its outputs (GPTQ: Frantar et al. 2022), and where a bias or a batch norm follows, each channel
    gets back the original's mean and variance. The copy has the original's structure and device, and its
    weights are multiples of their steps, so it can be fine-tuned, saved and frozen as it is.

    Recurrent layers, and a weight that something else also reads, such as an embedding, keep their values and
    are rounded to nearest. A layer that the data never reach stays as it is, and so does a quantiser that is
    no wider than the one asked for.

    Args:
        batches: As for `calibrate`. Some tens of images or some thousands of tokens are enough. They are read
            once, into a temporary file. A NaN in them, or an infinity that reaches a layer, is a ValueError.
        weight_bits, input_bits: From 2 to 24, the sign included. Up to 8 run on the integer kernels.
        exclude: Link paths such as '/fc'. Those links, and all below them, stay as they are.
    """
    from tqdm import tqdm

    Precision.integer(weight_bits, input_bits)  # which checks them
    layers = layers_of(model, exclude)
    with tempfile.TemporaryFile() as file:
        stored = StoredBatches(batches, file, model.device)
        uses = survey(model, layers, stored)
        require(uses, "batches must reach a layer that takes a precision and is not excluded, but reach none")
        result = model.copy("copy")
        old_quantizers = set(learned_in(result))
        weights = _give_formats(result, uses, weight_bits, input_bits)
        stages = list(_stages(weights))
        steps = len(stored) * (len(stages) + 2) + len(weights)
        with tqdm(desc="quantize", total=steps, leave=False, disable=None) as bar:
            stored.after_each = bar.update
            if set(learned_in(result)) - old_quantizers:
                set_steps(result, iter(stored), "mse", kept=old_quantizers)
            for stage in stages:
                moments = _gather(result, stage, stored)
                for weight in stage:
                    weight.round(moments.pop(weight))
                    bar.update()
            shifted = {weight.path: weight for weight in weights if weight.has_shift}
            state = named_state(result)
            for path, correction in corrections(model, result, shifted, stored).items() if shifted else ():
                shifted[path].correct(correction, state[uses[path].shift])
    return result


@dataclass(eq=False)
class _Weight:
    """A weight whose rounding is compensated, with the layers that multiply by it, and their uses by path."""

    quantizer: LearnedInteger
    layers: list[WeightedLink] = field(default_factory=list)
    uses: dict[str, LayerUse] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return next(iter(self.uses))

    @property
    def has_shift(self) -> bool:
        """Whether its outputs can be corrected. Those of two layers would need different steps."""
        return len(self.uses) == 1 and bool(self.uses[self.path].shift)

    def filters(self) -> np.ndarray:
        """Return the values on the host, with the outputs on axis 0."""
        layer = self.layers[0]
        W = cuda.to_cpu(layer.W.array)
        return layer.weight_layout().to_filters(W) if hasattr(layer, "weight_layout") else W

    def moment_bytes(self) -> int:
        terms = self.filters()[0].size
        return 4 * terms * terms // len(parts_of(terms))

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
        quantizer = self.quantizer
        quantizer.start(quantizer.unsigned, self._steps().ravel() * gain, np.zeros_like(gain))
        self._assign(integers)
        old = cuda.to_cpu(shift)
        new = old - offset if self.uses[self.path].shift_is_subtracted else gain * old + offset
        cuda.assign(shift, new.astype(shift.dtype))

    def _steps(self) -> np.ndarray:
        return cuda.to_cpu(self.quantizer.step).reshape(-1, *[1] * (self.filters().ndim - 1))

    def _assign(self, integers: np.ndarray) -> None:
        layer = self.layers[0]
        filters = integers * self._steps()
        W = layer.weight_layout().to_stored(filters) if hasattr(layer, "weight_layout") else filters
        cuda.assign(layer.W.array, W.astype(layer.W.dtype))


def _give_formats(model: Link, uses: dict[str, LayerUse], weight_bits: int, input_bits: int) -> list[_Weight]:
    """Give the layers their quantisers, apart from those of the weights that are returned."""
    layers = {path: link for path, link in model.namedlinks() if isinstance(link, QuantizedLink)}
    outer_weights = {use.weight for use in uses.values() if use.is_outer} - {""}
    weights: dict[str, _Weight] = {}
    for path, use in uses.items():
        layer = layers[path]
        _check_parameters(path, layer)
        precision = layer.precision or Precision()
        bits = max(input_bits, _OUTER_BITS) if use.is_outer else input_bits
        if _is_wider(precision.input, bits):
            precision = dataclasses.replace(precision, input=_input_quantizer(precision.input, bits, use))
        is_outer = use.is_outer or use.weight in outer_weights
        bits = max(weight_bits, _OUTER_BITS) if is_outer else weight_bits
        if _is_wider(precision.weight, bits):
            quantizer = LearnedInteger(bits, "channel", signed=True, narrow=True)
            precision = dataclasses.replace(precision, weight=None if use.weight else quantizer)
            if use.weight:
                weight = weights.setdefault(use.weight, _Weight(quantizer))
                weight.layers.append(cast(WeightedLink, layer))
                weight.uses[path] = use
        layer.precision = precision
    return list(weights.values())


def _check_parameters(path: str, layer: Link) -> None:
    for name, param in own_params(layer):
        require(param.array is not None, f"{path} has no {name} yet: train the model, or load its weights")
        is_finite = np.isfinite(cuda.to_cpu(param.array)).all()
        require(is_finite, f"{name} of {path} must be finite, but training has diverged")


def _is_wider(old: Quantizer | None, bits: int) -> bool:
    return old is None or old.bits > bits


def _input_quantizer(old: Quantizer | None, bits: int, use: LayerUse) -> Quantizer:
    format = format_of(old)
    if format.low == format.zero:  # in an imported file, such a range often stands for a ReLU
        return LearnedInteger(bits, signed=False)
    return Integer(bits, "token") if use.takes_tokens else LearnedInteger(bits)


def _stages(weights: list[_Weight]) -> Iterator[list[_Weight]]:
    """Cut the weights into runs that share a pass over the data.

    A large model's runs get as much memory as half of its weights, so more layers need no more passes.
    """
    room = max(_PASS_BYTES, sum(weight.layers[0].W.array.nbytes for weight in weights) // 2)
    stage: list[_Weight] = []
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


def _gather(model: Link, weights: list[_Weight], batches: StoredBatches) -> dict[_Weight, Moments]:
    with (
        standing_in(model, batches.example()) as stand_in,
        _Gatherer(stand_in, weights, len(batches)) as gatherer,
    ):
        for inputs in batches:
            stand_in(*inputs)
    return gatherer.moments


class _Gatherer(FunctionHook):
    """Adds the inputs of the layers that have some weights to those weights' moments."""

    name = "minilow.quantize"

    def __init__(self, stand_in: StandIn, weights: list[_Weight], batch_count: int) -> None:
        self.running = stand_in.running
        self.batch_count = batch_count
        self.weights = {path: weight for weight in weights for path in weight.uses}
        self.moments: dict[_Weight, Moments] = {}

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        path = self.running[-1]
        if not isinstance(function, Product) or path not in self.weights:
            return
        weight = self.weights[path]
        if weight not in self.moments:
            groups = getattr(function, "groups", 1)
            self.moments[weight] = Moments(groups, weight.filters()[0].size, self.batch_count)
        self.moments[weight].add(function, in_data[0], in_data[1], weight.uses[path].takes_tokens)
