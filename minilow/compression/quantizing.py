"""Quantising a trained model in one call."""

import dataclasses
import tempfile
from collections.abc import Iterable
from typing import cast

import numpy as np

from minilow import cuda
from minilow.compression.batches import StoredBatches
from minilow.compression.calibration import set_steps
from minilow.compression.compensation import WeightQuantizer
from minilow.compression.correction import corrections
from minilow.compression.shortcuts import round_stored_values
from minilow.compression.survey import LayerUse, survey
from minilow.compression.weights import RoundedWeight, gather, in_stages
from minilow.core.link import Link, LinkT, own_params
from minilow.inference.tracing.stand_in import named_state
from minilow.links.quantized import QuantizedLink, WeightedLink, layers_of, links_at
from minilow.quantizers.base import Quantizer
from minilow.quantizers.formats import MX
from minilow.quantizers.grouped import GroupedInteger
from minilow.quantizers.learned import LearnedInteger, learned_in
from minilow.quantizers.levels import MAX_CODE_BITS
from minilow.quantizers.precision import Precision
from minilow.quantizers.stored import format_of
from minilow.quantizers.weights import Integer
from minilow.utils.arguments import choice, integer, require

_OUTER_BITS = 8  # the least width of the first and the last layer
# Inputs to a step in a language model. A few of its channels are vast, and would drown all the others.
_LANGUAGE_GROUP = 32


def quantize(
    model: LinkT,
    batches: Iterable[object],
    weight_bits: int = 8,
    input_bits: int = 8,
    *,
    group: int | None = None,
    integer_only: bool = False,
    exclude: Iterable[str] = (),
) -> LinkT:
    """Return a copy of a trained model whose layers multiply integers, as accurate as data alone can make it.

    Layers get `Precision.integer(weight_bits, input_bits)`, but the first and the last to run have at least 8
    bits, and a dense layer that reads tokens has a step for each, `Q.Integer(input_bits, "token")`. The other
    inputs' steps are those of `calibrate`. Each filter's step and integers are then chosen for the least
    error in its outputs (GPTQ: Frantar et al. 2022), and where a bias or a batch norm follows, each channel
    gets back the original's mean and variance. The copy has the original's structure and device, and its
    weights are multiples of their steps, so it can be fine-tuned, saved and frozen as it is.

    Embeddings have at least 8 bits. They, recurrent layers, and any weight that something else also reads
    keep their values, and are rounded to nearest. A layer that the data never reach stays as it is, and so
    does a quantiser that is no wider than the one asked for.

    Args:
        batches: As for `calibrate`. Some tens of images or some thousands of tokens are enough. They are read
            once, into a temporary file. A NaN in them, or an infinity that reaches a layer, is a ValueError.
        weight_bits, input_bits: From 2 to 24, the sign included. Up to 8 run on the integer kernels.
        group: 32, 64 or 128 gives dense layers and embeddings `Q.GroupedInteger`, with a float16 step for
            each run of so many weights. 8-bit inputs get a power of two for each such run, `Q.MX("int8",
            group)`. A language model needs groups below 8 bits. `weight_bits` is then at most 8.
        integer_only: Also rounds shortcuts, the inputs of averages and concatenations, and all else that is
            stored between layers, to `input_bits` under a learned step. Only the first layer's input may then
            be wider, and those of an inner sigmoid, tanh, SiLU, Mish or softmax, which have at least 8 bits.
            No step is computed at run time.
        exclude: Link paths such as '/fc'. Those links, and all below them, stay as they are.
    """
    Precision.integer(weight_bits, input_bits)  # which checks them
    if group is not None:
        GroupedInteger(integer("weight_bits", weight_bits, 2, MAX_CODE_BITS), group)
    choice("integer_only", integer_only, (False, True))
    spared = links_at(model, exclude)
    layers = layers_of(model, spared)
    with tempfile.TemporaryFile() as file:
        stored = StoredBatches(batches, file, model.device)
        uses = survey(model, layers, stored)
        require(uses, "batches must reach a layer that takes a precision and is not excluded, but reach none")
        result = model.copy("copy")
        old_quantizers = learned_in(result)
        weights = _give_formats(result, uses, weight_bits, input_bits, group, integer_only)
        if integer_only:
            round_stored_values(model, result, input_bits, spared, stored)
        started = [quantizer for quantizer in learned_in(result) if quantizer.has_step]
        _fit(model, result, weights, {*old_quantizers, *started}, stored)
    return result


