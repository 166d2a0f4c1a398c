"""A model file as plain nodes and arrays, which is what the reader of each format gives the importer."""

from typing import Any, NamedTuple

import numpy as np


class NetworkNode(NamedTuple):
    """One use of an ONNX operator. An optional input that is left out is named ''."""

    op: str
    name: str
    reads: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Network(NamedTuple):
    """A graph in ONNX's terms, whatever the format of its file.

    Its operators, attributes and layouts are those of ONNX at `opset`, so images have their channels first.
    Attributes are Python's numbers, strings and lists, or arrays. Each node comes after those that it reads.
    A quantised layer is a float operator that reads DequantizeLinear nodes and feeds a QuantizeLinear.

    Attributes:
        inputs: The shape and dtype of each. Axis 0 is the batch, and None stands for any length. A reader
            gives the batch size that the file states, since the lengths of a Reshape may repeat it.
        constants: Arrays by name. Layers are named after their weights, or else after their nodes.
        properties: The file's metadata.
    """

    opset: int
    inputs: dict[str, tuple[list[int | None], np.dtype]]
    constants: dict[str, Any]
    nodes: list[NetworkNode]
    outputs: list[str]
    properties: dict[str, str]
