"""The tensors and operators of a .tflite file, checked."""

from __future__ import annotations

import collections
import functools
import math
import os
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow.core.specs import DTYPES, MAX_AXES
from minilow.utils.arguments import import_extra, require

_MOST_BYTES = 2**31
_MOST_OPERATORS, _MOST_OPERANDS = 20_000, 1024
_MOST_SHARING = 64  # how many times its own size a file's constants may have, since tensors can share data
_DAMAGED = "it is truncated or damaged"


class Tensor(NamedTuple):
    """`shape` has None for an open length beyond axis 0. `values` are those of a constant.

    If it has a `scale`, it stands for scale·(integers − zero), with one of each for all or along `axis`.
    """

    number: int
    name: str
    shape: list[Any]
    dtype: np.dtype
    values: np.ndarray | None
    scale: np.ndarray | None
    zero: np.ndarray
    axis: int


class Operator(NamedTuple):
    """An optional input that is left out is None. `options` is a table of the `tflite` package, or None."""

    kind: str
    inputs: list[Any]
    outputs: list[Tensor]
    options: Any

    def option(self, name: str, default: int = 0) -> Any:
        return default if self.options is None else getattr(self.options, name)()


class Subgraph(NamedTuple):
    inputs: list[Tensor]
    operators: list[Operator]
    outputs: list[Tensor]


def parse(path: str, supported: Collection[str]) -> Subgraph:
    """Return the file's main graph, if all its operators are of the `supported` kinds."""
    schema = import_extra("tflite", "tflite", "reading TFLite")
    require(os.path.getsize(path) < _MOST_BYTES, "it passes the limit of 2 GiB")
    with open(path, "rb") as file:
        require(file.read(8)[4:] == b"TFL3", "it is no TFLite file")
        file.seek(0)
        content = file.read()
    try:
        return _Parser(schema, content).subgraph(supported)
    except (
        struct.error,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
    ):  # an offset that leads astray
        raise ValueError(_DAMAGED) from None


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def _vector(table: Any, name: str) -> np.ndarray:
    try:
        return (
            np.empty(0, np.uint8) if getattr(table, f"{name}IsNone")() else getattr(table, f"{name}AsNumpy")()
        )
    except ValueError:  # it ends beyond the file
        raise ValueError(_DAMAGED) from None


def _checked(index: int, count: int) -> int:
    """The generated classes check no index."""
    require(0 <= index < count, _DAMAGED)
    return index


