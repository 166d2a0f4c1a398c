"""Running, saving and loading a frozen model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.datasets.tokenizer import Tokenizer
from minilow.inference import inspection
from minilow.inference.graph import files, following
from minilow.inference.graph.checking import Sized, infer, is_separable, sized
from minilow.inference.graph.expressions import BATCH_SIZE
from minilow.inference.graph.nodes import Graph, Pixels, leaves, mapped
from minilow.inference.metadata import PixelsLike, checked_classes, checked_pixels
from minilow.inference.runtime.program import KEPT_SHAPES, Compiler, Recent
from minilow.kernels.device import caches
from minilow.kernels.device.dispatch import cpu
from minilow.utils.arguments import require
from minilow.utils.arrays import plain
from minilow.utils.files import file_name
from minilow.utils.lengths import BATCH, UNKNOWN, Length, Shape

PIECE_BYTES = 1 << 20  # of the largest value, for each thread, when a batch goes through in pieces


class FrozenModel:
    """A model for inference on the CPU, from `freeze` or `load`. Several threads may call it at once.

    Call it on NumPy arrays of any one batch size; it returns an array, or a tuple where the model did.
    The first call with a shape plans the kernels for it. Printing it lists its nodes.

    Attributes:
        input_shapes: The shape of one sample, for each input, with None on a dynamic axis.
        input_dtypes: The dtype of each input.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._specs = graph, infer(graph, 1)
        following.check_form(graph, self._specs)
        if any(UNKNOWN in y.shape for y in infer(graph, earlier=self._specs).values()):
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
        self._latest = Sized(graph.nodes, self._specs)
        self._drop_programs()
        self._graph = self._graph_with(graph.pixels, graph.classes)
        caches.register(self, FrozenModel._drop_programs)

    def _drop_programs(self) -> None:
        self._programs = Recent(KEPT_SHAPES)
        self._last: tuple[Hashable, Any] = None, None  # the key and the program of the latest call

    @property
    def pixels(self) -> Pixels | None:
        """The input values of (black, white), each a float or one for each channel; None if unknown."""
        return self._graph.pixels

    @property
    def classes(self) -> list[str] | None:
        """The name of each label; None if unknown."""
        return None if self._graph.classes is None else list(self._graph.classes)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """A language model's tokenizer, if it had one when it was frozen."""
        return self._graph.tokenizer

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

    def _planned(self) -> set[int]:
        """Return the numbers of the nodes that run natively, on one sample of the example's size."""
        runs = self._compiler().runs(Sized(self._graph.nodes, self._specs))
        return {number for native, run in runs for number in run if native}

    def _largest(self, specs: dict[int, Spec]) -> int:
        """Return the bytes of the largest value that is no constant."""
        constants = self._graph.constants
        return max(1, *(_bytes(y) for value, y in specs.items() if value not in constants))

    def _sized(self, batch: int | Length, shapes: list[Shape]) -> Sized:
        try:
            found = sized(self._graph, batch, shapes, self._latest)
        except following.BrokenCondition:
            raise
        except ValueError as error:
            changes = " and ".join(self._unusual_lengths(shapes))
            raise ValueError(f"x cannot have {changes}: {error}" if changes else str(error)) from None
        self._latest = found
        return found

    def _unusual_lengths(self, shapes: list[Shape]) -> Iterator[str]:
        for i, (shape, x) in enumerate(zip(shapes, self._graph.inputs)):
            for axis, (n, usual) in enumerate(zip(shape, x.shape), 1):
                if n != usual:
                    yield f"length {n} on {self._axis_name(axis, i)}"

    def _axis_name(self, axis: int, number: int) -> str:
        return f"axis {axis} of input {number}" if len(self.input_shapes) > 1 else f"axis {axis}"

    def _at_size(self, count: int, shapes: list[Shape]) -> Sized:
        """Return the graph for a batch of such samples. A ValueError states any condition that it breaks."""
        inputs = {value: Spec((count, *shape), "") for value, shape in enumerate(shapes)}
        following.check_conditions(self._graph, inputs)
        found = self._sized(count, shapes)
        following.check_conditions(self._graph, found.specs)
        return found

    def _program(self, count: int, shapes: list[Shape]) -> Callable[..., Any]:
        if not count:
            return lambda *inputs: mapped(lambda value: self._no_samples(value, shapes), self._graph.outputs)
        if count > 1 and self._takes_one_sample(shapes):
            return functools.partial(_in_pieces, {1: self._program(1, shapes)}, 1)
        whole = self._at_size(count, shapes)
        if count > 1:
            piece = max(1, PIECE_BYTES // self._largest(self._sized(1, shapes).specs)) * cpu().threads
            if count > piece and is_separable(self._graph, self._sized(BATCH, shapes)):
                return functools.partial(_in_pieces, self._programs_of(piece, count % piece, shapes), piece)
        return self._compiler().program(whole)

    def _takes_one_sample(self, shapes: list[Shape]) -> bool:
        """Return whether an imported file has a batch of one built in, and each output has one row."""
        for (name, length, count), _ in self._graph.conditions:
            if name == "==" and tuple(leaves(length)) == BATCH_SIZE and count == 1:
                specs = self._at_size(1, shapes).specs
                return all(specs[y].shape[:1] == (1,) for y in leaves(self._graph.outputs))
        return False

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

    def _checked(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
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
                        f"x must have shape {_batched(shape)}, got {x.shape}: "
                        f"{self._axis_name(axis, i)} is not dynamic, and must have length {n}"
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
        self._at_size(len(inputs[0]), [x.shape[1:] for x in inputs])
        return inspection.trace(self._graph, inputs)

    def save(self, path: Any) -> None:
        """Write the model, atomically, to exactly this path, or to a binary file object."""
        files.write(path, self._graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenModel, (self._graph,)

    def __repr__(self) -> str:
        inputs = (f"{dtype} {_batched(shape)}" for dtype, shape in zip(self.input_dtypes, self.input_shapes))
        lines = [f"FrozenModel({', '.join(inputs)})"]
        planned = self._planned()
        for number, node in enumerate(self._graph.nodes):
            y = self._specs[node.outputs[0]]
            notes = list(node.arrays)
            if node.inputs and number not in planned:
                notes.append("(not planned)")
            line = f"{number:4} {node.op:24} {node.layer:8} {y.dtype:8} {y.shape!s:18} {', '.join(notes)}"
            lines.append(line.rstrip())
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


def graph_of(frozen: FrozenModel) -> Graph:
    """Return the graph, for a back end to write."""
    return frozen._graph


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
