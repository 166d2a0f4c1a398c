"""The sums of a dense or convolutional layer, for pixel p and channel c."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.operations.weights import pack_codes
from minilow.interchange.c.source import CArray, CFile, affine, loop, over
from minilow.kernels.reference.bits import to_words
from minilow.kernels.window import Window
from minilow.utils.arguments import require


def sums(
    source: CFile, x: CArray, W: np.ndarray, window: Window | None, groups: int = 1, pad_value: int = 0
) -> tuple[list[str], int]:
    """Return the lines that set the integer `sum`, and its greatest size; or that set the float `v`, and 0.

    W holds floats or integers, in the layer's own shape. With no window, the layer reads all of x.
    """
    depth = x.channels // groups
    W = W.reshape(len(W), depth, -1).transpose(0, 2, 1)
    outputs, taps, _ = W.shape
    peak = x.format.peak
    reach = max(int(abs(W).sum(axis=(1, 2)).max()) * peak, 1) if peak and W.dtype.kind != "f" else 0
    require(reach < 2**31 - 1 and W.size < 2**31, "its sums and weights must be countable in 32 bits")
    total = "sum" if reach else "v"
    q = "q" if window else "t"  # the pixel that a tap reads
    in_padding = []
    low = int(W.min()) if reach else 0
    if reach and x.kind == "words" and groups == 1 and not pad_value and np.isin(W, (low and -1, 1)).all():
        body = _counted(source, x, W, q)
    else:
        weight = _weight(source, W, f"(c * {taps} + t) * {depth} + i")
        channel = "i" if groups == 1 else f"(c / {outputs // groups} * {depth} + i)"
        term = f"{x.read_number(q, channel)} * {weight}"
        body = loop("i", depth, [f"{total} += {term};"])
        in_padding = loop("i", depth, [f"{total} += {pad_value} * {weight};"]) if pad_value else []
    summed = over(window, body, in_padding) if window else loop("t", taps, body)
    return ["int32_t sum = 0;" if reach else "float v = 0;", *summed], reach


def _counted(source: CFile, x: CArray, W: np.ndarray, q: str) -> list[str]:
    """Bits × bits. The spare bits of a last word are clear on both sides."""
    weights, words = source.array("weights", to_words(W > 0)), x.pixel_size
    signed = x.format.low < 0, bool(W.min() < 0)
    term = {
        (True, True): "-2 * ones(a ^ b)",
        (True, False): "2 * ones(a & b) - ones(b)",
        (False, True): "2 * ones(a & b) - ones(a)",
        (False, False): "ones(a & b)",
    }[signed]
    pair = f"const uint32_t a = {x.item(q, 'i')}, b = {weights}[(c * {W.shape[1]} + t) * {words} + i];"
    start = [f"sum += {x.channels};"] if all(signed) else []
    return [*start, *loop("i", words, [pair, f"sum += {term};"])]


def _weight(source: CFile, W: np.ndarray, index: str) -> str:
    """Store integers at the least width that holds each output's distances from its own least weight."""
    if W.dtype.kind == "f":
        return f"{source.array('weights', W.astype(np.float32))}[{index}]"
    gain = 2 if (W % 2).all() else 1
    rows = W.reshape(len(W), -1)
    bits = next(n for n in (1, 2, 4, 8) if np.ptp(rows, axis=1).max() // gain < 2**n)
    least = rows.min(keepdims=True) if np.ptp(rows) // gain < 2**bits else rows.min(axis=1, keepdims=True)
    stream = source.array("weights", pack_codes((rows - least) // gain, bits))
    return affine(
        f"field({stream}, {index}, {bits})", gain, source.per_channel("least", least[:, 0].astype("i2"))
    )
