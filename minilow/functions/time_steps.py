"""A batch of sequences laid out as rows, and a product that quantises each of its time steps alone."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays
from minilow.functions.quantized_product import active, operand
from minilow.kernels import BitMatrix, products
from minilow.kernels.bits import map_rows, values
from minilow.kernels.dispatch import cpu
from minilow.kernels.layout import dense
from minilow.kernels.products import Engine, Operand
from minilow.link import Link
from minilow.quantizers.base import Backward, Quantized, Quantizer, straight_through
from minilow.quantizers.formats import BFP, MX, BlockFormat, Float
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign, Step

# With fewer sequences than this, the vectors of minilow's float kernel are mostly empty, and BLAS is faster.
MIN_POOL_BATCH = 12
_FORMATS = (BFP, Float, MX)


class Run(NamedTuple):
    """Consecutive time steps in which the same sequences take part."""

    rows: slice
    steps: list[slice]  # the rows of each
    members: Any  # indexes those sequences in the batch


class Schedule:
    """Where each time step's rows lie, once the padding of a (T, B, features) array is left out.

    Attributes:
        kept: None if there is no padding, else the places of those rows among all T·B, on the device.
    """

    def __init__(
        self, length: int, batch: int, lengths: np.ndarray | None = None, device: int = cuda.CPU
    ) -> None:
        self.batch, self.kept, self.runs = batch, None, []
        shape = [(length, batch)]
        if lengths is not None and (lengths < length).any():
            self.kept = cuda.to_device(device, np.flatnonzero(np.arange(length)[:, None] < lengths))
            ends = np.unique(np.append(lengths, 0)).tolist()
            shape = [(end - start, int((lengths > start).sum())) for start, end in itertools.pairwise(ends)]
        first = 0
        for count, size in shape or [(0, batch)]:
            steps = [slice(first + t * size, first + (t + 1) * size) for t in range(count)]
            members = slice(None) if self.kept is None or size == batch else self.kept[steps[0]] % batch
            self.runs.append(Run(slice(first, first + count * size), steps, members))
            first += count * size
        self.size, self.steps = first, [step for run in self.runs for step in run.steps]


def joined(parts: Sequence[Operand]) -> Operand:
    """Stack the rows of matrices, which stay packed if they all are."""
    first = parts[0]
    if len(parts) == 1:
        return first
    xp = cuda.get_array_module(products.storage(first))
    if not all(isinstance(part, BitMatrix) and part.signed == first.signed for part in parts):
        return xp.concatenate([values(part) for part in parts])
    words, taint = xp.concatenate([p.words for p in parts]), xp.concatenate([p._taint for p in parts])
    scaled = any(part.scale is not None for part in parts)
    scale = xp.concatenate([part._factor() for part in parts]) if scaled else None
    return BitMatrix(words, first.length, first.signed, scale, taint)


def _summed(gradients: Sequence[Arrays]) -> list[Array]:
    return [sum(parts[1:], parts[0]) for parts in zip(*gradients)]


class Stepwise:
    """A quantiser, or None, applied to each step's rows alone. They come all at once or a step at a time."""

    def __init__(
        self,
        quantizer: Quantizer | None,
        schedule: Schedule,
        dtype: Any,
        packed: bool = False,
        needs_grad: bool = False,
    ) -> None:
        self.quantizer, self.schedule = active(quantizer), schedule
        self.settings = dtype, packed, needs_grad
        # The built-in formats have shortcuts, which a subclass's own `quantize` would not go through.
        self.format = (
            quantizer if isinstance(quantizer, BlockFormat) and type(quantizer) in _FORMATS else None
        )
        self.parts: dict[int, Operand] = {}
        self.rounders: dict[int, Callable[[Array, Array], None]] = {}
        self.store: Array = None

    def one(self, x: Array) -> Quantized:
        if isinstance(self.quantizer, Link):
            self.quantizer._parameters(x)  # which may start from the first data that they see
        return operand(self.quantizer, x, -1, *self.settings)

    def step(self, x: Array, rows: slice) -> Quantized:
        """Quantise the dense matrix of one step, and keep the value for `all_steps`."""
        if self.format is None:
            result = self.one(x)
            self.parts[rows.start] = result.value
            return result
        if len(x) not in self.rounders:
            self.rounders[len(x)] = self.format._rounder(x)
            if self.store is None:
                self.store = cuda.get_array_module(x).empty((self.schedule.size, x.shape[1]), x.dtype)
        self.rounders[len(x)](x, out := self.store[rows])
        return Quantized(out, straight_through)

    def all_steps(self) -> Operand:
        return joined([self.parts[start] for start in sorted(self.parts)]) if self.parts else self.store

    def sequence(self, x: Array) -> Quantized:
        """Quantise the rows of all the steps."""
        runs, steps = self.schedule.runs, self.schedule.steps
        if self.quantizer is None or type(self.quantizer) in (Sign, Step):  # no element depends on another
            return self.one(x)
        if self.format is not None:
            stacks = (x[run.rows].reshape(len(run.steps), -1, x.shape[1]) for run in runs)
            value = joined([self.format._quantize_each(stack).reshape(-1, x.shape[1]) for stack in stacks])
            return Quantized(value.astype(self.settings[0], copy=False), straight_through)
        parts, backwards = zip(*(self.one(x[rows]) for rows in steps))

        def backward(g: Array) -> Arrays:
            results = [inner(g[rows]) for inner, rows in zip(backwards, steps)]
            return joined([result[0] for result in results]), *_summed([result[1:] for result in results])

        return Quantized(
            joined(parts), straight_through if set(backwards) == {straight_through} else backward
        )


