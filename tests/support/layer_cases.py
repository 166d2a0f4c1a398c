"""The cases of the functions behind Chainer's further layers. Their answers are the plainest formulas."""

import itertools

import numpy as np

import minilow.functions as F
from minilow import cuda
from tests.support.cases import Case, floats
from tests.support.function_cases import (
    CUBE,
    MAPS,
    MATRIX,
    SCORES,
    case,
    elementwise,
    log_softmax,
    softmax,
    weights_beside,
)

IMAGES, LINES = floats((2, 3, 4, 5)), floats((2, 3, 8))


def line_windows(x, ksize, stride, pad, fill, dilate=1):
    """Return (B, C, windows, ksize)."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, dilate * (ksize - 1) + 1, 2)[
        :, :, ::stride, ::dilate
    ]


def convolved_lines(x, W, b, stride, pad, dilate):
    return np.einsum("bcwk,ock->bow", line_windows(x, W.shape[2], stride, pad, 0, dilate), W) + b[:, None]


def depthwise(x, W, b):
    windows = np.lib.stride_tricks.sliding_window_view(x, W.shape[2:], (2, 3))
    y = np.einsum("bchwij,mcij->bcmhw", windows, W)
    return y.reshape(len(x), -1, *y.shape[3:]) + b[:, None, None]


def deconvolved(x, W, b=None, stride=1, pad=0, outsize=None, dilate=1, groups=1):
    (sy, sx), (py, px), (dy, dx) = (np.broadcast_to(n, 2) for n in (stride, pad, dilate))
    (count, _, height, width), (_, outputs, kh, kw) = x.shape, W.shape
    full = sy * (height - 1) + dy * (kh - 1) + 1, sx * (width - 1) + dx * (kw - 1) + 1
    y = np.zeros((count, groups * outputs, full[0] + sy, full[1] + sx))
    x, W = x.reshape(count, groups, -1, height, width), W.reshape(groups, -1, outputs, kh, kw)
    for i, j in itertools.product(range(kh), range(kw)):
        term = np.einsum("bgchw,gco->bgohw", x, W[..., i, j]).reshape(count, -1, height, width)
        y[:, :, i * dy :: sy, j * dx :: sx][:, :, :height, :width] += term
    rows, columns = outsize or (full[0] - 2 * py, full[1] - 2 * px)
    return y[:, :, py : py + rows, px : px + columns] + (0 if b is None else b[:, None, None])


def unpooled(x, ksize, stride, pad, outsize=None, cover_all=True):
    default = [stride * (n - 1) + ksize - 2 * pad - cover_all * (stride - 1) for n in x.shape[2:]]
    ones = np.ones((x.shape[1], 1, ksize, ksize))
    return deconvolved(x, ones, None, stride, pad, outsize or default, groups=x.shape[1])


def resized(x, output_shape, mode="bilinear", align_corners=True):
    for axis, count in zip((2, 3), output_shape):
        size, i = x.shape[axis], np.arange(count)
        at = i * (size - 1) / max(count - 1, 1) if align_corners else (i + 0.5) * size / count - 0.5
        at = i * size // count if mode == "nearest" else at
        x = np.apply_along_axis(lambda line, at=at: np.interp(at, range(len(line)), line), axis, x)
    return x


def group_normalized(x, gamma, beta, groups):
    rows = x.reshape(len(x), groups, -1)
    normal = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    return (normal.reshape(x.shape).swapaxes(1, -1) * gamma + beta).swapaxes(1, -1)


def group_case(shape, groups):
    return Case(
        "group_normalization",
        floats(shape, shape[1:2], shape[1:2]),
        lambda x, gamma, beta: F.group_normalization(x, groups, gamma, beta),
        lambda *arrays: group_normalized(*arrays, groups),
        f"{len(shape)}d",
    )


def hinge(x, t, norm="L1", reduce="mean"):
    terms = np.maximum(0, 1 - x * (2 * np.eye(x.shape[1])[t] - 1)) ** int(norm[1])
    return terms if reduce == "no" else terms.sum() / len(x)


def huber(x, t, delta, reduce=None):
    terms = np.where(abs(x - t) < delta, (x - t) ** 2 / 2, delta * (abs(x - t) - delta / 2))
    return terms if reduce == "no" else terms.sum(1)


def smoothed(x, t, label_smoothing, weight=1, **options):
    q = (1 - label_smoothing) * np.eye(3)[t] + label_smoothing / 3
    terms = -(weight * q * np.moveaxis(log_softmax(x), 1, -1)).sum(-1) * (t != -1)
    return terms if options.get("reduce") == "no" else terms.sum() / (t != -1).sum()


@cuda.on_device_of_arguments
def targets_beside(x):
    """Soft targets that need no upload. Some are 0, and they do not add up to 1."""
    return (cuda.get_array_module(x).arange(x.size).reshape(x.shape) % 5 / 4).astype(x.dtype)


def soft_case(variant, answer, **options):
    return Case(
        "softmax_cross_entropy",
        CUBE,
        lambda x: F.softmax_cross_entropy(x, targets_beside(x.array), **options),
        lambda x: answer(targets_beside(x), log_softmax(x)),
        variant,
    )


def transposed_case(shapes, **options):
    return case(F.deconvolution_2d, floats((2, 4, 3, 2), *shapes, low=-1, high=1), deconvolved, **options)


CASES = [
    *elementwise(F.clipped_relu, lambda x, z: np.clip(x, 0, z), 1),
    case(F.hard_sigmoid, floats((3, 4), low=-4, high=4), lambda x: np.clip(x / 5 + 0.5, 0, 1)),
    case(F.sign, MATRIX, np.sign, smooth=False),
    case(F.select_item, SCORES, lambda x, t: x[range(len(t)), t]),
    *(case(F.tile, CUBE, np.tile, reps) for reps in (2, (3, 1, 2), (2, 1, 1, 1))),
    case(F.tile, CUBE, np.tile, (0, 2), smooth=False),
    case(F.tile, floats(()), np.tile, (2, 3), variant="0d"),
    *(case(F.repeat, CUBE, np.repeat, *given) for given in [(2,), (3, -2), ((2, 0, 3, 2), 2)]),
    case(F.repeat, CUBE, np.repeat, 0, 1, smooth=False),
    case(F.repeat, floats((2, 2)), np.repeat, (1, 4, 0, 1)),
    case(F.repeat, floats(()), np.repeat, 2, variant="0d"),
    case(F.hinge, SCORES, hinge),
    case(F.hinge, SCORES, hinge, "L2", "no"),
    case(F.huber_loss, floats((2, 3, 4), (2, 3, 4)), huber, 1.5),
    case(F.huber_loss, floats((), ()), huber, 0.5, "no"),
    case(F.softmax_cross_entropy, MAPS, smoothed, label_smoothing=0.25),
    case(F.softmax_cross_entropy, MAPS, smoothed, label_smoothing=1, reduce="no", cache_score=False),
    Case(
        "softmax_cross_entropy",
        MAPS,
        lambda x, t: F.softmax_cross_entropy(x, t, class_weight=weights_beside(x.array), label_smoothing=0.5),
        lambda x, t: smoothed(x, t, 0.5, np.arange(1, 4)),
        "smoothed class_weight",
    ),
    soft_case("soft", lambda t, log_p: -(t * log_p).sum(1).mean()),
    soft_case("soft, by batch", lambda t, log_p: -(t * log_p).sum() / 2, normalize=False),
    soft_case(
        "divergence",
        lambda t, log_p: (t * (np.log(t + 1e-7) - log_p)).sum(1),
        soft_target_loss="kl-divergence",
        reduce="no",
    ),
    Case(
        "accuracy",
        floats((9, 3), (9, 3)),
        lambda y, t: F.accuracy(y, F.softmax(t)),
        lambda y, t: np.mean(y.argmax(1) == softmax(t).argmax(1)),
        "soft",
        smooth=False,
    ),
    case(
        F.max_pooling_1d,
        LINES,
        lambda x, k, s, p, _: line_windows(x, k, s, p, -np.inf).max(3),
        3,
        2,
        1,
        False,
    ),
    case(F.average_pooling_1d, LINES, lambda x, k, s, p: line_windows(x, k, s, p, 0).mean(3), 3, 2, 1),
    case(
        F.average_pooling_1d,
        LINES,
        lambda x, k, s, p, _: np.nanmean(line_windows(x, k, s, p, np.nan), 3),
        4,
        3,
        2,
        None,
    ),
    case(F.unpooling_2d, IMAGES, unpooled, 2, 2, 0, cover_all=False),
    case(F.unpooling_2d, IMAGES, unpooled, 3, 2, 1),
    case(F.unpooling_2d, IMAGES, unpooled, 2, 3, 0, (13, 14), False),
    case(F.resize_images, IMAGES, resized, (7, 3)),
    case(F.resize_images, IMAGES, resized, (1, 11), align_corners=False),
    case(F.resize_images, IMAGES, resized, (9, 2), mode="nearest"),
    group_case((3, 8), 2),
    group_case((2, 6, 3, 2), 3),
    case(F.convolution_1d, floats((2, 3, 9), (4, 3, 3), (4,)), convolved_lines, stride=2, pad=2, dilate=2),
    case(F.depthwise_convolution_2d, floats((2, 3, 4, 5), (2, 3, 3, 2), (6,)), depthwise),
    transposed_case([(4, 3, 3, 2), (3,)], stride=2, pad=(1, 0)),
    transposed_case([(4, 3, 2, 2)], stride=3, dilate=(1, 2), groups=2, outsize=(7, 8)),
]
