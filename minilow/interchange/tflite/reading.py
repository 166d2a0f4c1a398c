"""A .tflite file as plain nodes and arrays."""

from minilow.interchange.network import Network
from minilow.interchange.tflite import arithmetic, flatbuffer, layers, moves
from minilow.interchange.tflite.translator import Translator
from minilow.utils.arguments import require

OPERATORS = arithmetic.OPERATORS | layers.OPERATORS | moves.OPERATORS
_OPSET = 20


def read(path: str) -> Network:
    """Return the file's main graph. Nodes are named after their operator and its place, as in 'conv_2d_0'."""
    graph, out = flatbuffer.parse(path, OPERATORS), Translator()
    inputs = {}
    for x in graph.inputs:
        require(x.shape and all(n != 0 for n in x.shape), f"the input {x.name!r} must have a shape")
        name = x.name if x.name and x.name not in inputs else f"{x.name}_{x.number}"
        inputs[name] = x.shape, x.dtype
        out.take_input(x, name)
    for number, op in enumerate(graph.operators):
        out.name = f"{op.kind.lower()}_{number}"
        try:
            OPERATORS[op.kind](out, op)
        except ValueError as error:
            raise ValueError(f"operator {number}, {op.kind}: {error}") from None
        except Exception as error:  # a damaged file's operands and options can be anything
            raise ValueError(f"operator {number}, {op.kind}: its tensors or options do not fit it") from error
    out.name = "output"
    outputs = [out.output(y) for y in graph.outputs]
    return Network(_OPSET, inputs, out.constants, out.nodes, outputs, {})
