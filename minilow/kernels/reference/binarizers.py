"""Binarisers that return floats, and their gradients."""

import numpy as np

from minilow.cuda import Array, get_array_module

SURROGATES = ("identity", "clip", "linear", "quadratic", "exp", "gaussian", "sech2")
CHUNK = 4096  # elements behind each partial sum of `abs_sums`


def binarize(x: Array, threshold: Array, strict: bool, low: Array, high: Array, out: Array) -> None:
    """out = high where x > threshold (≥ unless `strict`), else low; NaN stays NaN.

    x and out are (outer, C, inner), and the other arrays (C,).
    """
    xp = get_array_module(x)
    above = x > threshold[:, None] if strict else x >= threshold[:, None]
    out[...] = xp.where(xp.isnan(x), x, xp.where(above, high[:, None], low[:, None]))


def abs_sums(x: Array, out: Array) -> None:
    """out (R, ⌈K/CHUNK⌉) = the sums of |x| (R, K) over runs of CHUNK columns."""
    for chunk in range(out.shape[1]):
        out[:, chunk] = abs(x[:, chunk * CHUNK : (chunk + 1) * CHUNK]).sum(axis=1)


def surrogate(
    x: Array, g: Array, threshold: Array, kind: int, clip: float, factor: float, out: Array, sums: Array
) -> None:
    """out (R, C) = g·(factor·f(min(|x − threshold|, clip))), where f is SURROGATES[kind]. out may be g.

    'clip' selects: it gives 0 where |x − threshold| ≤ 1 is false, whatever g is. sums (1, C), float64, gets
    those of out's columns. It and threshold (C,) may both be None.
    """
    xp, name = get_array_module(x), SURROGATES[kind]
    size = abs(x if threshold is None else x - threshold)
    a = xp.minimum(size, clip)
    slopes = {
        "identity": lambda: 1,
        "linear": lambda: 2 * (1 - a),
        "quadratic": lambda: 1.5 * (1 - a * a),
        "exp": lambda: 2 * xp.exp(-a),
        "gaussian": lambda: 2 * xp.exp(-a * a),
        "sech2": lambda: 8 * xp.exp(-2 * a) / (1 + xp.exp(-2 * a)) ** 2,
    }
    out[...] = xp.where(size <= 1, g * factor, 0) if name == "clip" else g * (factor * slopes[name]())
    if sums is not None:
        sums[0] = out.sum(axis=0, dtype=np.float64)


def threshold_gradient(x: Array, g: Array, threshold: Array, scale: Array, gx: Array, sums: Array) -> None:
    """Gradients of y = s·[x > threshold], for x (outer, C, inner), threshold (C,) and s = scale[0].

    gx = g where 0 ≤ x ≤ s, else 0. Per channel, in float64: sums[0] = Σ g·((y − x)/s where x ≤ s, else 1),
    with the quotient taken as [x > threshold] − x·(1/s), and sums[1] = −Σ g where 0 < x < s.
    """
    xp = get_array_module(x)
    gx[...] = xp.where((x >= 0) & (x <= scale), g, 0)
    slope = xp.where(x > scale, 1, (x > threshold[:, None]).astype(x.dtype) - x * (1 / scale))
    sums[0] = (g * slope).sum(axis=(0, 2), dtype=np.float64)
    sums[1] = -xp.where((x > 0) & (x < scale), g, 0).sum(axis=(0, 2), dtype=np.float64)
