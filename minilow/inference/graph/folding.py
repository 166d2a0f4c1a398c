"""Moving each Pack node up the graph, through everything that stands between a sum and its sign.

A Pack makes the bit (x ≥ threshold) XOR flip in each channel. If x = f(u) and f is monotone in each channel,
that bit is another such test of u. Its threshold is found by bisection on the code that evaluation runs, so
every rounding and every tie comes out as it does there.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable

import numpy as np

from minilow.core.specs import ENCODED, Spec
from minilow.inference.graph.bisection import first_passing, floats_at
from minilow.inference.graph.checking import infer
from minilow.inference.graph.nodes import Graph, Node, leaves, makers_of
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.operations.bits import store_bits
from minilow.utils.lengths import Shape

_NARROW = ("float16", "float32")


def fold(graph: Graph) -> None:
    folder = _Folder(graph)
    for pack in [node for node in graph.nodes if node.op == "Pack"]:
        while folder.propagate(pack):
            pass
    graph.prune()


def _pull_back(
    pack: Node, f: Callable[[np.ndarray], np.ndarray], dtype: str = "float32", must_rise: bool = False
) -> bool:
    """Make `pack` test the finite input of the monotone `f` and not its output, unless f gives NaN."""
    threshold, flip = pack.arrays["threshold"], pack.arrays["flip"]
    largest = np.full(len(flip), np.float32(np.finfo(dtype).max).view(np.int32), np.int64)

    def at(order: np.ndarray) -> np.ndarray:
        return f(floats_at(order).astype(dtype)).astype(np.float32)

    if any(np.isnan(at(order)).any() for order in (-largest, largest, 0 * largest)):
        return False
    first = at(-largest) >= threshold
    last = at(largest) >= threshold
    if must_rise and (first & ~last).any():
        return False
    edge = first_passing(lambda order: (at(order) >= threshold) == last, -largest, largest)
    # A channel that never changes gets a test that always holds.
    pack.arrays = {"threshold": np.where(first == last, -np.inf, floats_at(edge)), "flip": flip ^ ~last}
    return True


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.specs = infer(graph, earlier=infer(graph, 1))
        self.makers = makers_of(graph.nodes)
        self.uses = collections.Counter(leaves([graph.roots, *(node.reads for node in graph.nodes)]))

    def constant(self, value: int) -> np.ndarray | None:
        node = self.makers.get(value)
        return node.arrays["value"] if node and node.op == "Constant" else None

    def variable_inputs(self, node: Node) -> list[int]:
        return [value for value in node.inputs if self.constant(value) is None]

    def feeder(self, reader: Node) -> Node | None:
        """Return the node that makes the first input of `reader`, if nothing else reads it."""
        node = self.makers.get(reader.inputs[0])
        alone = node and len(node.outputs) == self.uses[reader.inputs[0]] == 1 and not node.lengths
        return node if alone else None

    def propagate(self, pack: Node) -> bool:
        """Move `pack` above the node that feeds it, if nothing else reads that; return whether it moved."""
        if (node := self.feeder(pack)) is None:
            return False
        if self.adds_a_row(node):  # bits must be images, so they cannot be made before it
            return pack.settings["axis"] == 1 and self.absorb_above(pack, node)
        if node.op in ("BitLinear", "BitConvolution"):
            self.join_product(pack, node)
            return False
        sources = self.variable_inputs(node)
        if len(sources) != 1 or self.specs[sources[0]].dtype not in _NARROW:
            return False
        x = self.specs[sources[0]]
        if node.op == "MaxPooling2D":
            moved = self.pass_pooling(pack, node)
        elif node.op == "Reshape":
            moved = self.pass_flatten(pack, node, x)
        else:
            moved = self.pass_monotone(pack, node, x)
        if moved:
            pack.inputs = sources
        return moved

    def adds_a_row(self, node: Node) -> bool:
        """Return whether it turns (B, C, L) into images of one row, as 1-D layers do."""
        if node.op != "Reshape":
            return False
        x, y = self.specs[node.inputs[0]].shape, self.specs[node.outputs[0]].shape
        return len(x) == 3 and y == (*x[:2], 1, x[2])

    def absorb_above(self, pack: Node, reshape: Node) -> bool:
        """Leave `pack` after `reshape`, and fold the nodes above that into its thresholds.

        Return whether the reshape met its inverse, so that `pack` moved above both.
        """
        reader = reshape
        while (node := self.feeder(reader)) and len(sources := self.variable_inputs(node)) == 1:
            x = self.specs[sources[0]]
            pooled = reader is not reshape  # only what keeps the order commutes with a maximum
            if node.op == "BitConvolution":
                self.absorb_scales(pack, node, must_rise=pooled)
                break
            if x.dtype not in _NARROW:
                break
            if node.op == "Reshape" and not pooled and x.shape == self.specs[reshape.outputs[0]].shape:
                pack.inputs = sources
                return True
            if node.op == "MaxPooling2D":
                reader = node
            elif self.pass_monotone(pack, node, x, must_rise=pooled):
                reader.inputs[0] = sources[0]
            else:
                break
        return False

    def pass_monotone(self, pack: Node, node: Node, x: Spec, must_rise: bool = False) -> bool:
        operation = operation_of(node)
        constants = [self.constant(value) for value in node.inputs]
        position = [c is None for c in constants].index(True)
        if position not in operation.monotone_inputs or x.shape != self.specs[node.outputs[0]].shape:
            return False

        def specs_for(shape: Shape) -> list[Spec]:
            pairs = zip(node.inputs, constants)
            return [Spec(shape, x.dtype) if c is None else self.specs[value] for value, c in pairs]

        # The node must take one element of each channel, or it treats the pixels of a channel differently.
        column = tuple(n if i == pack.settings["axis"] else 1 for i, n in enumerate(x.shape))
        try:
            if operation.infer(*specs_for(column)).shape != column:
                return False
        except ValueError:
            return False
        tested = pack.arrays["flip"].reshape(*column[:-1], -1).shape  # with a flattened image's pixels last
        run = operation.prepare(*specs_for(tested))

        def f(u: np.ndarray) -> np.ndarray:
            return run(*(u.reshape(tested) if c is None else c for c in constants)).ravel()

        return _pull_back(pack, f, x.dtype, must_rise)

    def pass_pooling(self, pack: Node, node: Node) -> bool:
        """A maximum passes a test if any value does. Flipped bits say that it fails, so they are ANDed."""
        if pack.settings["axis"] != 1:
            return False
        node.op, node.arrays = "BitPooling", {"minimum": pack.arrays["flip"]}
        del node.settings["return_indices"]
        between = node.outputs  # the value that joins the two, in either order
        node.inputs, node.outputs = between, pack.outputs
        pack.outputs = between
        nodes = self.graph.nodes
        nodes.remove(pack)
        nodes.insert(nodes.index(node), pack)
        return True

    def pass_flatten(self, pack: Node, node: Node, x: Spec) -> bool:
        """Pack the image itself, and give the dense layers that read it channels-last weights."""
        flat = (x.shape[0], math.prod(x.shape[1:])) if len(x.shape) == 4 else None
        if self.specs[node.outputs[0]].shape != flat or not self.follows_bits(node):
            return False
        by_channel = {name: array.reshape(x.shape[1], -1) for name, array in pack.arrays.items()}
        if any((array != array[:, :1]).any() for array in by_channel.values()):
            self.absorb_above(pack, node)  # a packed image has only one threshold for each channel
            return False
        pack.arrays = {name: array[:, 0].copy() for name, array in by_channel.items()}
        for dense in self.graph.nodes:
            if dense.inputs == pack.outputs:
                images = operation_of(dense).bits().reshape(-1, *x.shape[1:]).transpose(0, 2, 3, 1)
                store_bits(dense, images)
        return True

    def follows_bits(self, node: Node) -> bool:
        """Return whether a narrow convolution feeds `node`. A photo's few channels would waste each word."""
        while (sources := self.variable_inputs(node)) and sources[0] in self.makers:
            node = self.makers[sources[0]]
            if not operation_of(node).monotone_inputs and node.op != "MaxPooling2D":
                break
        weights = [self.specs[value].dtype for value in node.inputs[1:2]]
        return node.op == "BitConvolution" or (node.op, weights) == ("Convolution2D", [ENCODED])

    def absorb_scales(self, pack: Node, node: Node, must_rise: bool = False) -> bool:
        """Fold a product's bias and scales into the thresholds; return whether that leaves integer sums."""
        x = self.specs[node.inputs[0]]
        on_bits = x.packed_axis is not None
        if node.settings.get("pad_value") and (not on_bits or "input_scale" in node.arrays):
            return False  # the padding's share is added last, and differs from pixel to pixel
        # Tables scale the finished sums of real inputs. Small layers scale their weights instead.
        scales_last = on_bits or operation_of(node).plan(x).kernel == "sum table"
        names = ["bias", "scale", "input_scale"] if scales_last else ["bias"]
        for name in (name for name in names if name in node.arrays):
            apply = np.add if name == "bias" else np.multiply
            operand = node.arrays[name].repeat(pack.arrays["flip"].size // node.arrays[name].size)
            if not _pull_back(pack, functools.partial(apply, operand), must_rise=must_rise):
                return False
            del node.arrays[name]
        return on_bits

    def join_product(self, pack: Node, node: Node) -> None:
        """Let a product of bits compare its sums with the thresholds, and so make the next bits itself."""
        channels = 1 if node.op == "BitConvolution" else self.specs[node.outputs[0]].ndim - 1
        if pack.settings["axis"] == channels and self.absorb_scales(pack, node):
            length = math.prod(node.settings["shape"][1:])
            threshold = np.ceil(pack.arrays["threshold"]).clip(-length, length + 1).astype(np.int32)
            node.arrays |= {"threshold": threshold, "flip": pack.arrays["flip"]}
            node.settings["output"] = "signs" if pack.settings["signed"] else "steps"
            node.outputs = pack.outputs
            self.graph.nodes.remove(pack)
