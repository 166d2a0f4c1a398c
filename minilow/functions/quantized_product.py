"""What every low-precision layer does: quantise the operands, multiply, pass surrogate gradients."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.operators import Cast
from minilow.core.specs import ENCODED, Spec
from minilow.core.variable import Variable, as_variable, deferred_value, held_array
from minilow.cuda import Array
from minilow.functions.sum_gradient import backward_product, nonzero
from minilow.kernels.deferred import Deferred, computed
from minilow.kernels.layout import move_axis, working
from minilow.kernels.matmul.products import Form, bias_gradient, engine_for
from minilow.kernels.operand import Engine, FloatMatrix, Operand
from minilow.kernels.ops.fused_norm import MeasuredGradient, Normalized
from minilow.quantizers import slots, stored
from minilow.quantizers.accumulator import weights_for
from minilow.quantizers.base import Quantized, Quantizer, active
from minilow.quantizers.precision import Precision, checked
from minilow.utils.arguments import floating, require
from minilow.utils.lengths import Shape

FULL = Precision()
DENSE = Form()
_FLOAT = np.dtype(np.float32)


def sum_dtype(precision: Precision, x: Array, W: Array) -> type:
    """Return the dtype in which these operands are multiplied."""
    if x.dtype.itemsize < 8 and W.dtype.itemsize < 8 or precision.needs_integers:
        return np.float32
    if precision.accumulate == "ordered":
        raise TypeError("accumulate='ordered' is a float32 engine: the operands must not be float64")
    return np.float64


def check_operands(precision: Precision, x: Spec, W: Spec, axes: Sequence[int]) -> None:
    """Raise unless a frozen model can multiply these under `precision`. W may be quantised already."""
    stored.check_input(precision.input, x, axes[0])
    quantizers = [precision.input]
    if W.dtype == ENCODED:
        require(precision.weight is None, "a weight in integers takes no quantiser")
        require(W.packed_axis == axes[1] % W.ndim, f"the weight must be summed along axis {axes[1]}")
    else:
        stored.check_input(precision.weight, W, axes[1])
        quantizers.append(precision.weight)
    narrow = all(quantizer is not None and quantizer.bits <= 8 for quantizer in quantizers)
    require(narrow or not precision.accumulator, "an accumulator takes integers of at most 8 bits")
    wide = "float64" in (x.dtype, W.dtype)
    require(not wide or precision.accumulate != "ordered", "the ordered engine takes no float64")


class Encoded(Quantizer):
    """Gives one operand, which is summed along `axis`, in place of whatever it is asked to quantise."""

    def __init__(self, operand: Operand, axis: int) -> None:
        self.operand, self.axis = operand, axis

    def quantize(self, x: np.ndarray) -> np.ndarray:
        return move_axis(self.operand.unpack(), -1, self.axis)

    def encode(self, x: np.ndarray) -> Operand:
        return self.operand


def as_arguments(precision: Precision, W: Array | Operand, axis: int) -> tuple[Precision, Array]:
    """Return the precision and the weight for a Function. An operand goes in as the weight's quantiser."""
    if not isinstance(W, Operand):
        return precision, W
    shaped = move_axis(np.broadcast_to(np.float32(0), W.shape), -1, axis)
    return dataclasses.replace(precision, weight=Encoded(W, axis)), shaped


