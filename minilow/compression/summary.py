"""A table of a model's layers."""

import io
import math
from typing import Any, NamedTuple

from minilow import links as L
from minilow.core.link import Link
from minilow.cuda import Array
from minilow.functions.attention import Attention
from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.functions.embedding import QuantizedEmbedID
from minilow.functions.pooling import AveragePooling2D, MaxPooling2D
from minilow.functions.quantized_product import Product
from minilow.functions.recurrence import Recurrence
from minilow.functions.scaled_linear import ScaledLinear
from minilow.inference.freezing import freeze
from minilow.inference.tracing.stand_in import example_arrays, standing_in
from minilow.inference.tracing.tracer import Call, Value
from minilow.kernels import info
from minilow.kernels.matmul.integers import KERNEL
from minilow.quantizers.base import active
from minilow.quantizers.learned import let_start
from minilow.utils import mistakes
from minilow.utils.tables import print_table

_HEADINGS = (
    *("layer", "kind", "input", "output", "input bits", "weight bits"),
    *("binary MACs", "integer MACs", "float MACs", "bytes", "kernel"),
)
_INTEGER_MACS = _HEADINGS.index("integer MACs")  # a model with none goes without that column


class Work(NamedTuple):
    """What a row shows of a product. `weights` says which inputs are stored at `bits[1]`."""

    kernel: str = ""
    bits: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    macs: int = 0  # for the whole batch
    over_time: bool = False  # whether the rows are those of every time step and sample


def summary(model: Link, example: Array | tuple[Array, ...]) -> None:
    """Print a row for each product, pooling and other operation with parameters, as evaluation runs them.

    Multiply-adds (MACs) are per sample, and binary, integer or float as their kernel is. Bytes count a
    layer's parameters and statistics once, with its weights at their quantiser's width. The last line gives
    the size of the file that `inference.freeze` would save, or why there is none. `example` is a batch, or a
    tuple of them. `model` is left unchanged, even if it has never run.
    """
    with standing_in(model, example) as stand_in:
        twin = stand_in.model
        arrays = example_arrays(example)
        let_start(twin)
        calls = stand_in.trace([x.copy() for x in arrays]).calls
        links = dict(twin.namedlinks())
    counted: set[Value] = set()
    shown = [call for call in calls if call.layer or _work(call)]
    rows = [_row(call, _work(call) or Work(), links, len(arrays[0]), counted) for call in shown]
    total = ["total", *[""] * 5, *(sum(row[i] or 0 for row in rows) for i in (6, 7, 8, 9)), ""]
    table = [_HEADINGS, *rows, total]
    numbers = range(4, 10)
    if not total[_INTEGER_MACS]:
        table = [[*row[:_INTEGER_MACS], *row[_INTEGER_MACS + 1 :]] for row in table]
        numbers = range(4, 9)
    print_table(table, numbers)
    place = f"GPU {model.device}" if model.device >= 0 else f"the CPU's {info()['isa']} kernels"
    print(f"{twin.count_params():,} parameters, on {place}")
    try:
        with mistakes.quiet():
            freeze(twin, example).save(file := io.BytesIO())
        print(f"frozen file: {file.getbuffer().nbytes:,} bytes")
    except (ValueError, TypeError) as error:
        print(f"no frozen file: {error}")


def kind_of(call: Call, link: Link | None) -> str:
    """Name a built-in link by its class. In one of the user's own, a parameter may serve any operation."""
    return type(link).__name__ if type(link).__name__ in L.__all__ else call.function.label


def _work(call: Call) -> Work | None:
    """Return the Work of a call that has a row even without parameters."""
    function = call.function
    if isinstance(function, (MaxPooling2D, AveragePooling2D)):
        return Work()
    if isinstance(function, QuantizedEmbedID):
        return Work("table", (8 * call.inputs[0].array.itemsize, function.quantizer.bits), (1,))
    if not isinstance(function, (Attention, Recurrence, Product, ScaledLinear)):
        return None
    x = call.inputs[0].array
    second = call.inputs[1].array
    y = call.outputs[0].array
    if isinstance(function, Attention):
        macs = math.prod(y.shape[:-1]) * second.shape[-2] * (x.shape[-1] + y.shape[-1])
        return Work("attention", (8 * x.itemsize,) * 2, macs=macs)
    if isinstance(function, Recurrence):
        weights = tuple(side.weight for side in function.sides)
        macs = len(x) * sum(call.inputs[at].array.size for at in weights)
        return _product_work(function.products[0], x, weights, macs)._replace(over_time=True)
    macs = y.size * x.shape[-1]
    if isinstance(function, Convolution2D):  # each weight is used once at each place of the window
        places = x if isinstance(function, TransposedConvolution2D) else y
        macs = second.size * places.size // places.shape[1]
    return _product_work(function.product, x, (1,), macs)


def _product_work(product: Any, x: Array, weights: tuple[int, ...], macs: int) -> Work:
    precision = product.precision
    kernel = product.kernel
    if narrow := precision.accumulator:
        kernel += f", {narrow.bits}-bit {narrow.overflow}"
    quantizers = active(precision.input), active(precision.weight)
    bits = tuple(8 * x.itemsize if quantizer is None else quantizer.bits for quantizer in quantizers)
    return Work(kernel, bits, weights, macs)


def _row(call: Call, work: Work, links: dict[str, Link], batch: int, counted: set[Value]) -> list[Any]:
    y = call.outputs[0].array
    x = next(value for value in call.inputs if value.varies or work.kernel).array
    widths = {value: 8 * value.array.itemsize for value in call.inputs}
    widths |= {call.inputs[at]: work.bits[1] for at in work.weights}
    if work.over_time and len(x) % batch == 0:
        x, y = (rows.reshape(batch, -1, rows.shape[1]) for rows in (x, y))
    numbers: list[int | str] = [8 * x.itemsize, "", "", "", ""]
    if work.kernel:
        is_binary = work.kernel.startswith("popcount")
        is_integer = work.kernel.startswith(KERNEL)
        columns = is_binary, is_integer, not (is_binary or is_integer)
        numbers = [*work.bits, *(work.macs // batch if applies else 0 for applies in columns)]
    own = [value for value in widths if value.path and value not in counted]
    counted.update(own)
    size = sum(math.ceil(value.array.size * widths[value] / 8) for value in own)
    kind = kind_of(call, links.get(call.layer))
    return [call.layer, kind, _shape(x, batch), _shape(y, batch), *numbers, size, work.kernel]


def _shape(x: Array, batch: int) -> str:
    return "x".join(map(str, x.shape[1:] if x.ndim > 1 and len(x) == batch else x.shape))
