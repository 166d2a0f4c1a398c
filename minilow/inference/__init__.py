"""Frozen models: packed inference, decoding and small files; ONNX, QONNX and GGUF; C for microcontrollers."""

from minilow.inference.decoding import Decoder
from minilow.inference.freezing import freeze
from minilow.inference.frozen import load
from minilow.interchange.c import export_c
from minilow.interchange.gguf import export_gguf
from minilow.interchange.importing import import_onnx
from minilow.interchange.onnx.export import export_onnx

__all__ = ["Decoder", "export_c", "export_gguf", "export_onnx", "freeze", "import_onnx", "load"]
