"""The records of softmax, embeddings, normalisation, pooling and resizing."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.functions.activations import LogSoftmax, Softmax
from minilow.functions.batch_normalization import FixedBatchNormalization, feature_axes
from minilow.functions.embedding import EmbedID
from minilow.functions.group_normalization import GroupNormalization
from minilow.functions.layer_normalization import LayerNormalization, RMSNormalization
from minilow.functions.pooling import AveragePooling2D, MaxPooling2D, Unpooling2D
from minilow.functions.prelu import PReLU
from minilow.functions.resizing import ResizeImages
from minilow.inference.graph.lengths import Shape, is_known, may_equal
from minilow.inference.graph.nodes import (
    FrozenStep,
    Spec,
    flag,
    image_size,
    limited,
    require,
    window_counts,
    window_of,
)
from minilow.inference.records.base import (
    Record,
    Work,
    float_dtype,
    in_first_input,
    off_batch_axis,
    only_first_varies,
    same_floats,
)
from minilow.kernels.device.dispatch import cpu
from minilow.utils.arguments import integer, real


def _softmax_shape(step: FrozenStep, x: Spec) -> Spec:
    integer("axis", step.settings["axis"], -len(x.shape), len(x.shape) - 1)
    return same_floats(step, x)


def _embedding_shape(step: FrozenStep, x: Spec, W: Spec) -> Shape:
    if step.settings["ignore_label"] is not None:
        integer("ignore_label", step.settings["ignore_label"])
    return (*x.shape, *W.shape[1:])


def _fixed_table(step: FrozenStep, x: Spec, W: Spec) -> bool:
    return is_known(W.shape)  # or it picks samples


def _embedding_onnx(out: Any, step: FrozenStep, x: str, W: str) -> str:
    ids, ignored = out.cast(x, "int64"), step.settings["ignore_label"]
    if ignored is None:
        return out.node("Gather", W, ids)
    used = out.node("Not", out.node("Equal", ids, np.int64(ignored)))
    rows = out.node("Gather", W, out.node("Mul", ids, out.cast(used, "int64")))
    return out.node("Mul", rows, out.node("Unsqueeze", out.cast(used, "float32"), [-1]))


def _layer_norm_shape(step: FrozenStep, x: Spec, gamma: Spec, beta: Spec) -> Spec:
    real("eps", step.settings["eps"], 0)
    fits = len(x.shape) > 1 and may_equal(gamma.shape, x.shape[-1:]) and may_equal(beta.shape, x.shape[-1:])
    require(fits, f"gamma and beta must have shape {x.shape[-1:]}")
    for vector in (gamma, beta):
        float_dtype(vector)
    return same_floats(step, x)


def _layer_norm_onnx(out: Any, step: FrozenStep, *inputs: str) -> str:
    return out.node("LayerNormalization", *inputs, epsilon=float(step.settings["eps"]))


def _group_norm_shape(step: FrozenStep, x: Spec, gamma: Spec, beta: Spec) -> Spec:
    groups = GroupNormalization(**step.settings).groups
    fits = len(x.shape) > 1 and is_known(x.shape[1:2]) and gamma.shape == beta.shape == x.shape[1:2]
    require(
        fits and x.shape[1] % groups == 0, f"gamma, beta and {groups} groups must fit the shape {x.shape}"
    )
    float_dtype(gamma, beta)
    return Spec(x.shape, float_dtype(x))


def _group_norm_onnx(out: Any, step: FrozenStep, x: str, gamma: str, beta: str) -> str:
    """ONNX's own operator changed its meaning after opset 18."""
    groups, eps = step.settings["groups"], float(step.settings["eps"])
    rows, ones = out.node("Reshape", x, [0, groups, -1]), np.ones(groups, np.float32)
    normal = out.node("InstanceNormalization", rows, ones, 0 * ones, epsilon=eps)
    spread = [-1, *[1] * (len(out.input(step).shape) - 2)]
    y = out.node("Mul", out.node("Reshape", normal, out.node("Shape", x)), out.node("Reshape", gamma, spread))
    return out.node("Add", y, out.node("Reshape", beta, spread))


def _rms_norm_shape(step: FrozenStep, x: Spec, gamma: Spec) -> Spec:
    return _layer_norm_shape(step, x, gamma, gamma)


def _rms_norm_onnx(out: Any, step: FrozenStep, x: str, gamma: str) -> str:
    square = out.node("ReduceMean", out.node("Mul", x, x), [-1])
    root = out.node("Sqrt", out.node("Add", square, float(step.settings["eps"])))
    return out.node("Mul", out.node("Div", x, root), gamma)


