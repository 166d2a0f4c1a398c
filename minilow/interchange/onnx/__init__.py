"""ONNX and QONNX, in and out."""