class QuantizedProduct:
    """One product of arrays under a Precision, forward and backward. The output's quantiser is the caller's.

    Args:
        dtype: That of the sums, from `sum_dtype`.
        axes: The contracted axis of x and of W, and the channel axis of the result.
        wanted: Whether `input_gradients` will be called, and whether `weight_gradients` will.

    Attributes:
        x, w: After `forward`, the quantised operands. A value that backward does not need is dropped.
        kernel: The name of the kernel that ran forward.
        scales: Under `grad_sums`, the scales of x and of w that multiply its gradient; else None for each.
    """

    x: Any
    w: Any
    scales: tuple[Array, Array] = None, None

    def __init__(
        self,
        precision: Precision,
        dtype: Any,
        wanted: tuple[bool, bool],
        form: Form = DENSE,
        axes: tuple[int, int, int] = (-1, -1, -1),
    ) -> None:
        self.precision, self.dtype, self.wanted, self.form, self.axes = precision, dtype, wanted, form, axes
        self.ordered = precision.accumulate == "ordered"
        self.packed = dtype is np.float32 and not self.ordered

    def quantize(self, slot: str, x: Array, index: int) -> Quantized:
        """Quantise operand 0, the input, or 1, the weight."""
        quantizer = active(getattr(self.precision, slot))
        if isinstance(x, Normalized):
            if self.packed and (fused := slots.normalized_operand(quantizer, x)):
                return fused
            x = x.compute()
        x = x.astype(np.float32) if x.dtype.itemsize == 8 and self.packed else x
        packed = self.encodes(quantizer)
        return slots.operand(quantizer, x, self.axes[index], self.dtype, packed, self.wanted[index])

    def encodes(self, quantizer: Quantizer | None) -> bool:
        """Return whether to ask for codes. Beside float weights, no product takes a scale for each sample."""
        if quantizer is None or self.precision.weight is not None or self.precision.needs_integers:
            return self.packed
        return self.packed and (quantizer.bits == 1 or quantizer.granularity != "channel")

    def round(self, slot: str, g: Array, axis: int) -> Array:
        """Apply one of the three gradient quantisers."""
        quantizer = active(getattr(self.precision, slot))
        return g if quantizer is None else slots.rounded(quantizer, g, axis)

    def choose_engine(self, x: Any, w: Any) -> Engine:
        return engine_for(x, w, self.ordered, self.form)

    def forward(self, x: Array, W: Array, b: Array = None) -> Array:
        """Return input(x)·weight(W) + b, in the dtype of the sums."""
        x, self.input_backward = self.quantize("input", x, 0)
        w, self.weight_backward = self.quantize("weight", W, 1)
        x, w = self.form.usable(x), self.form.usable(w)
        self.engine = self.choose_engine(x, w)
        self.x, self.w = x if self.wanted[1] else None, w if self.wanted[0] else None
        if active(self.precision.grad_sums):
            self.scales = self.form.outer_scales(x, w)
        w = weights_for(self.precision.accumulator, x, w, self.form)
        y, self.kernel = self.form.forward(x, w, self.engine, b)
        return move_axis(y, -1, self.axes[2])

    def incoming(self, g: Array, absmax: Array = None) -> Operand:
        """Return the gradient of the result as the backward products take it: rounded, with channels last.

        `absmax` is None, or the greatest magnitude of g in each channel.
        """
        axis, of_sums = self.axes[2], active(self.precision.grad_sums)
        if of_sums is None:
            return self.gradient_operand(active(self.precision.grad_output), g, axis)
        if active(self.precision.grad_output):
            g, absmax = self.round("grad_output", g, axis), None
        a, w = self.scales
        if (a is None or a.size == 1) and (w is None or w.size == 1) and slots.is_scale_free(of_sums):
            scales = [s for s in (a, w) if s is not None]
            codes: Any = self.gradient_operand(of_sums, working(g), axis)
            if codes.kind == "integers":  # its scale takes theirs, which spares a pass over g
                return codes.scaled(math.prod(nonzero(s).reshape(()) for s in scales)) if scales else codes
        g = working(move_axis(g, axis, -1))
        if self.packed and (codes := slots.product_codes(of_sums, g, *self.factors(a, w), absmax)):
            return codes
        return self.gradient_operand(of_sums, move_axis(self.times_scales(g, a, w), -1, axis), axis)

    def factors(self, a: Array, w: Array) -> tuple[Array, Array]:
        """Return the scales, with none that is 0, for the result's rows and for its columns."""
        a, w = nonzero(a), nonzero(w)
        return a, None if w is None else self.form.along_outputs(w)

    def times_scales(self, g: Array, a: Array, w: Array) -> Array:
        """Return the gradient of the integer sums, given that of the result with channels last."""
        if a is None and w is None:
            return working(g)
        a, w = self.factors(a, w)
        return working(g) * ((1 if a is None else a[..., None]) * (1 if w is None else w))

    def gradient_operand(self, quantizer: Quantizer | None, g: Array, axis: int) -> Operand:
        """Round a gradient. It stays in codes if those are integers: no backward kernel takes it as bits."""
        if quantizer is None:
            return FloatMatrix(working(move_axis(g, axis, -1)).astype(self.dtype, copy=False))
        packed = self.encodes(quantizer) and quantizer.bits > 1 and g.dtype.itemsize < 8
        return slots.operand(quantizer, g, axis, self.dtype, packed, False).value

    def input_sums(self, g: Operand) -> Array:
        """Return the gradient of the quantised x."""
        a, w = self.scales
        return backward_product(self.form.input_gradient, g, self.w, nonzero(a), w, self.engine)

    def input_gradients(self, sums: Array, dtype: Any) -> Arrays:
        """From those `sums`, return the gradient of x in `dtype`, and those of its quantiser's parameters."""
        gx, *others = self.input_backward(sums)
        if isinstance(gx, Deferred) and active(self.precision.grad_input) is None:
            return gx, *others
        gx = computed(gx)
        return self.round("grad_input", gx.astype(dtype, copy=False), self.axes[0]), *others

    def weight_gradients(self, g: Operand, dtype: Any) -> Arrays:
        """Return the gradient of W in `dtype`, and those of its quantiser's parameters."""
        a, w = self.scales
        sums = backward_product(self.form.weight_gradient, g, self.x, nonzero(w), a, self.engine)
        gW, *others = self.weight_backward(sums)
        return self.round("grad_weight", gW.astype(dtype, copy=False), self.axes[1]), *others