def _batch_norm_shape(step: FrozenStep, x: Spec, gamma: Spec, beta: Spec, mean: Spec, var: Spec) -> Spec:
    real("eps", step.settings["eps"], 0)
    features = tuple(x.shape[i] for i in feature_axes(len(x.shape), len(gamma.shape), step.settings["axis"]))
    for vector in (gamma, beta, mean, var):
        require(may_equal(vector.shape, features), f"a vector must have shape {features}, got {vector.shape}")
        float_dtype(vector)
    return Spec(x.shape, float_dtype(x))


def batch_norm_terms(step: FrozenStep, gamma: Any, beta: Any, mean: Any, var: Any) -> list[np.ndarray]:
    """Return the float32 mean, slope and beta of (x − mean)·slope + beta, as evaluation works them out."""
    with np.errstate(all="ignore"):
        slope = gamma * (1 / np.sqrt(var.astype(np.float64) + step.settings["eps"]))
        return [vector.astype(np.float32) for vector in (mean, slope, beta)]


def _batch_norm_run(step: FrozenStep, x: Spec, gamma: Any, beta: Any, mean: Any, var: Any) -> Any:
    """Work the coefficients out once, if it has the usual form."""
    if not only_first_varies(x, gamma, beta, mean, var):
        return None
    ndim, axes = len(x.shape), feature_axes(len(x.shape), gamma.ndim, step.settings["axis"])
    if x.dtype != "float32" or ndim not in (2, 4) or axes != [1]:
        return None
    (mean, slope, beta), blend = batch_norm_terms(step, gamma, beta, mean, var), cpu().kernels.blend

    def on_rows(x: np.ndarray) -> np.ndarray:
        y = np.empty(x.shape, x.dtype)
        blend(np.ascontiguousarray(x), mean, slope, beta, None, None, y)
        return y

    def on_images(x: np.ndarray) -> np.ndarray:
        x = x.transpose(0, 2, 3, 1)
        return on_rows(x.reshape(-1, len(mean))).reshape(x.shape).transpose(0, 3, 1, 2)

    return on_rows if ndim == 2 else on_images


def _batch_norm_onnx(out: Any, step: FrozenStep, x: str, *vectors: str) -> str:
    shape, eps = out.input(step).shape, float(step.settings["eps"])
    axes = feature_axes(len(shape), len(out.input(step, 1).shape), step.settings["axis"])
    if axes == [1]:
        return out.node("BatchNormalization", x, *vectors, epsilon=eps)
    spread = [n if i in axes else 1 for i, n in enumerate(shape)]
    gamma, beta, mean, var = (out.node("Reshape", vector, spread) for vector in vectors)
    slope = out.node("Div", gamma, out.node("Sqrt", out.node("Add", var, eps)))
    return out.node("Add", out.node("Mul", out.node("Sub", x, mean), slope), beta)


def _prelu_shape(step: FrozenStep, x: Spec, slope: Spec, *shifts: Spec) -> Spec:
    features = x.shape[1 : 1 + len(slope.shape)]
    require(x.shape and len(shifts) in (0, 2), "there must be a batch axis, and two shifts or none")
    for vector in (slope, *shifts):
        require(may_equal(vector.shape, features), f"a vector must have shape {features}, got {vector.shape}")
        float_dtype(vector)
    return Spec(x.shape, float_dtype(x))


def _prelu_onnx(out: Any, step: FrozenStep, x: str, *vectors: str) -> str:
    features = out.input(step, 1).shape
    spread = [*features, *[1] * (len(out.input(step).shape) - 1 - len(features))]
    slope, *shifts = (out.node("Reshape", vector, spread) if features else vector for vector in vectors)
    if not shifts:
        return out.node("PRelu", x, slope)
    return out.node("Add", out.node("PRelu", out.node("Sub", x, shifts[0]), slope), shifts[1])


def _pooling_shape(step: FrozenStep, x: Spec) -> list[Spec]:
    y = Spec((*x.shape[:2], *window_counts(step, x)), float_dtype(x))
    with_indices = "return_indices" in step.settings and flag(step, "return_indices")
    if step.op == "MaxPooling2D" and "empty_windows" not in step.settings:
        require(not window_of(step, x).has_empty_window, "pad must be below ksize")
    return [y, Spec(y.shape, "int32")] if with_indices else [y]


def _is_global(out: Any, step: FrozenStep) -> bool:
    """Return whether its window follows the size of its input, and so covers all of that."""
    window = window_of(step, out.input(step))
    whole = bool(step.lengths) and window.ksize == window.size and window.pad == (0, 0)
    if whole:
        out.unfollowed.clear()
    return whole


