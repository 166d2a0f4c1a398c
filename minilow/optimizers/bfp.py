"""Weights kept in block floating point, with a wider copy for the updates."""

from minilow.configuration import using_config
from minilow.optimizers.optimizer import GradientMethod, Wrapper
from minilow.optimizers.update_rule import Shapes, UpdateRule, apply_bounds
from minilow.quantizers.formats import BFP, MAX_MANT_BITS
from minilow.utils.arguments import integer
from minilow.utils.arrays import widen
from minilow.variable import Parameter


class BFPOptimizer(Wrapper):
    """Keeps every parameter that has a gradient in block floating point (Drumond et al. 2018).

        first step only:  wide = Q(p; wide_bits)
        every step:       v = inner's update of wide;   wide = Q(v; wide_bits);   p = Q(v; mant_bits)

    Q is `Q.BFP` on tiles of `tile` × `tile` (0: the whole tensor), and the bit counts leave out the sign.
    The wide copy is saved with the optimiser; the inner optimiser's state stays in floating point.
    """

    def __init__(
        self,
        inner: GradientMethod,
        mant_bits: int,
        wide_bits: int,
        tile: int = 24,
        rounding: str = "stochastic",
    ) -> None:
        super().__init__("inner", inner)
        self._narrow = BFP(mant_bits, blocks="tile", tile=tile, rounding=rounding)
        wide_bits = integer("wide_bits", wide_bits, mant_bits, MAX_MANT_BITS)
        self._wide = BFP(wide_bits, blocks="tile", tile=tile, rounding=rounding)

    def _updates(self, param: Parameter) -> bool:
        return param.grad is not None and super()._updates(param)

    def _state_shapes(self, param: Parameter, rule: UpdateRule) -> Shapes:
        return super()._state_shapes(param, rule) | {"wide": param.known_shape}

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        array, grad = param.array, param.grad
        with using_config("train", True):  # or rounding would never be stochastic
            if "wide" not in rule.state:
                rule.state["wide"] = self._wide.quantize(widen(array))
            param.swap_arrays(rule._array("wide", param), widen(grad))
            try:
                super()._step(param, rule)
                updated = param.array
            finally:
                param.swap_arrays(array, grad)
            array[...] = self._narrow.quantize(updated)
            rule.state["wide"] = self._wide.quantize(updated)
        apply_bounds(param)
