"""Dense layers."""

from minilow.core.variable import InitialValue, Variable
from minilow.cuda import Array
from minilow.functions.products import flattened, linear
from minilow.links.quantized import WeightedLink
from minilow.quantizers.precision import Precision, gradient_quantizer
from minilow.quantizers.signs import Sign, Surrogate
from minilow.utils.arguments import integer


def binary_precision(
    binarize_input: bool, surrogate: Surrogate, clip: float | None, gradient_bits: int | None = None
) -> Precision:
    sign = Sign(surrogate, clip)
    return Precision(
        input=sign if binarize_input else None, weight=sign, grad_sums=gradient_quantizer(gradient_bits)
    )


def weight_shape(in_size: int | None, out_size: int | None) -> tuple[int, int | None]:
    """Return (out_size, in_size). A single size is out_size, as in Chainer."""
    if out_size is None:
        in_size, out_size = None, in_size
    return integer("out_size", out_size, 1), None if in_size is None else integer("in_size", in_size, 1)


class Linear(WeightedLink):
    """y = x·Wᵀ + b, with W (out_size, in_size) and b (out_size,). See `F.linear`.

    Args:
        in_size: None, or left out, to take it from the first input.
        initialW: An initializer, array or number. The default is Gaussian, with deviation 1/√in_size.
        initial_bias: The same, with the default 0.
        precision: The number formats of the product.
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        shape = weight_shape(in_size, out_size)
        self.out_size = shape[0]
        self._create(shape, nobias, initialW, initial_bias)
        self.precision = precision

    @property
    def in_size(self) -> int | None:
        return None if self.W.array is None else self.W.shape[1]

    def forward(self, x: Variable | Array, n_batch_axes: int = 1) -> Variable:
        x = flattened(x, n_batch_axes)
        self._complete(x.shape[-1])
        return linear(x, self.W, self.b, n_batch_axes, precision=self._precision_for(x))

    def _settings(self) -> dict[str, object]:
        return {"in_size": self.in_size, "out_size": self.out_size, **self._common_settings()}


class BinaryLinear(Linear):
    """y = sign(x)·sign(W)ᵀ + b on the bit kernels, forward and backward; 0 counts as +1.

    W starts uniformly in ±1/√in_size, and optimisers clip it to ±1.

    Args:
        binarize_input: False keeps x real, as a network's first layer should.
        surrogate: The gradient of both signs; see `Q.Sign`.
        clip: Limits the surrogate's argument.
        gradient_bits: 8 or fewer run both backward products on integers; see `Precision`. None is floats.
    """

    _uniform_start = True

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = True,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        *,
        binarize_input: bool = True,
        surrogate: Surrogate = "clip",
        clip: float | None = None,
        gradient_bits: int | None = None,
    ) -> None:
        precision = binary_precision(binarize_input, surrogate, clip, gradient_bits)
        super().__init__(in_size, out_size, nobias, initialW, initial_bias, precision=precision)