class StepProduct:
    """x·Wᵀ + b under a Precision, as a linear layer would give it if it were called at each time step.

    W is quantised once, and its gradient is one product over all the steps.

    Attributes:
        late_bias: b if the caller is to add it, which spares a pass. It is None if b is already in the
            results.
    """

    def __init__(
        self, precision: Precision, W: Array, b: Array, dtype: Any, schedule: Schedule, record: bool
    ) -> None:
        self.precision, self.dtype, self.schedule = precision, dtype, schedule
        self.ordered = precision.accumulate == "ordered"
        packed = dtype is np.float32 and not self.ordered
        self.input = Stepwise(precision.input, schedule, dtype, packed, record)
        self.output = Stepwise(precision.output, schedule, dtype, False, record)
        self.w, self.weight_backward = operand(active(precision.weight), W, -1, dtype, packed, record)
        b = None if b is None else dense(b).astype(dtype, copy=False)
        self.bias: Array = None if precision.output is None else b
        self.late_bias: Array = b if precision.output is None else None
        self.backwards: dict[int | None, tuple[Backward, Backward]] = {}
        self.x: Operand = None
        # BLAS would repack W at every step, and its spinning threads would starve the kernels in between.
        self.pooled = packed and products.has_pool(W) and schedule.batch >= MIN_POOL_BATCH
        self.mirrored = self.pooled and not isinstance(self.w, BitMatrix)
        self.engine: Engine = "pool"

    def times_step(self, w: Array, x: Array) -> Array:
        """Return x·wᵀ as a view of w·xᵀ, for which the kernel packs one step's x and not the weights."""
        out = np.empty((1, len(w), len(x)), np.float32)
        cpu().kernels.dot_ordered(w[None], x[None], False, out)
        return out[0].T

    def forward(self, x: Array, rows: slice | None = None) -> Array:
        """Return the product for the `rows` of one step, or by default for all of them."""
        x, input_backward = self.input.sequence(x) if rows is None else self.input.step(x, rows)
        if not self.pooled:
            self.engine = products.engine_for(x, self.w, self.ordered)
        if self.mirrored and rows is not None and self.bias is None and not isinstance(x, BitMatrix):
            y = self.times_step(self.w, x)
        else:
            y = products.product(x, self.w, self.engine, self.bias)
        output_backward: Backward = straight_through
        if self.output.quantizer is not None:
            y, output_backward = self.output.sequence(y) if rows is None else self.output.one(y)
            y = y.copy(order="C")  # the gates overwrite it
        self.backwards[rows and rows.start] = input_backward, output_backward
        if rows is None:
            self.x = x
        return y


class StepGradients:
    """One backward pass through a StepProduct. `g`, for all the rows, may be filled a step at a time."""

    def __init__(self, product: StepProduct, g: Array) -> None:
        self.product, self.g = product, g
        precision, settings = product.precision, (product.schedule, product.dtype)
        self.plain = Stepwise(None, *settings)  # collects g behind the output's quantiser
        self.incoming = Stepwise(precision.grad_output, *settings)
        self.outgoing = Stepwise(precision.grad_input, *settings)
        self.rounded: Array = None
        self.transposed: Array = None
        self.for_input: list[Arrays] = []
        self.for_output: list[Arrays] = []

    def backward(self, rows: slice | None = None, wanted: bool = True) -> Array:
        """Return the gradient of the x that went with `rows`, if it is `wanted`."""
        product, g = self.product, self.g if rows is None else self.g[rows]
        input_backward, output_backward = product.backwards[rows and rows.start]
        if output_backward is not straight_through:
            g, *others = output_backward(g.copy())
            g = self.plain.step(dense(g), rows or slice(0, None)).value
            self.for_output.append(tuple(others))
        if self.incoming.quantizer is not None:
            if rows is None:
                g = self.rounded = self.incoming.sequence(g).value
            else:
                g = self.incoming.step(g, rows).value
        if not (wanted or isinstance(product.input.quantizer, Link)):
            return None
        if product.mirrored and rows is not None:
            if self.transposed is None:
                self.transposed = dense(product.w.T)
            gx = product.times_step(self.transposed, g)
        else:
            gx = products.matmul(g, product.w, product.engine)
        if input_backward is not straight_through:
            gx, *others = input_backward(gx)
            self.for_input.append(tuple(others))
        if self.outgoing.quantizer is not None:
            gx = (self.outgoing.sequence(gx) if rows is None else self.outgoing.one(gx)).value
        return gx

    def unrounded(self) -> Array:
        """Return the gradient of the product itself, for all the rows."""
        return self.plain.all_steps() if self.plain.parts else self.g

    def bias_gradient(self) -> Array:
        return products.bias_gradient(self.unrounded(), self.product.engine)

    def weight_gradients(self, wanted: bool) -> Arrays:
        """Return the gradient of W, if it is `wanted`, and those of the three quantisers' parameters."""
        product, gW, for_weight = self.product, None, []
        if wanted or isinstance(active(product.precision.weight), Link):
            x = product.input.all_steps() if product.x is None else product.x
            if self.incoming.quantizer is None:
                g = self.unrounded()
            else:
                g = self.incoming.all_steps() if self.rounded is None else self.rounded
            # grad_weight rounds each step's share before they are added.
            finish = Stepwise(product.precision.grad_weight, product.schedule, product.dtype)
            for rows in [slice(None)] if finish.quantizer is None else product.schedule.steps:
                share = products.matmul(g[rows].T, map_rows(x, operator.itemgetter(rows)), product.engine)
                share, *others = product.weight_backward(share)
                gW = finish.one(share).value if gW is None else gW + finish.one(share).value
                for_weight.append(tuple(others))
        return gW, *_summed(self.for_input), *_summed(for_weight), *_summed(self.for_output)
