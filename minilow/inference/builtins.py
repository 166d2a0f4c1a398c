"""The built-in Functions that a frozen model may name, each with the rule for its output's shape."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import operators
from minilow.configuration import using_config
from minilow.functions import activations, arithmetic, products, reductions, shapes
from minilow.functions.batch_normalization import FixedBatchNormalization, feature_axes
from minilow.functions.binarization import BinarizeActivation
from minilow.functions.convolution import Convolution2D
from minilow.functions.embedding import EmbedID
from minilow.functions.layer_normalization import LayerNormalization
from minilow.functions.pooling import AveragePooling2D, MaxPooling2D
from minilow.functions.scaled_linear import mean
from minilow.inference import formats
from minilow.inference.graph import (
    DTYPES,
    FLOATS,
    MAX_ELEMENTS,
    Operation,
    Spec,
    Step,
    checked_shape,
    flag,
    require,
    window_of,
)
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, integer, real

BUILTINS: dict[str, Operation] = {}
FUNCTIONS: dict[str, type] = {}  # those whose settings are their constructor's arguments
GEOMETRY = ("stride", "pad", "cover_all", "dilate", "groups", "pad_value")


def _runner(step: Step, *specs: Spec) -> Callable[..., Any]:
    kind, settings = FUNCTIONS[step.op], step.settings

    def run(*arrays: np.ndarray) -> Any:
        y = kind(**settings)(*arrays)  # an instance keeps arrays, so none is shared between calls
        return [part.array for part in y] if type(y) is tuple else y.array

    return run


def _rule(*kinds: type, separable: Callable[..., bool] = lambda step, *specs: True) -> Callable[..., Any]:
    def register(infer: Callable[..., Any]) -> Callable[..., Any]:
        for kind in kinds:
            names = tuple(inspect.signature(kind).parameters)
            FUNCTIONS[kind.__name__] = kind
            BUILTINS[kind.__name__] = Operation(names, infer, _runner, separable=separable)
        return infer

    return register


def _tried(step: Step, *specs: Spec) -> str:
    """Run a NumPy-only Function on single elements, to check its settings and find its dtype."""
    with np.errstate(all="ignore"):
        return _runner(step)(*(np.zeros((1,) * len(x.shape), x.dtype) for x in specs)).dtype.name


def _hollow(x: Spec) -> np.ndarray:
    """Return an array of this shape that takes no memory."""
    return np.empty(x.shape, np.dtype([]))


def _floats(*specs: Spec) -> str:
    require(
        len({x.dtype for x in specs}) == 1, f"the inputs must share a dtype, got {[x.dtype for x in specs]}"
    )
    return choice("the inputs' dtype", specs[0].dtype, FLOATS)


def _off_batch_axis(step: Step, x: Spec, *others: Spec) -> bool:
    return step.settings["axis"] % len(x.shape) != 0


@_rule(operators.Add, operators.Subtract, operators.Multiply, operators.Divide, operators.Power)
@_rule(arithmetic.Maximum, arithmetic.Minimum, arithmetic.Where)
def _broadcast(step: Step, *specs: Spec) -> Spec:
    return Spec(np.broadcast_shapes(*(x.shape for x in specs)), _tried(step, *specs))


@_rule(activations.ReLU, activations.LeakyReLU, activations.ELU, activations.Softplus, activations.Sigmoid)
@_rule(activations.Tanh, arithmetic.Exp, arithmetic.Log, arithmetic.Sqrt, arithmetic.Square, arithmetic.Sin)
@_rule(arithmetic.Cos, arithmetic.Clip, operators.Negative, operators.Absolute)
@_rule(activations.Softmax, activations.LogSoftmax, separable=_off_batch_axis)
def _same_shape(step: Step, x: Spec) -> Spec:
    for name, value in step.settings.items():
        if value is not None:
            real(name, value)
    return Spec(x.shape, _tried(step, x))


@_rule(arithmetic.Cast)
def _cast(step: Step, x: Spec) -> Spec:
    return Spec(x.shape, choice("typ", step.settings["typ"], DTYPES))


@_rule(reductions.Sum, reductions.Mean, reductions.Max, reductions.Min, reductions.LogSumExp)
def _reduction(step: Step, x: Spec) -> Spec:
    axes, keep = [integer("axis", i, 0) for i in step.settings["axis"]], flag(step, "keepdims")
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes)
    return Spec(shape, _tried(step, x))


@_rule(reductions.ArgMax)
def _argmax(step: Step, x: Spec) -> Spec:
    axis = step.settings["axis"]
    shape = () if axis is None else x.shape[: integer("axis", axis, 0)] + x.shape[axis + 1 :]
    return Spec(shape, _tried(step, x))


@_rule(operators.Transpose)
def _transpose(step: Step, x: Spec) -> Spec:
    return Spec(_runner(step)(_hollow(x)).shape, x.dtype)


@_rule(shapes.SplitAxis, separable=_off_batch_axis)
def _split(step: Step, x: Spec) -> list[Spec]:
    integer("axis", step.settings["axis"], 0, len(x.shape) - 1)
    require(len(step.settings["indices"]) == len(step.outputs) - 1, "there must be an output for each piece")
    pieces = _runner(step)(_hollow(x))
    return [Spec(piece.shape, x.dtype) for piece in (pieces if len(step.outputs) > 1 else [pieces])]


@_rule(shapes.Concat, separable=_off_batch_axis)
def _concat(step: Step, *specs: Spec) -> Spec:
    dtype, axis = _tried(step, *specs), integer("axis", step.settings["axis"], 0)
    others = {(x.shape[:axis], x.shape[axis + 1 :]) for x in specs}
    require(len(others) == 1, f"the inputs may differ along axis {axis} only")
    before, after = others.pop()
    return Spec((*before, sum(x.shape[axis] for x in specs), *after), dtype)


@_rule(shapes.Pad)
def _pad(step: Step, x: Spec) -> Spec:
    widths = [integer("pad_width", a, 0) + integer("pad_width", b, 0) for a, b in step.settings["pad_width"]]
    values = np.asarray(step.settings["constant_values"])
    require(values.dtype.kind in "biuf", "constant_values must be numbers")
    np.pad(np.zeros((1,) * len(x.shape), x.dtype), 0, constant_values=values)
    return Spec(tuple(n + width for n, width in zip(x.shape, widths, strict=True)), x.dtype)


def _matmul_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    operators.check_matmul_shapes(a, b)
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


@_rule(operators.MatMul)
def _matmul(step: Step, a: Spec, b: Spec) -> Spec:
    return Spec(_matmul_shape(a.shape, b.shape), _floats(a, b))


@_rule(EmbedID)
def _embedding(step: Step, x: Spec, W: Spec) -> Spec:
    if step.settings["ignore_label"] is not None:
        integer("ignore_label", step.settings["ignore_label"])
    return Spec((*x.shape, *W.shape[1:]), _tried(step, x, W))


@_rule(LayerNormalization)
def _layer_normalization(step: Step, x: Spec, gamma: Spec, beta: Spec) -> Spec:
    real("eps", step.settings["eps"], 0)
    require(gamma.shape == beta.shape == x.shape[-1:], f"gamma and beta must have shape {x.shape[-1:]}")
    return Spec(x.shape, _tried(step, x, gamma, beta))


@_rule(FixedBatchNormalization)
def _batch_normalization(step: Step, x: Spec, gamma: Spec, beta: Spec, mean: Spec, var: Spec) -> Spec:
    real("eps", step.settings["eps"], 0)
    features = tuple(x.shape[i] for i in feature_axes(len(x.shape), len(gamma.shape), step.settings["axis"]))
    for vector in (gamma, beta, mean, var):
        require(vector.shape == features, f"the statistics must have shape {features}, got {vector.shape}")
        _floats(vector)
    return Spec(x.shape, _floats(x))


@_rule(BinarizeActivation)
def _binarize_activation(step: Step, x: Spec, scale: Spec, threshold: Spec) -> Spec:
    channels = (x.shape[1], *[1] * (len(x.shape) - 2))
    fits = math.prod(threshold.shape) == 1 or threshold.shape in (channels[:1], channels, (1, *channels))
    require(fits and math.prod(scale.shape) == 1, "there must be one scale, and a threshold for each channel")
    return Spec(x.shape, _floats(x, scale, threshold))


@_rule(MaxPooling2D, AveragePooling2D)
def _pooling(step: Step, x: Spec) -> list[Spec]:
    y = Spec((*x.shape[:2], *window_of(step, x).out_size), _floats(x))
    return [y, Spec(y.shape, "int32")] if step.op == "MaxPooling2D" and flag(step, "return_indices") else [y]


def full_shape(step: Step, batch: Any) -> list[Any]:
    """Return the step's shape, in which the lengths of `batch_axes` are per sample."""
    return [
        n * batch if i in step.settings["batch_axes"] else n for i, n in enumerate(step.settings["shape"])
    ]


