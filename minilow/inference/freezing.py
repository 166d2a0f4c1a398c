"""From a model to a frozen model: tracing it at two sizes, and checking the result."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.link import Link
from minilow.core.specs import MAX_ELEMENTS, checked_shape
from minilow.datasets.tokenizer import Tokenizer
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.folding import fold
from minilow.inference.graph.nodes import leaves, needed
from minilow.inference.metadata import PixelsLike
from minilow.inference.tracing.dynamic import at_length, checked_axes, other_sizes
from minilow.inference.tracing.lengths import check_same_way
from minilow.inference.tracing.lowering import lower
from minilow.inference.tracing.stand_in import StandIn, example_arrays, has_nan, standing_in
from minilow.inference.tracing.tracer import DataRead, Trace
from minilow.inference.tracing.verification import other_data, verify
from minilow.quantizers.learned import let_start
from minilow.utils import mistakes
from minilow.utils.arguments import require

_SIZES = 5  # at which dynamic axes are tested, besides the example's
_LONG = 1031, 263  # one of these is tested too, if it is cheap: beyond the usual sizes of blocks and tables
_CHEAP = 1 << 20  # bytes of a sample's largest value
_TRIALS = 3  # second traces, since in one of them two lengths may be equal by chance
_VAST = 1 << 24  # bytes of a sample or of the weights, above which as few samples as possible are run

Arrays = list[np.ndarray]


def freeze(
    model: Link,
    example: Any,
    dynamic: Any = (),
    pixels: PixelsLike | None = None,
    classes: Iterable[str] | None = None,
) -> FrozenModel:
    """Return `model`, as it runs in evaluation mode, in a form that is small, fast and needs no model class.

    Binary layers keep only their packed weights. Whatever monotone nodes stand between a sum and the next
    sign become one threshold per channel. Integer weights stay integers, and all others keep their width.
    `model` may be on any device and is left unchanged.

    Args:
        example: A batch of inputs, or a tuple of them, with the samples on axis 0. It fixes the dtypes and
            the other axes' lengths.
        dynamic: The axes, besides the batch, whose lengths may differ at each call: a tuple of them, or one
            tuple for each input.
        pixels: For a model of images, the input values of (black, white), such as (-1, 1). Each is a number,
            or one for each channel. `minilow run` scales pictures to them.
        classes: The name of each label of the first output. Both stay with the model in every format.

    A copy of the model is traced, and the result is compared with evaluation on other inputs. Each comparison
    of a length becomes a condition, and the frozen model refuses a size that breaks one. A ValueError names
    what cannot be frozen: a Function of your own, an input quantiser with a forward pass of your own, a layer
    that has never run, a NaN in a weight or constant, or a line that reads the data outside minilow's
    functions. A warning says if a sample's output depends on its batch, or if float64 slows the model down.
    """
    with standing_in(model, example, cuda.CPU) as stand_in:
        arrays = example_arrays(example)
        if len({len(x) for x in arrays}) > 1:
            raise ValueError(
                f"example must have one batch size on axis 0, got shapes {[x.shape for x in arrays]}; "
                "let the model take a recurrent state with the batch first, and swap its axes"
            )
        for x in arrays:  # before tracing copies them
            checked_shape(x.shape[1:], MAX_ELEMENTS)
        let_start(stand_in.model)  # so that a missing step is named below
        frozen, warnings = _Freezer(stand_in, arrays, checked_axes(dynamic, arrays)).result()
    for message in warnings:
        mistakes.warn(message)
    return frozen.with_metadata(pixels=pixels, classes=classes)


def as_frozen(model: Link | FrozenModel, example: Any, dynamic: Any = ()) -> FrozenModel:
    """Freeze a link for an export, or check that a frozen model takes the example, if there is one."""
    if not isinstance(model, FrozenModel):
        return freeze(model, example, dynamic)
    require(
        dynamic == (), f"dynamic must be () for a frozen model, which has its axes already; got {dynamic!r}"
    )
    if example is not None:
        model(*example_arrays(example))
    return model


class _Freezer:
    """Holds the trace of the example, and tries it against traces at other sizes."""

    def __init__(self, stand_in: StandIn, example: Arrays, axes: list[list[int]]) -> None:
        self.stand_in, self.example, self.axes = stand_in, example, axes
        self.rng = np.random.default_rng(0)
        self.vast_sample = sum(x[0].nbytes for x in example) > _VAST
        self.batch = 3 if axes and not self.vast_sample else 2
        self.first = self._traced([x.take(range(self.batch), 0, mode="wrap") for x in example])
        if changed := stand_in.changed():
            raise ValueError(
                f"cannot freeze the model: running it sets {', '.join(changed[:4])}, as in a layer that "
                "has never run; train or calibrate it, load its weights or call it once first"
            )
        _refuse_nan(stand_in, self.first)

    def result(self) -> tuple[FrozenModel, list[str]]:
        """Return the frozen model and any warnings."""
        errors = []
        for second in itertools.islice(self._second_traces(), _TRIALS):
            try:
                return self._from(second)
            except ValueError as error:
                errors.append(str(error))
        raise ValueError(errors[0])

    def _traced(self, batch: Arrays) -> Trace:
        try:
            return self.stand_in.trace(batch, strict=True, with_makers=bool(self.axes))
        except DataRead:
            raise
        except ValueError as error:
            shapes = ", ".join(str(x.shape) for x in batch)
            raise ValueError(
                f"cannot freeze the model, which must take any batch size on axis 0; on {shapes}: {error}"
            ) from error

    def _other_sizes(self) -> Iterator[Arrays]:
        return other_sizes([x[-2:] for x in self.example], self.axes)

    def _sizes_to_test(self, sample_bytes: int, is_vast: bool) -> Iterator[tuple[Arrays, int]]:
        """Yield the sizes at which a branch on a plain number may show, each with its number of probes."""
        if not self.axes:
            return
        for resized in itertools.islice(self._other_sizes(), 1 if is_vast else _SIZES):
            yield resized, 1 if is_vast else 2
        for length in () if is_vast else _LONG:
            long = at_length([x[-1:] for x in self.example], self.axes, length)
            growth = max(x.size / y[0].size for x, y in zip(long, self.example))
            if 1 < growth <= _CHEAP / sample_bytes:
                yield long, 1
                return

    def _second_traces(self) -> Iterator[Trace]:
        """Yield traces on other data, with another batch size and other lengths on all the dynamic axes."""
        if not self.axes:
            count = 1 if self.vast_sample else 3
            yield self._traced([other_data(x, count, self.rng) for x in self.example])
            return
        refusals, found = [], False
        for resized in self._other_sizes():
            # The batch shrinks if the lengths grow, which tells it from them.
            grows = sum(x[0].size for x in resized) > sum(x[0].size for x in self.example)
            count = self.batch - 1 if grows else self.batch + 1
            if any(count * x[0].size == self.batch * y[0].size for x, y in zip(resized, self.example)):
                continue  # the product of batch and length would seem to be fixed
            try:
                second = self._traced([other_data(x, count, self.rng) for x in resized])
                check_same_way(self.first, second)
            except DataRead:
                raise
            except Exception as error:  # a user's model may raise anything
                refusals.append(f"on {', '.join(str(x.shape) for x in resized)}: {error.__cause__ or error}")
            else:
                found = True
                yield second
        no_other = "cannot freeze the model, which takes no other lengths on the dynamic axes"
        require(found, f"{no_other}; {''.join(refusals[:1])}")

    def _from(self, second: Trace) -> tuple[FrozenModel, list[str]]:
        if not self.axes:
            with _refusing():
                check_same_way(self.first, second)
        graph, warnings = lower(self.first, second, self.axes)
        if isinstance(tokenizer := getattr(self.stand_in.model, "tokenizer", None), Tokenizer):
            graph.tokenizer = tokenizer
        with _refusing():
            fold(graph)
            frozen = FrozenModel(graph)
            frozen._at_size(len(self.example[0]), [x.shape[1:] for x in self.example])
            weights = sum(param.array.nbytes for param in self.stand_in.model.params(False))
            is_vast = max(frozen._sample_bytes, weights) > 4 * _VAST
            traces = self.first, second
            verify(frozen, self.stand_in, traces, self.example, self.rng, 1 if is_vast else None)
            for resized, probes in self._sizes_to_test(frozen._sample_bytes, is_vast):
                verify(frozen, self.stand_in, traces, resized, self.rng, probes)
        return frozen, warnings


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot freeze the model: {error}") from None


def _refuse_nan(stand_in: StandIn, trace: Trace) -> None:
    """Name a NaN among the constants that the outputs depend on. An infinity may be meant, as in a mask."""
    uses = [(str(call), x) for call in needed(trace.calls, trace.outputs) for x in call.inputs]
    uses += [("an output", y) for y in leaves(trace.outputs)]
    for user, x in uses:
        if x.varies or not has_nan(x.array):
            continue
        # A constant that was computed from parameters, such as W.T, has no path of its own.
        paths = [x.path] if x.path else stand_in.paths_with_nan()
        require(paths, f"cannot freeze {user}: a constant holds NaN")
        raise ValueError(
            f"cannot freeze {user}: there is NaN in {', '.join(paths[:4])}, so training has diverged"
        )
