"""Activations with trained parameters."""

from minilow.core.link import Link
from minilow.core.variable import InitialValue, Parameter, Variable, as_variable
from minilow.cuda import Array
from minilow.functions.prelu import PReLU as Slopes
from minilow.utils.arguments import Ints, integer, shape_of


class PReLU(Link):
    """`F.prelu` with a trained W, which starts at `init`. `shape` is () for one slope, or the channels."""

    def __init__(self, shape: Ints = (), init: InitialValue = 0.25) -> None:
        self.W = Parameter(init, shape_of("shape", shape))

    def forward(self, x: Variable | Array) -> Variable:
        return Slopes()(x, self.W)

    def _settings(self) -> dict[str, object]:
        return {"shape": self.W.shape}


class RPReLU(Link):
    """ReActNet's activation (Liu et al. 2020): (u if u > 0 else slope·u) + shift_out, with u = x − shift_in.

    x is (B, channels, ...), and each parameter (channels,). The shifts start at 0 and the slope at 0.25. The
    gradient at u = 0 is the slope, and NaN stays NaN. `channels=None` takes the number from the first input.
    """

    def __init__(self, channels: int | None = None) -> None:
        shape = (None if channels is None else integer("channels", channels, 1),)
        self.slope = Parameter(0.25, shape)
        self.shift_in = Parameter(0.0, shape)
        self.shift_out = Parameter(0.0, shape)

    def forward(self, x: Variable | Array) -> Variable:
        x = as_variable(x)
        vectors = (self.slope, self.shift_in, self.shift_out)
        if x.ndim < 2:
            raise ValueError(f"x must have shape (batch, C, ...), got {x.shape}")
        for vector in vectors:
            if vector.array is None:
                vector.initialize(x.shape[1:2])
        return Slopes()(x, *vectors)

    def _settings(self) -> dict[str, object]:
        return {"channels": None if self.slope.array is None else len(self.slope)}
