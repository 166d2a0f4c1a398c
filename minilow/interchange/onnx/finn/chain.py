"""A frozen graph as one chain of nodes, which is all that FINN's default steps can build."""

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import PRODUCTS, Graph, Node, leaves, makers_of, needed
from minilow.inference.graph.views import NodeView
from minilow.utils.arguments import require

_UNSUPPORTED = ("TransposedConvolution2D", "MatrixProduct", "Recurrence", "Attention", "EmbedID")
_ROUNDINGS = ("Pack", "Quantize")


class ChainNode(NodeView):
    """A node that can say where it stands: a function has no path, so it is 'after' the last link."""

    def __init__(self, node: Node, specs: dict[int, Spec], makers: dict[int, Node], place: str) -> None:
        super().__init__(node, specs, makers)
        self.place = place

    def require(self, condition: object, reason: str) -> None:
        require(condition, f"cannot export {self.op} {self.place} to FINN: {reason}")


def chain_of(graph: Graph, specs: dict[int, Spec]) -> list[ChainNode]:
    """Return the nodes from the input to the output, without the constants."""
    require(
        len(graph.inputs) == len(list(leaves(graph.outputs))) == 1,
        "cannot export to FINN: the model must have one input and one output",
    )
    makers = makers_of(graph.nodes)
    chain = []
    after_last_link = "at the input"
    for node in needed(graph.nodes, graph.outputs):
        if not node.inputs:
            continue
        place = f"in {node.layer}" if node.layer else after_last_link
        chain.append(ChainNode(node, specs, makers, place))
        # A rounding's link may stand elsewhere in the model, so it would not help to find the next node.
        if node.layer and node.op not in _ROUNDINGS:
            after_last_link = f"after {node.layer}"
    for member in chain:
        _check(member)
    require(
        any(member.op in PRODUCTS for member in chain),
        "cannot export to FINN: the model must have a dense or convolutional layer",
    )
    return chain


def split(chain: list[ChainNode]) -> tuple[list[ChainNode], list[list[ChainNode]]]:
    """Return the dense and convolutional layers, and the runs of nodes before, between and after them."""
    products = []
    runs: list[list[ChainNode]] = [[]]
    for node in chain:
        if node.op in PRODUCTS:
            products.append(node)
            runs.append([])
        else:
            runs[-1].append(node)
    return products, runs


def _check(node: ChainNode) -> None:
    node.require(
        node.op not in _UNSUPPORTED,
        "FINN's default steps have no such layer. Use dense or convolutional ones",
    )
    node.require(
        len(node.varying) == len(node.results) == 1,
        "FINN's default steps build no branches. Remove the shortcut, or use format='qonnx' with steps "
        "of your own",
    )
    node.require(node.y.dtype not in ("float16", "float64"), "only float32 models are exported")