def _reshaper(step: Step, *specs: Spec) -> Callable[..., Any]:
    change: Any = np.ndarray.reshape if step.op == "Reshape" else np.broadcast_to
    shape = tuple(step.settings["shape"])
    # A second input is there only to give the batch size.
    return lambda x, like=None: change(x, shape if like is None else full_shape(step, len(like)))


def _reshape(step: Step, x: Spec, like: Spec | None = None) -> Spec:
    shape, axes = step.settings["shape"], step.settings["batch_axes"]
    checked_shape([1 if n == -1 else n for n in shape], MAX_ELEMENTS)
    require(all(shape[integer("batch_axes", i, 0)] > 0 for i in axes), "batch_axes must name given lengths")
    require(bool(axes) == (like is not None), "batch_axes and a second input must come together")
    return Spec(_reshaper(step)(_hollow(x), like and _hollow(like)).shape, x.dtype)


def index_of(step: Step) -> tuple[Any, ...]:
    """Return GetItem's index: a list stands for a slice, and a string for '...' or an array of the step."""
    named = {"...": ..., **step.arrays}
    return tuple(
        slice(*part) if isinstance(part, list) else named[part] if isinstance(part, str) else part
        for part in step.settings["index"]
    )


def _get_item(step: Step, x: Spec) -> Spec:
    arrays = [part for part in index_of(step) if isinstance(part, np.ndarray)]
    picks = math.prod(np.broadcast_shapes(*(a.shape for a in arrays if a.dtype != bool)))
    picks *= max((a.size for a in arrays if a.dtype == bool), default=1)
    require(picks * math.prod(x.shape) <= 64 * MAX_ELEMENTS, "the index arrays are too large")
    return Spec(np.shape(_hollow(x)[index_of(step)]), x.dtype)


