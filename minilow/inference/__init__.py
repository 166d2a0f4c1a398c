"""Frozen models: bit-packed inference, small files and ONNX export."""

from minilow.inference.frozen import freeze, load
from minilow.inference.onnx_export import export_onnx

__all__ = ["export_onnx", "freeze", "load"]
