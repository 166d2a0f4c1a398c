"""Nodes that leave every value as it is: casts to float32, reshapes and transposes."""

from minilow.interchange.onnx.finn.chain import ChainNode


def is_move(node: ChainNode) -> bool:
    if node.op == "Cast":
        return node.y.dtype == "float32"
    return node.op in ("Reshape", "Transpose")


def keeps_channels(node: ChainNode) -> bool:
    """Return whether a move casts, flattens, or adds or drops the one row that 1-D layers work on."""
    if node.op != "Reshape":
        return node.op == "Cast"
    if node.y.shape in (node.x.shape, (1, node.x.size)):
        return True
    short, long = sorted([node.x.shape, node.y.shape], key=len)
    return len(short) == 3 and long == (*short[:2], 1, short[2])
