"""Freezing, running, saving and loading."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.link import Link
from minilow.core.specs import MAX_ELEMENTS, Spec, checked_shape
from minilow.core.variable import as_variable
from minilow.inference import inspection
from minilow.inference.graph import files
from minilow.inference.graph.checking import Sized, infer, is_separable, sized
from minilow.inference.graph.folding import fold
from minilow.inference.graph.nodes import Graph, Pixels, leaves, mapped, needed
from minilow.inference.metadata import PixelsLike, checked_classes, checked_pixels
from minilow.inference.runtime.program import KEPT_SHAPES, Compiler, Recent
from minilow.inference.tracing import tracer, verification
from minilow.inference.tracing.dynamic import checked_axes, other_sizes
from minilow.inference.tracing.lowering import lower
from minilow.kernels.device import caches
from minilow.kernels.device.dispatch import cpu
from minilow.quantizers.learned import let_start
from minilow.utils import mistakes
from minilow.utils.arguments import require
from minilow.utils.arrays import plain
from minilow.utils.files import file_name
from minilow.utils.lengths import BATCH, UNKNOWN, Length, Shape

PIECE_BYTES = 1 << 20  # of the largest value, for each thread, when a batch goes through in pieces
_SIZES, _TRIALS = 5, 3  # other sizes at which dynamic axes are checked, and at which they may be traced


class FrozenModel:
    """A model for inference on the CPU, from `freeze` or `load`. Several threads may call it at once.

    Call it on NumPy arrays of any one batch size; it returns an array, or a tuple where the model did.
    The first call with a shape plans the kernels for it. Printing it lists its steps.

    Attributes:
        input_shapes: The shape of one sample, for each input, with None on a dynamic axis.
        input_dtypes: The dtype of each input.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._specs = graph, infer(graph, 1)
        self._any_batch = infer(graph, earlier=self._specs)
        if any(UNKNOWN in y.shape for y in self._any_batch.values()):
            for batch in (2, 3):  # such lengths pass any check, and at batch 1 much broadcasts
                infer(graph, batch, self._specs)
        dynamic = graph.dynamic or [[]] * len(graph.inputs)
        self.input_shapes = tuple(
            tuple(None if axis in axes else n for axis, n in enumerate(x.shape, 1))
            for x, axes in zip(graph.inputs, dynamic)
        )
        self.input_dtypes = tuple(np.dtype(x.dtype) for x in graph.inputs)
        self._sample_bytes = self._largest(self._specs)
        self._compilers: dict[str, Compiler] = {}  # by kernel family, which decides the layouts
        self._programs, self._latest = Recent(KEPT_SHAPES), Sized(graph.steps, self._specs)
        self._last: tuple[Any, Any] = None, None
        self._graph = self._graph_with(graph.pixels, graph.classes)
        caches.register(self, FrozenModel._drop_programs)

    def _drop_programs(self) -> None:
        self._programs, self._last = Recent(KEPT_SHAPES), (None, None)

    @property
    def pixels(self) -> Pixels | None:
        """The input values of (black, white), each a float or one for each channel; None if unknown."""
        return self._graph.pixels

    @property
    def classes(self) -> list[str] | None:
        """The name of each label; None if unknown."""
        return None if self._graph.classes is None else list(self._graph.classes)

    def with_metadata(
        self, *, pixels: PixelsLike | None = None, classes: Iterable[str] | None = None
    ) -> "FrozenModel":
        """Return the same model with these `pixels` and `classes`, as in `freeze`. None keeps its own."""
        if pixels is None and classes is None:
            return self
        return FrozenModel(self._graph_with(pixels, classes))

    def _graph_with(self, pixels: PixelsLike | None, classes: Iterable[str] | None) -> Graph:
        graph = dataclasses.replace(self._graph)
        if pixels is not None:
            graph.pixels = checked_pixels(pixels, graph.inputs)
        if classes is not None:
            outputs = list(leaves(graph.outputs))
            require(outputs, "classes must name scores, but the model has no output")
            graph.classes = checked_classes(classes, self._specs[outputs[0]].shape[1:])
        return graph

    def __call__(self, *inputs: np.ndarray) -> Any:
        state, (known, run) = cpu(), self._last
        x: Any = inputs[0] if len(inputs) == 1 else None  # at batch 1, these few lines show
        if (
            type(x) is np.ndarray
            and known == (x.shape, x.dtype, state.family, state.threads)
            and x.flags.aligned
        ):
            return run(x)
        inputs = self._checked(inputs)
        key = *(x.shape for x in inputs), inputs[0].dtype, state.family, state.threads
        run = self._programs(key, lambda: self._program(len(inputs[0]), [x.shape[1:] for x in inputs]))
        self._last = key, run
        return run(*inputs)

    def _compiler(self) -> Compiler:
        family = cpu().family
        return self._compilers.get(family) or self._compilers.setdefault(family, Compiler(self._graph))

    def _largest(self, specs: dict[int, Spec]) -> int:
        """Return the bytes of the largest value that is no constant."""
        constants = {step.outputs[0] for step in self._graph.steps if not step.inputs}
        return max(1, *(_bytes(y) for value, y in specs.items() if value not in constants))

    def _sized(self, batch: Any, shapes: list[Shape]) -> Sized:
        try:
            found = sized(self._graph, batch, shapes, self._latest)
        except ValueError as error:
            changes = [
                f"length {n} on axis {axis}{f' of input {i}' * (len(shapes) > 1)}"
                for i, (shape, x) in enumerate(zip(shapes, self._graph.inputs))
                for axis, (n, usual) in enumerate(zip(shape, x.shape), 1)
                if n != usual
            ]
            raise ValueError(
                f"x cannot have {' and '.join(changes)}: {error}" if changes else str(error)
            ) from None
        self._latest = found
        return found

    def _program(self, count: int, shapes: list[Shape]) -> Callable[..., Any]:
        if not count:
            return lambda *inputs: mapped(lambda value: self._no_samples(value, shapes), self._graph.outputs)
        one = self._sized(1, shapes)
        piece = max(1, PIECE_BYTES // self._largest(one.specs)) * cpu().threads
        if count > piece and is_separable(self._graph, self._sized(BATCH, shapes)):
            return functools.partial(_in_pieces, self._programs_of(piece, count % piece, shapes), piece)
        return self._compiler().program(one if count == 1 else self._sized(count, shapes))

    def _programs_of(self, piece: int, rest: int, shapes: list[Shape]) -> dict[int, Callable[..., Any]]:
        return {
            count: self._compiler().program(self._sized(count, shapes)) for count in (piece, rest) if count
        }

    def _no_samples(self, value: int, shapes: list[Shape]) -> np.ndarray:
        shape, dtype, _ = self._sized(BATCH, shapes).specs[value]
        shape = sized(self._graph, 0, shapes, self._latest).specs[value].shape if UNKNOWN in shape else shape
        lengths = [n.offset if isinstance(n, Length) else n for n in shape]
        require(min(lengths, default=1) == 0, "x must hold a sample, because an output has no batch axis")
        return np.empty(lengths, dtype)

    def _checked(self, inputs: Any) -> tuple[np.ndarray, ...]:
        if len(inputs) != len(self.input_shapes):
            raise TypeError(f"the model takes {len(self.input_shapes)} arrays, got {len(inputs)}")
        for i, (x, shape, dtype) in enumerate(zip(inputs, self.input_shapes, self.input_dtypes)):
            if not isinstance(x, np.ndarray):
                raise TypeError(f"x must be a NumPy array, got {type(x).__module__}.{type(x).__name__}")
            if x.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"x must be {dtype}, as the example was, got {x.dtype}: use astype")
            if x.ndim != 1 + len(shape):
                raise ValueError(f"x must have shape {_batched(shape)}, got {x.shape}")
            for axis, n in enumerate(shape, 1):
                if n not in (None, x.shape[axis]):
                    raise ValueError(
                        f"x must have shape {_batched(shape)}, got {x.shape}: axis {axis}"
                        f"{f' of input {i}' * (len(inputs) > 1)} is not dynamic, and must have length {n}"
                    )
            if len(x) != len(inputs[0]):
                raise ValueError(f"the inputs must have one batch size, got {len(inputs[0])} and {len(x)}")
        return tuple(plain(np.asarray(x)) for x in inputs)

    def tensors(self) -> dict[str, np.ndarray]:
        """Return copies of what the layers hold, under keys such as '/2/weight': a link's path and a name.

        A binary or integer 'weight' is int8 or uint8, in the shape of the layer's W. With it come any
        'scale', 'zero', 'bias', 'input_scale', 'input_zero', 'threshold' and 'flip'; the manual has the
        formulas.
        """
        return inspection.tensors(self._graph)

    def trace(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run the model, and return each layer's 'input', 'sums' and 'output', keyed as in `tensors`.

        Inputs are the integers that the layer multiplies, and sums are exact, as int64. An output is int8 if
        the layer has thresholds, and else its floats. It is slow, and meant for a few samples.
        """
        inputs = self._checked(inputs)
        require(len(inputs[0]), "x must hold a sample")
        self._sized(len(inputs[0]), [x.shape[1:] for x in inputs])
        return inspection.trace(self._graph, inputs)

    def save(self, path: Any) -> None:
        """Write the model, atomically, to exactly this path, or to a binary file object."""
        files.write(path, self._graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenModel, (self._graph,)

    def __repr__(self) -> str:
        inputs = (f"{dtype} {_batched(shape)}" for dtype, shape in zip(self.input_dtypes, self.input_shapes))
        lines, runs = (
            [f"FrozenModel({', '.join(inputs)})"],
            self._compiler().runs(Sized(self._graph.steps, self._specs)),
        )
        unplanned = {number for native, run in runs for number in run if not native}
        for number, step in enumerate(self._graph.steps):
            y, arrays = (
                self._specs[step.outputs[0]],
                ", ".join([*step.arrays, *["(not planned)"] * (number in unplanned)]),
            )
            lines.append(
                f"{number:4} {step.op:24} {step.layer:8} {y.dtype:8} {y.shape!s:18} {arrays}".rstrip()
            )
        return "\n".join(lines)


def _in_pieces(programs: dict[int, Callable[..., Any]], piece: int, *inputs: np.ndarray) -> Any:
    cuts = ([x[i : i + piece] for x in inputs] for i in range(0, len(inputs[0]), piece))
    parts = [programs[len(cut[0])](*cut) for cut in cuts]
    joined = (np.concatenate(column) for column in zip(*map(leaves, parts)))
    return mapped(lambda _: next(joined), parts[0])


def _batched(shape: Shape) -> str:
    return f"({', '.join(['batch', *('any' if n is None else str(n) for n in shape)])})"


def _bytes(x: Spec) -> int:
    return math.prod(x.shape) * (np.dtype(x.dtype).itemsize if x.packed_axis is None else 1)


def freeze(
    model: Link,
    example: Any,
    dynamic: Any = (),
    pixels: PixelsLike | None = None,
    classes: Iterable[str] | None = None,
) -> FrozenModel:
    """Return `model`, as it runs in evaluation mode, in a form that is small, fast and needs no model class.

    Binary layers keep only their packed weights. Whatever monotone steps stand between a sum and the next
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

    A copy of the model is traced, and the result is compared with evaluation on other inputs. A ValueError
    names what cannot be frozen: a Function of your own, an input quantiser with a forward pass of your own, a
    layer that has never run, a NaN in a weight or constant, or a value or branch that was seen to depend on
    the data outside minilow's functions. A warning says if a sample's output depends on its batch, or if
    float64 slows the model down.
    """
    with tracer.standing_in(model, example, cuda.CPU) as stand_in:
        arrays = tracer.example_arrays(example)
        if len({len(x) for x in arrays}) > 1:
            raise ValueError(
                f"example must have one batch size on axis 0, got shapes {[x.shape for x in arrays]}; "
                "let the model take a recurrent state with the batch first, and swap its axes"
            )
        for x in arrays:  # before tracing copies them
            checked_shape(x.shape[1:], MAX_ELEMENTS)
        let_start(stand_in.model)  # so that a missing step is named below
        rng, axes = np.random.default_rng(0), checked_axes(dynamic, arrays)
        # The batch shrinks as the lengths grow, which tells it from them.
        counts = (3, 2) if axes else (2, 3)
        first = _traced(stand_in, [x.take(range(counts[0]), 0, mode="wrap") for x in arrays], bool(axes))
        sizes = list(itertools.islice(_sizes_that_run(stand_in, arrays, axes), _SIZES)) if axes else []
        errors = []
        for size in sizes[:_TRIALS] or [arrays]:  # at one of them, two lengths may be equal by chance
            second = _traced(stand_in, [verification.other_data(x, counts[1], rng) for x in size], bool(axes))
            try:
                frozen, warnings = _from_traces(stand_in, (first, second), axes, [arrays, *sizes], rng)
                break
            except ValueError as error:
                errors.append(str(error))
        else:
            raise ValueError(errors[0])
    for message in warnings:
        mistakes.warn(message)
    return frozen.with_metadata(pixels=pixels, classes=classes)


def graph_of(frozen: FrozenModel) -> Graph:
    """Return the graph, for a back end to write."""
    return frozen._graph


def as_frozen(model: Link | FrozenModel, example: Any, dynamic: Any = ()) -> FrozenModel:
    """Freeze a link for an export, or check that a frozen model takes the example, if there is one."""
    if not isinstance(model, FrozenModel):
        return freeze(model, example, dynamic)
    require(
        dynamic == (), f"dynamic must be () for a frozen model, which has its axes already; got {dynamic!r}"
    )
    if example is not None:
        model(*tracer.example_arrays(example))
    return model


def _from_traces(
    stand_in: tracer.StandIn,
    traces: tuple[tracer.Trace, tracer.Trace],
    axes: list[list[int]],
    examples: list[Any],
    rng: np.random.Generator,
) -> tuple[FrozenModel, list[str]]:
    """Return the model of two traces and any warnings. All examples but the first are checked briefly."""
    if changed := stand_in.changed():
        raise ValueError(
            f"cannot freeze the model: running it sets {', '.join(changed[:4])}, as in a layer that "
            "has never run; train or calibrate it, load its weights or call it once first"
        )
    _refuse_nan(stand_in, traces[0])
    graph, warnings = lower(*traces, axes)
    try:
        fold(graph)
        frozen = FrozenModel(graph)
        for i, arrays in enumerate(examples):
            verification.verify(frozen, stand_in, traces, arrays, rng, briefly=i > 0)
    except ValueError as error:
        raise ValueError(f"cannot freeze the model: {error}") from None
    return frozen, warnings


def _refuse_nan(stand_in: tracer.StandIn, trace: tracer.Trace) -> None:
    """Name a NaN among the constants that the outputs depend on. An infinity may be meant, as in a mask."""
    uses = [(str(call), x) for call in needed(trace.calls, trace.outputs) for x in call.inputs]
    uses += [("an output", y) for y in leaves(trace.outputs)]
    for user, x in uses:
        if x.varies or not tracer.has_nan(x.array):
            continue
        # A constant that was computed from parameters, such as W.T, has no path of its own.
        paths = [x.path] if x.path else stand_in.paths_with_nan()
        require(paths, f"cannot freeze {user}: a constant holds NaN")
        raise ValueError(
            f"cannot freeze {user}: there is NaN in {', '.join(paths[:4])}, so training has diverged"
        )


def _sizes_that_run(
    stand_in: tracer.StandIn, arrays: list[np.ndarray], axes: list[list[int]]
) -> Iterator[Any]:
    """Yield the example at the other sizes that the model takes. It must take one."""
    refusals, found = [], False
    for resized in other_sizes(arrays, axes):
        try:
            stand_in(*(as_variable(x.copy()) for x in resized))
        except Exception as error:  # a user's model may raise anything
            refusals.append(f"on {', '.join(str(x.shape) for x in resized)}: {error}")
        else:
            found = True
            yield resized
    require(
        found,
        f"cannot freeze the model, which takes no other lengths on the dynamic axes; {''.join(refusals[:1])}",
    )


def _traced(stand_in: tracer.StandIn, batch: list[np.ndarray], with_makers: bool) -> tracer.Trace:
    try:
        return stand_in.trace(batch, with_makers=with_makers)
    except ValueError as error:
        shapes = ", ".join(str(x.shape) for x in batch)
        raise ValueError(
            f"cannot freeze the model, which must take any batch size on axis 0; on {shapes}: {error}"
        ) from error


def load(path: Any) -> FrozenModel:
    """Return the model that `save` wrote to a path or a binary file object. No code is ever loaded.

    A truncated, inconsistent or newer file, or one that passes a size limit, raises a ValueError before any
    kernel runs.
    """
    try:
        graph = files.read(path)
        try:
            return FrozenModel(graph)
        except TypeError as error:  # in a file, a wrong type is damage
            raise ValueError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {file_name(path)} as a frozen model: {error}") from None
