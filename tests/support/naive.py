"""Convolution and pooling by their definitions, in float64, to check the fast paths against."""

import numpy as np


def sign(x):
    return np.where(x >= 0, 1.0, -1.0)


def both(value):
    return value if isinstance(value, tuple) else (value, value)


def tap_slices(size, ksize, stride, pad, dilate, cover_all):
    """Return the padded size, and for each tap the slices of the padded image that it reads."""
    axes, padded = [], []
    for n, k, s, p, d in zip(size, *map(both, (ksize, stride, pad, dilate))):
        count = (n + 2 * p - d * (k - 1) - 1 + (s - 1) * cover_all) // s + 1
        axes.append([slice(u * d, u * d + s * (count - 1) + 1, s) for u in range(k)])
        padded.append(n + 2 * p + s)
    return padded, {(u, v): (..., a, b) for u, a in enumerate(axes[0]) for v, b in enumerate(axes[1])}


def padded_taps(x, ksize, stride, pad, dilate, cover_all, value):
    size, taps = tap_slices(x.shape[2:], ksize, stride, pad, dilate, cover_all)
    inside = (..., *(slice(p, p + n) for p, n in zip(both(pad), x.shape[2:])))
    padded = np.full((*x.shape[:2], *size), float(value))
    padded[inside] = x
    return padded, taps, inside


def convolution(x, W, b=None, stride=1, pad=0, cover_all=False, dilate=1, groups=1, pad_value=0, g=None):
    """Return y; or, given its gradient g, (gx, gW)."""
    padded, taps, inside = padded_taps(x, W.shape[2:], stride, pad, dilate, cover_all, pad_value)

    def split(images):
        return images.reshape(len(images), groups, images.shape[1] // groups, *images.shape[2:])

    filters = W.astype(np.float64).reshape(groups, -1, *W.shape[1:])
    if g is None:
        y = sum(
            np.einsum("ngchw,goc->ngohw", split(padded)[at], filters[..., u, v])
            for (u, v), at in taps.items()
        )
        return y.reshape(len(x), len(W), *y.shape[3:]) + (0 if b is None else b[:, None, None])
    gx, gW = np.zeros_like(padded), np.zeros_like(filters)
    for (u, v), at in taps.items():
        split(gx)[at] += np.einsum("ngohw,goc->ngchw", split(g), filters[..., u, v])
        gW[..., u, v] = np.einsum("ngohw,ngchw->goc", split(g), split(padded)[at])
    return gx[inside], gW.reshape(W.shape)


def max_pooling(x, ksize, stride=None, pad=0, cover_all=True):
    padded, taps, _ = padded_taps(x, ksize, stride or ksize, pad, 1, cover_all, -np.inf)
    return np.max([padded[at] for at in taps.values()], axis=0)


def average_pooling(x, ksize, stride=None, pad=0):
    padded, taps, _ = padded_taps(x, ksize, stride or ksize, pad, 1, False, 0)
    return np.mean([padded[at] for at in taps.values()], axis=0)


def assert_close(got, expected, tolerance=2e-5, name=""):
    assert got.shape == expected.shape, name
    np.testing.assert_allclose(
        got, expected, rtol=0, atol=tolerance * abs(expected).max(initial=1e-9), err_msg=name
    )
