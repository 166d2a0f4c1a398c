"""How each operation is written in ONNX's standard operators, by its name."""

from minilow.interchange.onnx.converters import bits, elementwise, layers, products, recurrent, shapes

CONVERTERS = (
    bits.CONVERTERS
    | elementwise.CONVERTERS
    | layers.CONVERTERS
    | products.CONVERTERS
    | recurrent.CONVERTERS
    | shapes.CONVERTERS
)
