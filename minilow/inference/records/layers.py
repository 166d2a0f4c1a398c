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


def _layer_norm_shape(step: FrozenStep, x: Spec, gamma: Spec, beta: Spec) -> Spec:
    real("eps", step.settings["eps"], 0)
    fits = len(x.shape) > 1 and may_equal(gamma.shape, x.shape[-1:]) and may_equal(beta.shape, x.shape[-1:])
    require(fits, f"gamma and beta must have shape {x.shape[-1:]}")
    for vector in (gamma, beta):
        float_dtype(vector)
    return same_floats(step, x)


def _group_norm_shape(step: FrozenStep, x: Spec, gamma: Spec, beta: Spec) -> Spec:
    groups = GroupNormalization(**step.settings).groups
    fits = len(x.shape) > 1 and is_known(x.shape[1:2]) and gamma.shape == beta.shape == x.shape[1:2]
    require(
        fits and x.shape[1] % groups == 0, f"gamma, beta and {groups} groups must fit the shape {x.shape}"
    )
    float_dtype(gamma, beta)
    return Spec(x.shape, float_dtype(x))


def _rms_norm_shape(step: FrozenStep, x: Spec, gamma: Spec) -> Spec:
    return _layer_norm_shape(step, x, gamma, gamma)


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


def _prelu_shape(step: FrozenStep, x: Spec, slope: Spec, *shifts: Spec) -> Spec:
    features = x.shape[1 : 1 + len(slope.shape)]
    require(x.shape and len(shifts) in (0, 2), "there must be a batch axis, and two shifts or none")
    for vector in (slope, *shifts):
        require(may_equal(vector.shape, features), f"a vector must have shape {features}, got {vector.shape}")
        float_dtype(vector)
    return Spec(x.shape, float_dtype(x))


def _pooling_shape(step: FrozenStep, x: Spec) -> list[Spec]:
    y = Spec((*x.shape[:2], *window_counts(step, x)), float_dtype(x))
    with_indices = "return_indices" in step.settings and flag(step, "return_indices")
    if step.op == "MaxPooling2D" and "empty_windows" not in step.settings:
        require(not window_of(step, x).has_empty_window, "pad must be below ksize")
    return [y, Spec(y.shape, "int32")] if with_indices else [y]


def _unpooling_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "cover_all")
    window = limited(Unpooling2D(**step.settings).window(image_size(x)))
    return Spec((*x.shape[:2], *window.size), float_dtype(x))


def _resize_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "align_corners")
    image_size(x)
    return Spec((*x.shape[:2], *ResizeImages(**step.settings).output_shape), float_dtype(x))


def _no_macs(call: Any) -> Work:
    return Work()


WINDOW = ("ksize", "stride", "pad")
RECORDS = [
    Record("Softmax", Softmax, ("axis",), _softmax_shape, separable=off_batch_axis),
    Record("LogSoftmax", LogSoftmax, ("axis",), _softmax_shape, separable=off_batch_axis),
    Record("EmbedID", EmbedID, ("ignore_label",), _embedding_shape, separable=_fixed_table),
    Record("LayerNormalization", LayerNormalization, ("eps",), _layer_norm_shape),
    Record("GroupNormalization", GroupNormalization, ("groups", "eps"), _group_norm_shape),
    Record("Unpooling2D", Unpooling2D, (*WINDOW, "outsize", "cover_all"), _unpooling_shape),
    Record("ResizeImages", ResizeImages, ("output_shape", "mode", "align_corners"), _resize_shape),
    Record("RMSNormalization", RMSNormalization, ("eps",), _rms_norm_shape),
    Record(
        "FixedBatchNormalization",
        FixedBatchNormalization,
        ("eps", "axis"),
        _batch_norm_shape,
        monotone=in_first_input,
        run_on_constants=_batch_norm_run,
    ),
    Record("PReLU", PReLU, (), _prelu_shape),
    Record(
        "AveragePooling2D",
        AveragePooling2D,
        WINDOW,
        _pooling_shape,
        work=_no_macs,
        optional=["cover_all", "empty_windows"],
    ),
    MAX_POOLING := Record(
        "MaxPooling2D",
        MaxPooling2D,
        (*WINDOW, "cover_all", "return_indices"),
        _pooling_shape,
        work=_no_macs,
        optional=["empty_windows"],
    ),
]
