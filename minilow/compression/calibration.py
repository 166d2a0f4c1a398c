"""Setting a model's learned steps from data."""

import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

from minilow.compression.batches import arguments_of, as_example, run_on
from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook, LinkCall, LinkHook
from minilow.core.link import Link, own_params, persistent_names
from minilow.cuda import Array
from minilow.functions.quantized_product import Product
from minilow.functions.recurrence import Recurrence
from minilow.inference.tracing.stand_in import StandIn, standing_in
from minilow.inference.tracing.tracer import same
from minilow.quantizers.fitting import GREATEST_STEP, METHODS, Histogram, Sample, sample_of, weights_to_fit
from minilow.quantizers.learned import LearnedInteger, learned_in
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice


def calibrate(model: Link, batches: Iterable[object], method: str = "mse") -> None:
    """Set the step of every `Q.LearnedInteger` in `model` from data, with its zero point and an open sign.

    The model runs once over `batches`, in evaluation mode and with those quantisers switched off, so the
    result depends neither on the steps before nor on the order of the data. Memory does not grow with their
    number. A quantiser that is not reached stays as it is. So does one whose inputs are all zeros, if it has
    a step; otherwise it takes the widest range of the other inputs, or ±1, until training starts it. Nothing
    else changes, except that a layer which has never run gets its shape; after an error, nothing has changed.

    Args:
        batches: Any finite iterable. A batch is an array or a tuple of them, which are the model's arguments,
            or a list of examples such as `SerialIterator` gives. It is moved to the model's device.
        method: 'mse' searches for the least squared error. 'max' takes the least step that clips nothing, and
            'percentile' the least that holds 99.99% of the magnitudes, or if `asymmetric`, of each side.
    """
    choice("method", method, METHODS)
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, got {type(model).__name__}")
    set_steps(model, arguments_of(batches, model.device), method)


def set_steps(model: Link, arguments: Iterator[Arrays], method: str, kept: Container[Link] = ()) -> None:
    """Calibrate all but the quantisers that are `kept`, which stay switched on."""
    first = next(arguments)
    with (
        standing_in(model, as_example(first)) as stand_in,
        _Watcher(stand_in) as watcher,
        _WideSums(),
    ):
        twins = zip(model.links(), stand_in.model.links())
        watcher.known.update(twin for real, twin in twins if real in kept)
        watcher.watch(stand_in.model)
        for inputs in itertools.chain([first], arguments):
            run_on(stand_in.model, inputs)
        if not watcher.seen:
            raise ValueError(
                "model must have a Q.LearnedInteger, got none: give it one with "
                "minilow.set_precision(model, minilow.Precision.integer())"
            )
        pairs: list[tuple[Any, Link]]
        pairs = [pair for _, real, twin in stand_in.copies for pair in zip(real.links(), twin.links())]
        seen = [(real, watcher.seen[twin]) for real, twin in pairs if twin in watcher.seen]
        samples = [(real, values.sample()) for real, values in seen]
        starts = [(real, real.choose(sample, method)) for real, sample in samples if sample is not None]
        for real, twin in pairs:
            if twin not in watcher.seen:
                _take_shapes(real, twin)
        for real, start in starts:
            real.start(*start)
        reach = max(values.peak for _, values in seen) or 1
        for (real, sample), (_, values) in zip(samples, seen):
            if sample is None and values.reached and not real.has_step:
                real.start_without_data(reach)


def _take_shapes(real: Link, twin: Link) -> None:
    """If the twin has made its lazily shaped values, on which the steps depend, hand them over."""
    params = dict(own_params(real))
    if any(x.array is None and getattr(twin, name).array is not None for name, x in params.items()):
        for name, param in params.items():
            param.array = getattr(twin, name).array
        for name in persistent_names(twin):
            real.add_persistent(name, getattr(twin, name))


class _Seen:
    """What one quantiser was given. Weights are the same at every call, so they are counted once."""

    def __init__(self, quantizer: LearnedInteger, path: str) -> None:
        self.path = path
        self.per_channel = quantizer.scaling == "channel"
        self.constant = quantizer.starts_in_evaluation
        self.histogram = Histogram()
        self.weights: Array = None
        self.reached = False
        self.peak = 0.0  # of inputs; weights do not count

    def __call__(self, x: Array) -> Array:
        if not x.size or (self.constant and self.weights is not None):
            return x
        if not (peak := float(abs(x).max())) < GREATEST_STEP:
            raise ValueError(f"the values that reach {self.path} must be finite, got {peak}")
        self.reached = True
        if not (self.constant or self.per_channel):
            self.peak = max(self.peak, peak)
            self.histogram.add(x)
        elif self.weights is None:
            self.weights = weights_to_fit(x) if self.constant else x
        elif not same(self.weights, x):
            raise ValueError(
                f"{self.path} has scaling='channel', so its input must be weights, but it varies"
            )
        return x

    def sample(self) -> Sample | None:
        if self.weights is None:
            sample = self.histogram.sample()
        else:
            sample = sample_of(self.weights, self.per_channel)
        return sample if sample.values.any() else None


class _Watcher(LinkHook):
    """Makes the stand-in's learned quantisers note their inputs and pass them on, as their links turn up."""

    name = "minilow.calibrate"

    def __init__(self, stand_in: StandIn) -> None:
        self.paths = stand_in.paths
        self.known: set[Link] = set()
        self.seen: dict[Link, _Seen] = {}

    def forward_preprocess(self, args: LinkCall) -> None:
        if args.link not in self.known:  # it is reached through a closure or a global
            self.watch(args.link)

    def watch(self, model: Link) -> None:
        for quantizer in set(learned_in(model)) - self.known:
            self.seen[quantizer] = _Seen(quantizer, self.paths[id(quantizer)])
            vars(quantizer).update(
                quantize=self.seen[quantizer], prepare_parameters=quantizer.shape_parameters
            )
        self.known.update(model.links())


class _WideSums(FunctionHook):
    """Takes the narrow accumulators, which refuse floats, from each product, in a layer or not."""

    name = "minilow.WideSums"

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        if isinstance(function, Product):
            function.precision = _widened(function.precision)
        elif isinstance(function, Recurrence):
            function.sides = [side._replace(precision=_widened(side.precision)) for side in function.sides]


def _widened(precision: Precision) -> Precision:
    return dataclasses.replace(precision, accumulate="fast") if precision.accumulator else precision
