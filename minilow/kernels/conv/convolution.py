"""Convolution and its two adjoints on channels-last operands of any kind."""

from minilow.cuda import Array
from minilow.kernels.conv import table
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.device.caches import cached
from minilow.kernels.matmul import products
from minilow.kernels.operand import Engine, FloatMatrix, Operand, OperandType, Plan
from minilow.kernels.window import Window


def _outer_scale(operand: Operand) -> Array:
    """Return its scale if that is the same for all the pixels or taps, else None."""
    scale = operand.scale
    return scale if scale is not None and scale.shape[1:] == (1, 1) else None


class Convolution(ConvolutionGeometry, products.Form):
    """The three products of one convolution, each on the kernel that the table gives."""

    @classmethod
    @cached
    def shared(cls, window: Window, groups: int, pad_value: int = 0, cudnn: bool = False) -> "Convolution":
        """Return the same object for the same arguments, since the table keeps its choices by it."""
        return cls(window, groups, pad_value, cudnn)

    @staticmethod
    def usable(operand: Operand) -> Operand:
        """A scale that varies from pixel to pixel cannot be taken out of a window's count of bits."""
        fits = operand.kind != "bits" or operand.scale is None or operand.scale.shape[1:] == (1, 1)
        return operand if fits else FloatMatrix(operand.unpack())

    def plan(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> Plan:
        """Return the forward product, for inputs like x."""
        return table.plan("convolution", x, w, self, engine, bias)

    @staticmethod
    def suits_pool(w: Operand | OperandType) -> bool:
        """Vectors run across the output channels, so a few of those would leave them nearly empty."""
        return w.shape[0] >= 4

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        kernel, run = self.plan(x, w, engine, bias)
        return run(x), kernel

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        return table.plan("input gradient", g, w, self, engine).run(g)

    def weight_gradient(self, g: Operand, x: Operand, engine: Engine) -> Array:
        gw = table.plan("weight gradient", g, x, self, engine).run(g)
        if self.pad_value:
            gw += self.pad_value * self.border_sums(g.unpack(), self.window, engine)
        return gw

    def outer_scales(self, x: Operand, w: Operand) -> tuple[Array, Array]:
        """The padding takes no scale, so x's is not one of these unless that is 0."""
        return None if self.pad_value else _outer_scale(x), _outer_scale(w)

    def along_outputs(self, scale: Array) -> Array:
        return scale.reshape(-1)