def max_pooling_onnx(out: Any, step: FrozenStep, x: str) -> str:
    require(len(step.outputs) == 1, "ONNX counts a pooling's indices differently")
    if _is_global(out, step):
        return out.node("GlobalMaxPool", x)
    x, geometry = out.padded(step, x, -np.inf, implicit=True)
    return out.node("MaxPool", x, **geometry)


def _average_onnx(out: Any, step: FrozenStep, x: str) -> str:
    if _is_global(out, step):
        return out.node("GlobalAveragePool", x)
    x, geometry = out.padded(step, x, 0.0, implicit=True)
    return out.node("AveragePool", x, count_include_pad=1, **geometry)


def _unpooling_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "cover_all")
    window = limited(Unpooling2D(**step.settings).window(image_size(x)))
    return Spec((*x.shape[:2], *window.size), float_dtype(x))


def _unpooling_onnx(out: Any, step: FrozenStep, x: str) -> str:
    _, channels, *size = out.input(step).shape
    window = Unpooling2D(**step.settings).window((size[0], size[1]))
    return out.spread(window, channels, x, np.ones((channels, 1, *window.ksize), np.float32))


def _resize_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "align_corners")
    image_size(x)
    return Spec((*x.shape[:2], *ResizeImages(**step.settings).output_shape), float_dtype(x))


def _resize_onnx(out: Any, step: FrozenStep, x: str) -> str:
    function, size = ResizeImages(**step.settings), out.numbers(step, "output_shape")
    if function.mode != "bilinear":  # a runtime's own rounding could pick the next pixel
        for axis in (3, 2):
            old, new = (
                out.node("Gather", out.node("Shape", x), np.int64(axis)),
                out.node("Gather", size, np.int64(axis - 2)),
            )
            places = out.node("Range", np.int64(0), new, np.int64(1))
            if function.mode == "nearest":
                sources = out.node("Div", out.node("Mul", places, old), new)
            else:
                ratio = out.node("Div", out.cast(old, "float64"), out.cast(new, "float64"))
                sources = out.cast(out.node("Mul", out.cast(places, "float64"), ratio), "int64")
            x = out.node("Gather", x, sources, axis=axis)
        return x
    sizes = out.node("Concat", out.node("Shape", x, end=2), size, axis=0)
    corners = "align_corners" if function.align_corners else "half_pixel"
    return out.node("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=corners)


def _no_macs(call: Any) -> Work:
    return Work()


WINDOW = ("ksize", "stride", "pad")
RECORDS = [
    Record("Softmax", Softmax, ("axis",), _softmax_shape, "Softmax", separable=off_batch_axis),
    Record("LogSoftmax", LogSoftmax, ("axis",), _softmax_shape, "LogSoftmax", separable=off_batch_axis),
    Record("EmbedID", EmbedID, ("ignore_label",), _embedding_shape, _embedding_onnx, separable=_fixed_table),
    Record("LayerNormalization", LayerNormalization, ("eps",), _layer_norm_shape, _layer_norm_onnx),
    Record("GroupNormalization", GroupNormalization, ("groups", "eps"), _group_norm_shape, _group_norm_onnx),
    Record("Unpooling2D", Unpooling2D, (*WINDOW, "outsize", "cover_all"), _unpooling_shape, _unpooling_onnx),
    Record(
        "ResizeImages", ResizeImages, ("output_shape", "mode", "align_corners"), _resize_shape, _resize_onnx
    ),
    Record("RMSNormalization", RMSNormalization, ("eps",), _rms_norm_shape, _rms_norm_onnx),
    Record(
        "FixedBatchNormalization",
        FixedBatchNormalization,
        ("eps", "axis"),
        _batch_norm_shape,
        _batch_norm_onnx,
        monotone=in_first_input,
        run_on_constants=_batch_norm_run,
    ),
    Record("PReLU", PReLU, (), _prelu_shape, _prelu_onnx),
    Record(
        "AveragePooling2D",
        AveragePooling2D,
        WINDOW,
        _pooling_shape,
        _average_onnx,
        work=_no_macs,
        optional=["cover_all", "empty_windows"],
    ),
    MAX_POOLING := Record(
        "MaxPooling2D",
        MaxPooling2D,
        (*WINDOW, "cover_all", "return_indices"),
        _pooling_shape,
        max_pooling_onnx,
        work=_no_macs,
        optional=["empty_windows"],
    ),
]
