"""Frozen models: bit-packed inference, small files and ONNX export."""

from minilow.inference._frozen import freeze, load

__all__ = ["freeze", "load"]