class _Parser:
    def __init__(self, schema: Any, content: bytes) -> None:
        self.schema, self.content = schema, content
        self.kinds, self.types = _names(schema.BuiltinOperator), _names(schema.TensorType)
        self.tables = _names(schema.BuiltinOptions)
        self.model = schema.Model.GetRootAs(content)
        self.graph = self.model.Subgraphs(_checked(0, self.model.SubgraphsLength()))
        self.room = _MOST_SHARING * len(content)
        self.tensor = functools.cache(self._tensor)

    def subgraph(self, supported: Collection[str]) -> Subgraph:
        count = self.graph.OperatorsLength()
        require(count <= _MOST_OPERATORS, f"its {count} operators pass the limit of {_MOST_OPERATORS}")
        tables = [self.graph.Operators(i) for i in range(count)]
        kinds = list(map(self.kind, tables))
        unknown = collections.Counter(kind for kind in kinds if kind not in supported)
        listed = ", ".join(f"{kind} ({count}×)" for kind, count in sorted(unknown.items()))
        require(
            not unknown,
            f"these operators are not supported: {listed}. Convert the model again without them, "
            "as by leaving out its post-processing or an accelerator's compiler, or export it as ONNX",
        )
        operators = list(map(self.operator, kinds, tables))
        inputs, outputs = (self.operands(self.graph, name) for name in ("Inputs", "Outputs"))
        require(outputs, "it has no output")
        return Subgraph(inputs, operators, outputs)

    def operands(self, table: Any, name: str, optional: bool = False) -> list[Any]:
        numbers = _vector(table, name)
        require(len(numbers) <= _MOST_OPERANDS, _DAMAGED)
        return [None if optional and number == -1 else self.tensor(number) for number in numbers.tolist()]

    def kind(self, operator: Any) -> str:
        code = self.model.OperatorCodes(_checked(operator.OpcodeIndex(), self.model.OperatorCodesLength()))
        kind = self.kinds.get(code.BuiltinCode(), f"number {code.BuiltinCode()}")
        return f"the custom {_text(code.CustomCode())!r}" if kind == "CUSTOM" else kind

    def operator(self, kind: str, operator: Any) -> Operator:
        options, table = None, operator.BuiltinOptions()
        if table and (name := self.tables.get(operator.BuiltinOptionsType(), "NONE")) != "NONE":
            options = getattr(self.schema, name)()
            options.Init(table.Bytes, table.Pos)
        return Operator(
            kind, self.operands(operator, "Inputs", True), self.operands(operator, "Outputs"), options
        )

    def _tensor(self, number: int) -> Tensor:
        tensor = self.graph.Tensors(_checked(number, self.graph.TensorsLength()))
        name, kind = _text(tensor.Name()), self.types.get(tensor.Type(), "a newer type").lower()
        try:
            require(kind in (*DTYPES, "int4"), f"it must hold NumPy's real numbers or int4, got {kind}")
            require(tensor.Sparsity() is None, "it is sparse: convert the model without sparsity")
            lengths, signature = _vector(tensor, "Shape"), _vector(tensor, "ShapeSignature")
            require(len(lengths) <= MAX_AXES and len(signature) in (0, len(lengths)), _DAMAGED)
            require((lengths >= 0).all(), _DAMAGED)
            shape: list[int | None] = lengths.tolist()
            values = self.values(tensor.Buffer(), kind, lengths.tolist())
            for axis in np.flatnonzero(signature[1:] < 0):
                shape[axis + 1] = None
            dtype = np.dtype("int8" if kind == "int4" else kind)
            return Tensor(number, name, shape, dtype, values, *_levels(tensor.Quantization(), dtype, values))
        except ValueError as error:
            raise ValueError(f"the tensor {name!r}: {error}") from None

    def values(self, index: int, kind: str, shape: Sequence[int]) -> np.ndarray | None:
        buffer = self.model.Buffers(_checked(index, self.model.BuffersLength()))
        if buffer.Offset() > 1:  # the data follow the flatbuffer
            octets = np.frombuffer(self.content, np.uint8)[buffer.Offset() :][: buffer.Size()]
        elif not (octets := _vector(buffer, "Data")).size:
            return None
        self.room -= octets.size
        require(self.room >= 0, "the file's constants are far larger than the file")
        count = math.prod(shape)
        needed = (count + 1) // 2 if kind == "int4" else count * np.dtype(kind).itemsize
        require(octets.size >= needed, f"its data must have {needed} bytes, got {octets.size}")
        if kind == "int4":  # the low half of each byte comes first
            return (np.stack([octets << 4, octets], axis=1).view(np.int8) >> 4).ravel()[:count].reshape(shape)
        return octets[:needed].view(np.dtype(kind).newbyteorder("<")).astype(kind).reshape(shape)


def _text(octets: bytes | None) -> str:
    return (octets or b"")[:200].decode(errors="replace")


def _levels(
    table: Any, dtype: np.dtype, values: np.ndarray | None
) -> tuple[np.ndarray | None, np.ndarray, int]:
    """Return a tensor's scale, zero point and their axis. Files give unquantised integers a scale of 0."""
    require(
        not (table and table.DetailsType()), "its quantisation is custom or in blocks: use one per channel"
    )
    if table is None or dtype.kind not in "iu" or not (scale := _vector(table, "Scale")).any():
        return None, np.zeros((), dtype), 0
    zero, axis = _vector(table, "ZeroPoint"), table.QuantizedDimension()
    require(np.isfinite(scale).all() and (scale >= 0).all(), "its scales must be positive")
    require(
        zero.size in (1, scale.size) and (zero == zero.astype(dtype)).all(), "its zero points do not fit it"
    )
    if scale.size == 1:
        return np.array(scale[0]), np.array(zero[0], dtype), 0
    require(values is not None, "it must have one scale, since it is no constant")
    assert values is not None
    axis = 0 if values.ndim == 1 else axis  # a bias may repeat the axis of its weights
    require(0 <= axis < values.ndim and values.shape[axis] == scale.size, "its scales do not fit its shape")
    return scale.copy(), np.broadcast_to(zero, scale.shape).astype(dtype), axis
