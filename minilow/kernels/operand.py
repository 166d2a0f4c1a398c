"""What products multiply, and what they are multiplied by: operands and plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from minilow.cuda import Array, get_array_module
from minilow.kernels.device.dispatch import family_of

Shape = tuple[int, ...]
Span = tuple[int, int]  # the least and the greatest code that may occur
# What multiplies floats by floats. 'pool' is the ordered kernel, chosen for its threads, not for its order.
Engine = Literal["blas", "pool", "ordered"]


class Plan(NamedTuple):
    """A kernel made ready for its second operand. `run` takes any first one like that of the planning."""

    kernel: str
    run: Callable[..., Any]


class OperandType(NamedTuple):
    """All that the choice of a kernel may depend on. It holds no values, so a choice can be kept.

    Attributes:
        family: 'gpu', or the CPU's kernel family.
        span: Of the integers that bits or codes stand for.
        scale, zero: Their shapes, or None if there are none.
        halfway: Whether a single zero point on the CPU lies between two codes.
        edges: Those of the blocks along the last axis, if there are any.
    """

    kind: str
    shape: Shape
    family: str
    span: Span = (0, 0)
    scale: Shape | None = None
    zero: Shape | None = None
    halfway: bool = False
    edges: tuple[int, ...] | None = None

    @property
    def on_gpu(self) -> bool:
        return self.family == "gpu"


class Operand:
    """A matrix, or a stack of them, that is contracted along its last axis.

    A new kind defines `kind`, `shape`, `like`, `unpack` and `map_rows`. The other methods go through floats
    unless it has a better way.

    Attributes:
        kind: Its name in the table of kernels.
        scale: None, or the factor of each row, which broadcasts to the leading axes.
    """

    __slots__ = ()
    kind: ClassVar[str]
    scale: Array = None

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def like(self) -> Array:
        """Some array on the operand's device, with the dtype in which it is multiplied."""
        raise NotImplementedError

    def unpack(self) -> Array:
        """Return the values as floats, scale included."""
        raise NotImplementedError

    def map_rows(self, change: Callable[[Array], Array]) -> Operand:
        """Apply an indexing, reshaping or broadcasting of the leading axes; `change` keeps the last axis."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def describe(self) -> OperandType:
        """Return what the table chooses a kernel by."""
        return OperandType(self.kind, self.shape, family_of(self.like))

    def reshape_rows(self, *rows: int) -> Operand:
        """Give the leading axes the shape `rows`."""
        return self.map_rows(lambda x: x.reshape(*rows, x.shape[-1]))

    def flattened(self, *rows: int) -> Operand:
        """Give the first axis the shape `rows`, and make all the others into one."""
        return FloatMatrix(self.unpack().reshape(*rows, -1))

    def transposed(self) -> tuple[Operand, Array]:
        """Swap the last two axes. Also return the rows' scale if the result leaves it out, else None."""
        return FloatMatrix(self.unpack().swapaxes(-1, -2)), None

    def joined(self, others: Sequence[Operand]) -> Operand:
        """Put the rows of other matrices, of any kind, below those of this one."""
        parts = [part.unpack() for part in (self, *others)]
        return FloatMatrix(get_array_module(self.like).concatenate(parts))


class FloatMatrix(Operand):
    """A float32 or float64 array of any strides."""

    __slots__ = ("array",)
    kind = "floats"

    def __init__(self, array: Array) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def like(self) -> Array:
        return self.array

    def unpack(self) -> Array:
        return self.array

    def map_rows(self, change: Callable[[Array], Array]) -> Operand:
        return FloatMatrix(change(self.array))

    def reshape_rows(self, *rows: int) -> Operand:
        return FloatMatrix(self.array.reshape(*rows, self.array.shape[-1]))