def _indexer(step: Step, x: Spec) -> Callable[..., Any]:
    index = index_of(step)
    return lambda x: np.asarray(x[index])


def _keeps_samples(step: Step, x: Spec) -> bool:
    return step.settings["index"][:1] == [[None, None, None]]


def _quantize(step: Step, x: Spec) -> Spec:
    axis = step.settings["axis"]
    require(step.settings["quantizer"], "the quantiser is missing")
    if axis is not None:
        integer("axis", axis, -len(x.shape), len(x.shape) - 1)
    formats.checked_quantizer(step.settings["quantizer"], x, 1 if axis is None else axis)
    return x


def _quantizer(step: Step, x: Spec) -> Callable[..., Any]:
    quantizer, axis = formats.rebuild(step.settings["quantizer"]), step.settings["axis"]

    def run(x: np.ndarray) -> np.ndarray:
        with using_config("train", False):
            return np.asarray(quantizer._checked(x) if axis is None else quantizer._along(x, axis))

    return run


def convolved(step: Step, x: Spec, outputs: int, depth: int, ksize: Any) -> tuple[int, ...]:
    """Return the checked shape of a convolution's result."""
    window, groups = window_of(step, x, ksize), integer("groups", step.settings["groups"], 1)
    integer("pad_value", step.settings["pad_value"], -1, 1)
    require(step.settings["stride"] is not None, "stride must be given")
    require(
        x.shape[1] == depth * groups and outputs % groups == 0,
        f"{outputs} filters of depth {depth} in {groups} groups do not fit an input of shape {x.shape}",
    )
    return (x.shape[0], outputs, *window.out_size)


def _product_maker(step: Step) -> Callable[[], Any]:
    settings = step.settings
    quantizers = {slot: formats.rebuild(settings[slot]) for slot in ("input", "weight")}
    precision = Precision(**quantizers, accumulate=settings["accumulate"])
    if step.op == "Convolution2D":
        return lambda: Convolution2D(precision, *(settings[name] for name in GEOMETRY))
    if step.op == "MatrixProduct":
        return lambda: products.MatrixProduct(precision, flag(step, "transb"))
    return lambda: products.Linear(precision)


def _product(step: Step, x: Spec, W: Spec, b: Spec | None = None) -> Spec:
    function, dtypes = _product_maker(step)(), [_floats(spec) for spec in (x, W, b or x)]
    function.check(_hollow(x), _hollow(W), b and _hollow(b))
    require(b is None or step.op != "MatrixProduct", "a matrix product takes no bias")
    fast = step.settings["accumulate"] == "fast"
    require(fast or "float64" not in dtypes[:2], "the ordered engine takes no float64")
    for slot, operand, axis in zip(("input", "weight"), (x, W), function._axes):
        formats.checked_quantizer(step.settings[slot], operand, axis)
    if step.op == "Convolution2D":
        return Spec(convolved(step, x, W.shape[0], W.shape[1], W.shape[2:]), x.dtype)
    right = _hollow(W).swapaxes(-1, -2).shape if function._axes[1] == -1 else W.shape
    return Spec(_matmul_shape(x.shape, right), x.dtype)


def _multiplier(step: Step, *specs: Spec) -> Callable[..., Any]:
    make = _product_maker(step)

    def run(*arrays: np.ndarray) -> np.ndarray:
        with using_config("train", False), using_config("enable_backprop", False):
            return make().apply(*arrays).array

    return run


def _no_shared_scale(step: Step, *specs: Spec) -> bool:
    return all(formats.is_elementwise(step.settings.get(slot)) for slot in ("input", "weight", "quantizer"))


def _product_operation(*names: str) -> Operation:
    return Operation(("input", "weight", "accumulate", *names), _product, _multiplier, (), _no_shared_scale)


BUILTINS |= {
    "Reshape": Operation(("shape", "batch_axes"), _reshape, _reshaper),
    "BroadcastTo": Operation(("shape", "batch_axes"), _reshape, _reshaper),
    "GetItem": Operation(("index",), _get_item, _indexer, None, _keeps_samples),
    "Quantize": Operation(("quantizer", "axis"), _quantize, _quantizer, (), _no_shared_scale),
    "Center": Operation(
        (),
        lambda step, x: Spec(x.shape, _floats(x)),
        lambda step, x: lambda x: np.asarray(x - mean(x)),
        separable=lambda step, x: False,
    ),
    "Linear": _product_operation(),
    "MatrixProduct": _product_operation("transb"),
    "Convolution2D": _product_operation(*GEOMETRY),
}
