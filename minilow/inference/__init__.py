"""Frozen models: bit-packed inference, small files and ONNX export."""

from minilow.inference._frozen import freeze, load
from minilow.inference._onnx import export_onnx

__all__ = ["export_onnx", "freeze", "load"]
