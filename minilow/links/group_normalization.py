"""Group normalisation with a trained scale and shift."""

from minilow.core.link import Link
from minilow.core.variable import InitialValue, Parameter, Variable, as_variable
from minilow.cuda import Array
from minilow.functions.group_normalization import group_normalization
from minilow.utils.arguments import integer, real


class GroupNormalization(Link):
    """Normalises groups of channels, scales by `gamma` and shifts by `beta`. See `F.group_normalization`.

    Args:
        groups: The number of groups, which divides that of the channels.
        size: The number of channels, or None to take it from the first input.
        eps: Added to the variance.
        initial_gamma: An initializer, array or number. The default is 1.
        initial_beta: The same, with the default 0.
    """

    def __init__(
        self,
        groups: int,
        size: int | None = None,
        eps: float = 1e-5,
        initial_gamma: InitialValue = None,
        initial_beta: InitialValue = None,
    ) -> None:
        super().__init__()
        self.groups = integer("groups", groups, 1)
        self.eps = real("eps", eps, 0)
        shape = (None if size is None else self._checked("size", size),)
        self.gamma = Parameter(1 if initial_gamma is None else initial_gamma, shape)
        self.beta = Parameter(0 if initial_beta is None else initial_beta, shape)

    def _checked(self, name: str, channels: int) -> int:
        if integer(name, channels, 1) % self.groups:
            raise ValueError(f"{name} must be a multiple of groups={self.groups}, got {channels}")
        return int(channels)

    def forward(self, x: Variable | Array) -> Variable:
        x = as_variable(x)
        if x.ndim < 2:  # before a wrong input can fix the size
            raise ValueError(f"x must have shape (B, C, ...), got {x.shape}")
        for param in (self.gamma, self.beta):
            if param.array is None:
                param.initialize((self._checked("the channels of x", x.shape[1]),))
        return group_normalization(x, self.groups, self.gamma, self.beta, self.eps)

    def _settings(self) -> dict[str, object]:
        size = None if self.gamma.array is None else self.gamma.size
        return {"groups": self.groups, "size": size, "eps": self.eps}
