"""Recognising a Llama in a frozen graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minilow.inference.graph import causal
from minilow.inference.graph.checking import infer
from minilow.inference.graph.nodes import Graph, Node
from minilow.utils.arguments import require

# Each node's name, which for one with weights is GGUF's; its operation; and the nodes that it reads.
_Steps = list[tuple[str, ...]]
_START: _Steps = [("token_embd", "EmbedID", "x")]
_BLOCK: _Steps = [
    ("attn_norm", "RMSNormalization", "x"),
    ("attn_q", "Linear", "attn_norm"),
    ("attn_k", "Linear", "attn_norm"),
    ("attn_v", "Linear", "attn_norm"),
    ("queries", "RotaryEmbedding", "attn_q"),
    ("keys", "RotaryEmbedding", "attn_k"),
    ("attention", "Attention", "queries", "keys", "attn_v"),
    ("attn_output", "Linear", "attention"),
    ("attended", "Add", "x", "attn_output"),
    ("ffn_norm", "RMSNormalization", "attended"),
    ("ffn_gate", "Linear", "ffn_norm"),
    ("gate", "SiLU", "ffn_gate"),
    ("ffn_up", "Linear", "ffn_norm"),
    ("gated", "Multiply", "gate", "ffn_up"),
    ("ffn_down", "Linear", "gated"),
    ("result", "Add", "attended", "ffn_down"),
]
_END: _Steps = [("output_norm", "RMSNormalization", "x"), ("output", "Linear", "output_norm")]
_WITH_WEIGHTS = ("EmbedID", "RMSNormalization", "Linear")
_ADVICE = "it must be a models.Transformer with positions='rotary', and no layer of one bit"


class Llama(NamedTuple):
    """`weights` has the constants by their names in GGUF. A tied head has none of its own."""

    weights: dict[str, Node]
    vocabulary: int
    context: int
    width: int
    depth: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_base: float
    interleaved: bool
    eps: float


def llama_of(graph: Graph) -> Llama:
    """Return the sizes and the weights, or raise a ValueError that names the first node that does not fit."""
    depth = sum(node.op == "Attention" for node in graph.nodes)
    require(depth, f"{_ADVICE}, but it has no attention")
    nodes = dict(_matched(graph, depth))
    specs, constants = infer(graph, 1), graph.constants
    weights = {name: constants[node.inputs[1]] for name, node in nodes.items() if node.op in _WITH_WEIGHTS}
    if weights["output"] is weights["token_embd"]:
        del weights["output"]

    def shared(what: str, values: list[Any]) -> Any:
        require(all(value == values[0] for value in values), f"its layers must all have the same {what}")
        return values[0]

    def all_of(op: str) -> list[Node]:
        return [node for node in nodes.values() if node.op == op]

    attentions = [[specs[x].shape[1::2] for x in node.inputs] for node in all_of("Attention")]
    (heads, head_size), (kv_heads, _), _ = shared("heads", attentions)
    require(all(node.settings["causal"] for node in all_of("Attention")), "its attention must be causal")
    rotary = shared("rotary positions", [node.settings for node in all_of("RotaryEmbedding")])
    vocabulary, width = specs[nodes["token_embd"].inputs[1]].shape
    return Llama(
        weights,
        vocabulary,
        causal.most_tokens(graph) or causal.USUAL_CONTEXT,
        width,
        depth,
        shared("hidden size", [specs[node.outputs[0]].shape[-1] for node in all_of("SiLU")]),
        heads,
        kv_heads,
        head_size,
        rotary["base"],
        rotary["interleaved"],
        shared("eps", [node.settings["eps"] for node in all_of("RMSNormalization")]),
    )


def _matched(graph: Graph, depth: int) -> Iterator[tuple[str, Node]]:
    """Yield each node that computes, under its name."""
    constants, sources = graph.constants, {0: 0}  # the value that each is a view of
    computing = []
    for each in graph.nodes:
        is_view = each.op in ("Reshape", "Transpose")
        sources[each.outputs[0]] = sources[each.inputs[0]] if is_view else each.outputs[0]
        if each.inputs and not is_view:
            computing.append(each)
    rest, x = iter(computing), 0
    for prefix, part in [("", _START), *((f"blk.{i}.", _BLOCK) for i in range(depth)), ("", _END)]:
        values = {"x": x}
        for name, op, *reads in part:
            node = next(rest, None)
            if node is None:
                raise ValueError(f"{_ADVICE}, but it ends before {prefix}{name}")
            found = [None if value in constants else sources[value] for value in node.inputs]
            expected = [values[read] for read in reads] + [None] * (op in _WITH_WEIGHTS)
            require(
                node.op == op and found == expected, f"{_ADVICE}, but has {node} in place of {prefix}{name}"
            )
            x = values[name] = node.outputs[0]
            yield prefix + name, node
    require(graph.outputs == x, f"{_ADVICE}, but its output is not its head's")
