"""The binary dense layers of BGEMM-CUDA, whose scales are set from data and then trained."""

import math
from typing import Any

import numpy as np

from minilow import cuda, initializers
from minilow.core.link import Link, SharedFlag
from minilow.core.variable import Parameter, Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.functions.scaled_linear import ScaledLinear, mean
from minilow.links.quantized import UNSET, mark_weight, start_bias, warn_of_float64
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign, Surrogate
from minilow.utils.arguments import choice, floating, integer


class _ScaledLinear(Link):
    za: Array
    zw: Array
    gamma: Array
    initialized = SharedFlag()
    _elastic = False
    _bias_inside = False
    _chain_rule = True
    _surrogate = "identity"

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        nobias: bool = True,
        *,
        surrogate: Surrogate | None = None,
        clip: float | None = None,
        scale_init: str = "original",
    ) -> None:
        self.out_size = integer("out_size", out_size, 1)
        self.scale_init = choice("scale_init", scale_init, ("original", "row_mean"))
        sign = Sign(self._surrogate if surrogate is None else surrogate, clip)
        self._signs: Any = Precision(input=sign, weight=Sign("identity"))
        self.W = Parameter(initializers.LeCunUniform(math.sqrt(1 / 3)), (out_size, None))
        self.b = None if nobias else Parameter(UNSET, (out_size,))
        self.sa = Parameter(1.0, ())
        self.sw = Parameter(1.0, (out_size,))
        mark_weight(self.W, self._signs.weight)
        for name, value in (("za", 0), ("zw", 0), ("gamma", 1)):
            self.add_persistent(name, np.array(value, np.float32))
        self.initialized = False
        self.register_persistent("initialized")
        if in_size is not None:
            self._create(integer("in_size", in_size, 1))

    def _create(self, in_size: int) -> None:
        self.W.initialize((self.out_size, in_size))
        if self.b is not None:
            start_bias(self.b, in_size)

    @property
    def weight_center(self) -> Array:
        """What is subtracted from W before its sign is taken."""
        return mean(self.W.array) if self._elastic else self.zw

    def _start(self, x: Array) -> None:
        """Set the scales and centres from the first batch that is neither all zeros nor broken."""
        size = float(mean(abs(x).astype(np.float64)))
        if not 0 < size < math.inf:
            return
        W = self.W.array
        self.sa.array[...] = 2 * size
        count = W.size if self.scale_init == "original" else W.shape[1]
        self.sw.array[...] = abs(W).sum(axis=1, dtype=np.float64) / count
        self.za[...] = mean(x)
        self.zw[...] = mean(W)
        self.gamma[...] = x.size**-0.5
        self.initialized = True

    def _restart(self) -> None:
        self.initialized = False

    def forward(self, x: Variable | Array) -> Variable:
        x = as_variable(x)
        floating(x=x.array)
        if self.W.array is None and x.ndim:
            self._create(x.shape[-1])
        if not x.ndim or x.shape[-1] != self.W.shape[1]:
            raise ValueError(f"x must have shape (..., {self._settings()['in_size'] or 'K'}), got {x.shape}")
        if x.dtype.itemsize > 4:
            warn_of_float64(x, self.W)
        if not self.initialized:
            cuda.common_device(type(self).__name__, (x.array, self.W.array))
            self._start(held_array(x))
        function = ScaledLinear(self._signs, self._elastic, self._bias_inside, self._chain_rule)
        bias = () if self.b is None else (self.b,)
        return function(x, self.W, self.sa, self.sw, self.za, self.zw, self.gamma, *bias)

    def _settings(self) -> dict[str, object]:
        sizes = {"in_size": None if self.W.array is None else self.W.shape[1], "out_size": self.out_size}
        return sizes | {"nobias": self.b is None, "surrogate": self._signs.input.surrogate}


class BGEMMLinear(_ScaledLinear):
    """y = (sign(x − za)·sign(W − zw)ᵀ)·sw·sa + b, for x (..., in_size); 0 counts as +1.

    The first batch x₀ sets the trained scales sa = 2·mean|x₀| and sw[n] = Σₖ|W[n, k]|/W.size, and the
    constants za = mean(x₀) and zw = mean(W). A batch of zeros sets nothing, and the next is tried. All of
    these exist from construction and are saved. The weight's sign passes its gradient straight through; the
    input's uses `surrogate` and `clip` (see `Q.Sign`), by default 'identity'.

    That sw is each row's mean magnitude divided by out_size, which makes the first outputs tiny.
    `scale_init="row_mean"` leaves the division out.
    """


class BNNLinear(_ScaledLinear):
    """BGEMMLinear with the bias added before the scales: y = (sign(x − za)·sign(W − zw)ᵀ + b)·sw·sa."""

    _bias_inside = True


class BiRealLinear(_ScaledLinear):
    """BGEMMLinear whose input gradient is that of Bi-Real Net (Liu et al. 2018): the 'linear' surrogate."""

    _surrogate = "linear"


class ElasticLinear(_ScaledLinear):
    """y = (σ(q)·σ(w)ᵀ)·sw·sa + b, with q = (x − mean x)/sa and w = W − mean W, for x (..., in_size).

    The means are those of the whole current tensors, in evaluation too, so an output depends on its batch.
    σ is the sign with 0 as +1; with `keep_zero` it is 0 at 0, and the product runs on floats. The scales
    start as in BGEMMLinear, and an sa within 1e-12 of 0 divides as 1e-12.

    The gradients are those of y itself, with the `surrogate` D as the slope of σ and the means as constants.
    `chain_rule=False` takes the original's estimator instead. With Fx = g·σ(w), Fw = gᵀ·σ(q) and
    γ = 1/√(size of the first batch), that is

        gx = Fx·D(q)      gsa = γ·Σ Fx·(σ(q) − q·[|q| ≤ 1])
        gW = Fw·D(w)      gsw = γ·Σₖ Fw·σ(w)

    It ignores the signs of the scales, so a unit whose sw turns negative learns in reverse.
    """

    _elastic = True

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        nobias: bool = False,
        *,
        surrogate: Surrogate = "sech2",
        clip: float | None = None,
        keep_zero: bool = False,
        scale_init: str = "original",
        chain_rule: bool = True,
    ) -> None:
        super().__init__(in_size, out_size, nobias, scale_init=scale_init)
        self._chain_rule = bool(chain_rule)
        sign = Sign(surrogate, clip, zero=0 if keep_zero else 1)
        self._signs = Precision(input=sign, weight=sign)