def _fit(
    original: Link, model: Link, weights: list[RoundedWeight], kept: set[Link], batches: StoredBatches
) -> None:
    """Set the inputs' steps, round the weights, and correct the outputs, each in passes over the data."""
    from tqdm import tqdm

    calibrates = not kept.issuperset(learned_in(model))
    stages = list(in_stages(weights))
    shifted = {weight.path: weight for weight in weights if weight.has_shift}
    passes = calibrates + len(stages) + bool(shifted)
    with tqdm(desc="quantize", total=passes * len(batches) + len(weights), leave=False, disable=None) as bar:
        batches.after_each = bar.update
        if calibrates:
            set_steps(model, iter(batches), "mse", kept)
        for stage in stages:
            moments = gather(model, stage, batches)
            for weight in stage:
                weight.round(moments.pop(weight))
                bar.update()
        if shifted:
            state = named_state(model)
            for path, correction in corrections(original, model, shifted, batches).items():
                shifted[path].correct(correction, state[shifted[path].use.shift])


def _give_formats(
    model: Link,
    uses: dict[str, LayerUse],
    weight_bits: int,
    input_bits: int,
    group: int | None,
    integer_only: bool,
) -> list[RoundedWeight]:
    """Give the layers their quantisers, apart from those of the weights that are returned."""
    layers = {path: link for path, link in model.namedlinks() if isinstance(link, QuantizedLink)}
    # Layers that share a weight have the same key, and get the same quantiser.
    keys = {path: id(getattr(layer, "W", layer)) for path, layer in layers.items()}
    outer_keys = {keys[path] for path, use in uses.items() if use.is_outer}
    has_head = any(use.is_head for use in uses.values())
    quantizers: dict[int, WeightQuantizer] = {}
    weights: dict[int, RoundedWeight] = {}
    for path, use in uses.items():
        layer, key = layers[path], keys[path]
        _check_parameters(path, layer)
        own_group = group if use.is_dense else None
        precision = layer.precision or Precision()
        is_wide = use.is_first if integer_only else use.is_outer
        bits = max(input_bits, _OUTER_BITS) if is_wide else input_bits
        old = format_of(precision.input)
        needs_fixed_step = integer_only and old.kind != "bits" and old.scale_from != "fixed"
        if needs_fixed_step:
            bits = min(bits, old.bits)
        if layer.multiplies and (needs_fixed_step or _is_wider(precision.input, bits)):
            input_group = own_group or (_LANGUAGE_GROUP if has_head and use.takes_tokens else None)
            parts = (None, False) if integer_only else (input_group, use.takes_tokens)
            quantizer = _input_quantizer(precision.input, bits, *parts)
            layer.precision = dataclasses.replace(precision, input=quantizer)
        bits = max(weight_bits, _OUTER_BITS) if key in outer_keys else weight_bits
        if not _is_wider(precision.weight, bits):
            continue
        if key not in quantizers:
            quantizers[key] = _weight_quantizer(bits, own_group)
        if use.weight:
            weight = weights.setdefault(key, RoundedWeight(quantizers[key]))
            weight.add_layer(path, cast(WeightedLink, layer), use)
            layer.weight_quantizer = None
        else:
            _round_to_nearest(layer, quantizers[key], use)
    return list(weights.values())


def _weight_quantizer(bits: int, group: int | None) -> WeightQuantizer:
    return GroupedInteger(bits, group) if group else LearnedInteger(bits, "channel", signed=True, narrow=True)


def _round_to_nearest(layer: QuantizedLink, quantizer: WeightQuantizer, use: LayerUse) -> None:
    """A matrix's steps start now. Those of other weights are left to calibration."""
    layer.weight_quantizer = quantizer.to_device(layer.device)
    if use.is_dense:
        with cuda.using_device(layer.device):
            quantizer.prepare_parameters(cast(WeightedLink, layer).W.array)


def _check_parameters(path: str, layer: Link) -> None:
    for name, param in own_params(layer):
        require(param.array is not None, f"{path} has no {name} yet: train the model, or load its weights")
        is_finite = np.isfinite(cuda.to_cpu(param.array)).all()
        require(is_finite, f"{name} of {path} must be finite, but training has diverged")


def _is_wider(old: Quantizer | None, bits: int) -> bool:
    return old is None or old.bits > bits


def _input_quantizer(old: Quantizer | None, bits: int, group: int | None, takes_tokens: bool) -> Quantizer:
    format = format_of(old)
    # In an imported file, a fixed range that starts at 0 often stands for a ReLU.
    if format.scale_from == "fixed" and format.low == format.zero:
        return LearnedInteger(bits, signed=False)
    if group and bits == 8:
        return MX("int8", group)
    return Integer(bits, "token") if takes_tokens or group else LearnedInteger(bits)
