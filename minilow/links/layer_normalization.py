"""Normalisation over the last axis, with a trained scale."""

from minilow.core.link import Link
from minilow.core.variable import InitialValue, Parameter, Variable, as_variable
from minilow.cuda import Array
from minilow.functions.layer_normalization import RMSNormalization as RMSFunction
from minilow.functions.layer_normalization import layer_normalization
from minilow.utils.arguments import integer, real


class LayerNormalization(Link):
    """Normalises the last axis, then scales by `gamma` and shifts by `beta`. See `F.layer_normalization`.

    Args:
        size: The length of the last axis, or None to take it from the first input.
        eps: Added to the variance.
        initial_gamma: An initializer, array or number. The default is 1.
        initial_beta: The same, with the default 0.
    """

    def __init__(
        self,
        size: int | None = None,
        eps: float = 1e-6,
        initial_gamma: InitialValue = None,
        initial_beta: InitialValue = None,
    ) -> None:
        super().__init__()
        shape = (None if size is None else integer("size", size, 1),)
        self.eps = real("eps", eps, 0)
        self.gamma = Parameter(1 if initial_gamma is None else initial_gamma, shape)
        self.beta = Parameter(0 if initial_beta is None else initial_beta, shape)

    def forward(self, x: Variable | Array) -> Variable:
        x = as_variable(x)
        if x.ndim < 2:  # before a wrong input can fix the size
            raise ValueError(f"x must have shape (N, ..., size), got {x.shape}")
        for param in (self.gamma, self.beta):
            if param.array is None:
                param.initialize(x.shape[-1:])
        return layer_normalization(x, self.gamma, self.beta, self.eps)

    def _settings(self) -> dict[str, object]:
        return {"size": None if self.gamma.array is None else self.gamma.size, "eps": self.eps}


class RMSNormalization(Link):
    """y = gamma·x/√(mean(x²) + eps) over the last axis of x (N, ..., size). `gamma` (size,) starts at 1.

    With eps > 0 a row of zeros gives zeros. So does a finite row whose squares overflow; float16 is computed
    in float32. A NaN makes its row NaN.
    """

    def __init__(self, size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = real("eps", eps, 0)
        self.gamma = Parameter(1, (integer("size", size, 1),))

    def forward(self, x: Variable | Array) -> Variable:
        return RMSFunction(self.eps)(x, self.gamma)

    def _settings(self) -> dict[str, object]:
        return {"size": self.gamma.size, "eps": self.eps}