class Product(Operation):
    """A product of x and W, plus an optional b, under a Precision.

    Its inputs are x, W, b if `has_bias`, and the parameters of the input's and the weight's quantisers.

    Attributes:
        quantizers: After `apply`, those two quantisers, or None for one that is absent or switched off.
        product: After `forward`, the QuantizedProduct.
    """

    names = ("x", "W", "b")
    axes = (-1, -1, -1)  # as in QuantizedProduct
    geometry: tuple[str, ...] = ()  # the arguments, besides the precision, that a file holds
    packed_inputs = (ENCODED,)
    fuses_with_norms = False  # whether `forward` and `backward` hand x and its gradient on as they are

    def __init__(self, precision: Precision | None) -> None:
        self.precision = checked(precision) or FULL

    def form_for(self, x: Array, W: Array, b: Array = None) -> Form:
        """Return how these arrays are multiplied, or raise if their shapes do not fit."""
        raise NotImplementedError

    def arranged(self, x: Array, W: Array) -> tuple[Array, Array]:
        """Return the operands as the quantisers and the form see them."""
        return x, W

    def apply(self, x: Any, W: Any, b: Any = None) -> Variable:
        """Check the operands, add the quantisers' parameters to them, and quantise the result."""
        inputs = [as_variable(v) for v in (x, W, b) if v is not None]
        for index, variable in enumerate(inputs):
            if variable.dtype is _FLOAT:
                continue
            if index == 0 and variable.dtype == np.uint8:  # pixels, as they come from a camera
                inputs[0] = Cast("float32")(variable)
            else:
                floating(**{self.names[index]: variable})
        self.quantizers = active(self.precision.input), active(self.precision.weight)
        x = deferred_value(inputs[0])
        fuses = self.fuses_with_norms and slots.takes_normalized(self.quantizers[0], x, self.axes[0])
        self._takes_deferred_input, self._takes_deferred_gradient = fuses, self.fuses_with_norms
        arrays = [x if fuses else held_array(inputs[0]), *map(held_array, inputs[1:])]
        self._form, self.has_bias = self.form_for(*arrays), b is not None
        arrays[:2] = self.arranged(arrays[0], arrays[1])
        of_input = slots.parameters(self.quantizers[0], arrays[0], self.axes[0])
        of_weight = slots.parameters(self.quantizers[1], arrays[1], self.axes[1])
        self._parameter_counts = len(of_input), len(of_weight)
        y = self(*inputs, *of_input, *of_weight)
        return y if self.precision.output is None else slots.applied(self.precision.output, y, self.axes[2])

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        self._dtypes = [x.dtype for x in inputs]
        x, W, *rest = inputs
        needs_x, needs_W, *needs_rest = self.needs_grad
        dtype, b = sum_dtype(self.precision, x, W), None
        if self.has_bias:
            b, needs_rest = rest[0].astype(dtype, copy=False), needs_rest[1:]
        # An operand's gradient is also needed when only its quantiser's parameters are trained.
        split = self._parameter_counts[0]
        wanted = needs_x or any(needs_rest[:split]), needs_W or any(needs_rest[split:])
        self.product = QuantizedProduct(self.precision, dtype, wanted, self._form, self.axes)
        return (self.product.forward(x, W, b).astype(x.dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        product, (gy,), dtypes = self.product, grad_outputs, self._dtypes
        gx, gW = None, None
        of_input, of_weight = [None] * self._parameter_counts[0], [None] * self._parameter_counts[1]
        is_measured = isinstance(gy, MeasuredGradient) and gy.axis == self.axes[2] % gy.ndim
        gy, absmax = computed(gy), gy.absmax if is_measured else None
        g: Any = product.incoming(gy, absmax) if any(product.wanted) else None
        if product.wanted[0]:
            gx, *of_input = product.input_gradients(product.input_sums(g), dtypes[0])
        if product.wanted[1]:
            gW, *of_weight = product.weight_gradients(g, dtypes[1])
        if not self.has_bias:
            return (gx, gW, *of_input, *of_weight)
        gb = None
        if self.needs_grad[2]:
            gb = bias_gradient(move_axis(gy, self.axes[2], -1), product.engine).astype(dtypes[2])
        return (gx, gW, gb, *of_input, *of_weight)

    def output_shape(self, x: Spec, W: Spec, b: Spec | None) -> Shape:
        """Return the shape of the result, or raise if these do not fit."""
        raise NotImplementedError

    @classmethod
    def load(cls, input: Any, weight: Any, accumulate: Any, **geometry: Any) -> Operation:
        require(set(geometry) == set(cls.geometry), f"it must have {cls.geometry}, got {sorted(geometry)}")
        return super().load(stored.rebuild_precision(accumulate, input=input, weight=weight), **geometry)

    def infer(self, x: Spec, W: Spec, b: Spec | None = None) -> Spec:
        check_operands(self.precision, x, W, self.axes)
        floating(b=b)
        return Spec(self.output_shape(x, W, b), x.dtype)

    def prepare(self, *inputs: Spec) -> Callable[..., Array]:
        def run(x: Array, W: Array | Operand, b: Array = None) -> Array:
            function = copy.copy(self)
            function.precision, W = as_arguments(self.precision, W, self.axes[1])
            with using_config("train", False), using_config("enable_backprop", False):
                return function.apply(x, W, b).array

        return run

    def is_separable(self, *inputs: Spec) -> bool:
        return slots.is_elementwise(self.precision.input) and slots.is_elementwise(self.precision.weight)
