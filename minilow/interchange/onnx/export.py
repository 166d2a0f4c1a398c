"""Writing a model as an ONNX or a QONNX file."""

import os
from collections.abc import Iterable
from typing import Any

from minilow.core.link import Link
from minilow.inference.freezing import as_frozen
from minilow.inference.frozen import FrozenModel, graph_of
from minilow.inference.metadata import PixelsLike, to_properties
from minilow.inference.tracing.stand_in import example_arrays
from minilow.interchange.onnx.converters import CONVERTERS
from minilow.interchange.onnx.finn.writer import FinnWriter
from minilow.interchange.onnx.qdq import QdqWriter
from minilow.interchange.onnx.qonnx import QonnxWriter
from minilow.interchange.onnx.writer import OnnxWriter
from minilow.utils.arguments import choice, import_extra
from minilow.utils.files import atomic_write

_WRITERS = {"onnx": OnnxWriter, "qdq": QdqWriter, "qonnx": QonnxWriter, "finn": FinnWriter}


def export_onnx(
    model: Link | FrozenModel,
    example: Any,
    path: str | os.PathLike[str],
    *,
    dynamic: Any = (),
    format: str = "onnx",
    pixels: PixelsLike | None = None,
    classes: Iterable[str] | None = None,
) -> None:
    """Write a float32 model, as `freeze` sees it, to an ONNX file.

    The inputs are named 'input' (or 'input0', 'input1', ...) and the outputs likewise. Signs keep their value
    at 0; a NaN does not pass through them or through integers. A ValueError names an operation that has no
    form in the format. `model` is left unchanged; it may be frozen already, and then `example` must be None
    or fit it.

    Args:
        dynamic: Further axes of any length, as in `freeze`. A frozen model keeps its own.
        format: 'onnx' has only standard operators (opset 18), and any batch size. Integers under fixed steps
            run on the runtime's int8 kernels, and bits are multiplied as floats. 'qdq' is for the speed of
            integer networks: it folds the norms, and rounds biases and shortcuts, so that runtimes fuse its
            QuantizeLinear and DequantizeLinear nodes into their kernels. It takes ranges from the model's
            steps, and does best with real inputs as `example`. 'qonnx' has Quant and BipolarQuant nodes and a
            batch of 1, for hls4ml and other readers of Brevitas's files. FINN may change its results without
            a warning, as by padding signs with −1, so give FINN 'finn': QONNX in integers and thresholds,
            which its default steps compute exactly, in one dataflow partition. Every layer must then have
            quantisers for its input and its weights.
        pixels, classes: As in `freeze`; they go into the file's metadata. None keeps a frozen model's own.
    """
    choice("format", format, _WRITERS)
    onnx = import_extra("onnx", "onnx", "export_onnx")
    graph = graph_of(as_frozen(model, example, dynamic).with_metadata(pixels=pixels, classes=classes))
    writer: OnnxWriter
    if format == "qdq":
        writer = QdqWriter(onnx, graph, CONVERTERS, [] if example is None else example_arrays(example))
    else:
        writer = _WRITERS[format](onnx, graph, CONVERTERS)
    content = writer.model()
    onnx.helper.set_model_props(content, to_properties(graph))
    onnx.checker.check_model(content)
    with atomic_write(path) as file:
        file.write(content.SerializeToString())
