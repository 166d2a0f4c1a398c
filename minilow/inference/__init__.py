"""Frozen models: bit-packed inference and small files; ONNX and QONNX in and out; C for microcontrollers."""

from minilow.inference.c_export import export_c
from minilow.inference.frozen import freeze, load
from minilow.inference.onnx_export import export_onnx
from minilow.inference.onnx_import import import_onnx

__all__ = ["export_c", "export_onnx", "freeze", "import_onnx", "load"]
