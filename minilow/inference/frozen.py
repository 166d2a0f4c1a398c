"""Freezing, running, saving and loading."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.inference import files, tracing, verification
from minilow.inference.checking import infer, is_separable
from minilow.inference.folding import fold
from minilow.inference.graph import MAX_ELEMENTS, Graph, Spec, checked_shape, leaves, mapped, require
from minilow.inference.lengths import UNKNOWN, Length
from minilow.inference.lowering import lower
from minilow.inference.program import build
from minilow.kernels.dispatch import cpu
from minilow.link import Link
from minilow.quantizers.learned import let_start
from minilow.utils import mistakes
from minilow.utils.arrays import plain
from minilow.utils.files import file_name

PIECE_BYTES = 1 << 20  # of the largest value, for each thread, when a batch goes through in pieces


class FrozenModel:
    """A model for inference on the CPU, from `freeze` or `load`. Several threads may call it at once.

    Call it on NumPy arrays of any one batch size; it returns an array, or a tuple where the model did.
    Printing it lists its steps.

    Attributes:
        input_shapes: The shape of one sample, for each input.
        input_dtypes: The dtype of each input.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._specs = infer(graph, 1)
        self._any_batch = infer(graph, earlier=self._specs)
        self._separable, self._checked_count = is_separable(graph, self._any_batch), 1
        self.input_shapes = tuple(x.shape for x in graph.inputs)
        self.input_dtypes = tuple(np.dtype(x.dtype) for x in graph.inputs)
        computed = [
            *range(len(graph.inputs)),
            *(y for step in graph.steps if step.inputs for y in step.outputs),
        ]
        self._sample_bytes = max(_bytes(self._specs[value]) for value in computed)
        self._piece = max(1, PIECE_BYTES // self._sample_bytes)
        self._programs: dict[str, Callable[..., Any]] = {}  # by kernel family, which decides the layouts

    def __call__(self, *inputs: np.ndarray) -> Any:
        x: Any = inputs[0] if len(inputs) == len(self.input_shapes) == 1 else None
        usual = type(x) is np.ndarray and x.dtype is self.input_dtypes[0] and x.flags.aligned
        if not (usual and x.ndim and x.shape[1:] == self.input_shapes[0]):
            inputs = self._checked(inputs)
        state, count = cpu(), len(inputs[0])
        run = self._programs.get(state.family)
        if run is None:
            run = self._programs[state.family] = build(self._graph, self._specs)
        piece = self._piece * state.threads
        if not count:
            return mapped(self._no_samples, self._graph.outputs)
        if not self._separable and count != self._checked_count:  # some lengths follow only from the count
            infer(self._graph, count, self._specs)
            self._checked_count = count
        if count <= piece or not self._separable:
            return run(*inputs)
        parts = [run(*[x[i : i + piece] for x in inputs]) for i in range(0, count, piece)]
        joined = (np.concatenate(column) for column in zip(*map(leaves, parts)))
        return mapped(lambda _: next(joined), parts[0])

    def _no_samples(self, value: int) -> np.ndarray:
        shape, dtype, _ = self._any_batch[value]
        shape = infer(self._graph, 0, self._specs)[value].shape if UNKNOWN in shape else shape
        lengths = [n.offset if isinstance(n, Length) else n for n in shape]
        require(min(lengths, default=1) == 0, "x must hold a sample, because an output has no batch axis")
        return np.empty(lengths, dtype)

    def _checked(self, inputs: Any) -> tuple[np.ndarray, ...]:
        if len(inputs) != len(self.input_shapes):
            raise TypeError(f"the model takes {len(self.input_shapes)} arrays, got {len(inputs)}")
        for x, shape, dtype in zip(inputs, self.input_shapes, self.input_dtypes):
            if not isinstance(x, np.ndarray):
                raise TypeError(f"x must be a NumPy array, got {type(x).__module__}.{type(x).__name__}")
            if x.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"x must be {dtype}, as the example was, got {x.dtype}: use astype")
            if not x.ndim or x.shape[1:] != shape:
                raise ValueError(f"x must have shape {_batched(shape)}, got {x.shape}")
            if len(x) != len(inputs[0]):
                raise ValueError(f"the inputs must have one batch size, got {len(inputs[0])} and {len(x)}")
        return tuple(plain(np.asarray(x)) for x in inputs)

    def save(self, path: Any) -> None:
        """Write the model, atomically, to exactly this path, or to a binary file object."""
        files.write(path, self._graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenModel, (self._graph,)

    def __repr__(self) -> str:
        lines = [f"FrozenModel({', '.join(f'{x.dtype} {_batched(x.shape)}' for x in self._graph.inputs)})"]
        for number, step in enumerate(self._graph.steps):
            y, arrays = self._specs[step.outputs[0]], ", ".join(step.arrays)
            lines.append(
                f"{number:4} {step.op:24} {step.layer:8} {y.dtype:8} {y.shape!s:18} {arrays}".rstrip()
            )
        return "\n".join(lines)


def _batched(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['batch', *map(str, shape)])})"


def _bytes(x: Spec) -> int:
    return math.prod(x.shape) * (np.dtype(x.dtype).itemsize if x.packed_axis is None else 1)


def freeze(model: Link, example: Any) -> FrozenModel:
    """Return `model`, as it runs in evaluation mode, in a form that is small, fast and needs no model class.

    Binary layers keep only their packed weights. Whatever monotone steps stand between a sum and the next
    sign become one threshold per channel. Integer weights stay integers, and all others keep their width.
    `model` may be on any device and is left unchanged.

    Args:
        example: A batch of inputs, or a tuple of them, with the samples on axis 0. It fixes the dtypes and
            all the other axes.

    A copy of the model is traced, and the result is compared with evaluation on other inputs. A ValueError
    names what cannot be frozen: a Function of your own, an input quantiser with a forward pass of your own, a
    layer that has never run, or a value or branch that was seen to depend on the data outside minilow's
    functions. A warning says if a sample's output depends on its batch, or if float64 slows the model down.
    """
    with tracing.standing_in(model, example, cuda.CPU) as stand_in:
        arrays = tracing.example_arrays(example)
        if len({len(x) for x in arrays}) > 1:
            raise ValueError(
                f"example must have one batch size on axis 0, got shapes {[x.shape for x in arrays]}"
            )
        for x in arrays:  # before tracing copies them
            checked_shape(x.shape[1:], MAX_ELEMENTS)
        let_start(stand_in.model)  # so that a missing step is named below
        rng = np.random.default_rng(0)
        first = _traced(stand_in, [x.take([0, 1], 0, mode="wrap") for x in arrays])
        second = _traced(stand_in, [verification.other_data(x, 3, rng) for x in arrays])
        if changed := stand_in.changed():
            raise ValueError(
                f"cannot freeze the model: running it sets {', '.join(changed[:4])}, as in a layer that "
                "has never run; train or calibrate it, load its weights or call it once first"
            )
        graph, warnings = lower(first, second)
        try:
            fold(graph)
            frozen = FrozenModel(graph)
            verification.verify(frozen, stand_in, (first, second), arrays, rng)
        except ValueError as error:
            raise ValueError(f"cannot freeze the model: {error}") from None
    for message in warnings:
        mistakes.warn(message)
    return frozen


def _traced(stand_in: tracing.StandIn, batch: list[np.ndarray]) -> tracing.Trace:
    try:
        return stand_in.trace(batch)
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
        return FrozenModel(files.read(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {file_name(path)} as a frozen model: {error}") from None
