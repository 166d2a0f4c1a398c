"""Whether a graph is a causal language model, whose tokens meet only in attention to earlier ones."""

import bisect
from collections.abc import Container

from minilow.core.specs import Spec
from minilow.inference.graph import following
from minilow.inference.graph.epilogues import EPILOGUES
from minilow.inference.graph.nodes import Graph, Node
from minilow.quantizers import slots, stored
from minilow.utils.arguments import require

LONGEST = 2**24  # tokens
USUAL_CONTEXT = 2048  # for a model with no limit of its own
_ELEMENTWISE = {*EPILOGUES, "Add", "Multiply", "SiLU", "GELU", "Tanh", "Sigmoid", "Mish", "Cast"}
_ON_LAST_AXIS = {"Linear", "BitLinear", "Pack", "RMSNormalization", "LayerNormalization"}
_EVERYTHING = [None, None, None]  # as a slice


def counts_positions(node: Node, constants: Container[int]) -> bool:
    """Return whether a node is table[:n] of a constant, for a length n."""
    if node.op != "GetItem" or node.inputs[0] not in constants:
        return False
    follows = [length["at"] for length in node.lengths] == [["index", 0, 1]]
    first, *others = node.settings["index"] or [None]
    return follows and not (first[0] or first[2]) and all(part == _EVERYTHING for part in others)


def check_causal(graph: Graph, one: dict[int, Spec], more: dict[int, Spec]) -> None:
    """Raise unless the graph may run a token at a time, given its specs for `one` token and for `more`."""
    constants, count = graph.constants, more[0].shape[1]

    def token_axis(value: int) -> int | None:
        """Return the one axis that has the tokens, counted from the end."""
        pairs = enumerate(zip(one[value].shape, more[value].shape), -one[value].ndim)
        changes = [(axis, m, n) for axis, (m, n) in pairs if m != n]
        return changes[0][0] if [change[1:] for change in changes] == [(1, count)] else None

    for node in graph.nodes:
        if node.op in ("Attention", "RotaryEmbedding"):
            dtype = more[node.outputs[0]].dtype
            require(dtype == "float32", f"its {node} must be in float32, got {dtype}")
        if node.inputs:
            axes = [token_axis(x) for x in node.inputs if x not in constants]
            result = token_axis(node.outputs[0])
            fits = None not in (*axes, result) and _keeps_tokens_apart(node, axes, result, more, constants)
            require(fits, f"its tokens may meet only in causal attention, but they can in {node}")
    require(token_axis(graph.outputs) == -2, "its scores must have shape (batch, tokens, vocabulary)")


def _keeps_tokens_apart(
    node: Node, axes: list[int | None], result: int | None, specs: dict[int, Spec], constants: Container[int]
) -> bool:
    x, y = specs[node.inputs[0]], specs[node.outputs[0]]
    if counts_positions(node, constants):
        return x.ndim == 2 and x.dtype == "float32"
    if node.op == "Reshape":  # only axes of length 1 may stand before the tokens
        return all(set(each.shape[:axis]) <= {1} for each, axis in ((x, axes[0]), (y, result)))
    if node.lengths:
        return False
    if node.op == "Attention":
        heads = {specs[value].shape[:2] for value in node.inputs[1:]}
        is_plain = node.settings["causal"] and len(node.inputs) == 3 and len(heads) == 1
        return is_plain and axes == [-2] * 3 and x.shape[:2] == y.shape[:2] and y.ndim == 4
    if node.op == "RotaryEmbedding":
        return len(node.inputs) == 1 and axes == [-2]
    quantizer = stored.rebuild(node.settings.get("input") or node.settings.get("quantizer"))
    if not slots.keeps_rows_apart(quantizer):
        return False
    if node.op in _ON_LAST_AXIS:
        return axes == [result] and result != -1
    if node.op in _ELEMENTWISE:
        return set(axes) == {result}
    return node.op in ("EmbedID", "Transpose") and len(axes) == 1 and node.inputs[0] not in constants


def most_tokens(graph: Graph) -> int | None:
    """Return the greatest length that the conditions on the input allow, or None if they set no limit."""

    def is_too_long(count: int) -> bool:
        try:
            following.check_conditions(graph, {0: Spec((1, count), "")})
        except following.BrokenCondition:
            return True
        return False

    example = graph.inputs[0].shape[0]
    first_too_long = bisect.bisect_left(range(LONGEST), True, example, key=is_too_long)
    return None if first_too_long == LONGEST else first_too_long - 1
