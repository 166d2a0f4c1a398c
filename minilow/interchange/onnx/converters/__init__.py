"""How each operation is written in ONNX's standard operators, by its name."""

import functools

from minilow.interchange.onnx.converters import (
    bits,
    elementwise,
    layers,
    products,
    recurrent,
    shapes,
    widening,
)

CONVERTERS = (
    bits.CONVERTERS
    | elementwise.CONVERTERS
    | layers.CONVERTERS
    | products.CONVERTERS
    | recurrent.CONVERTERS
    | shapes.CONVERTERS
)
CONVERTERS |= {op: functools.partial(widening.widened, CONVERTERS[op]) for op in widening.OPERATIONS}
