"""Weights kept in block floating point, with a wider copy for the updates."""

from minilow.core.configuration import using_config
from minilow.core.variable import Parameter
from minilow.cuda import Array, get_array_module, on_gpu
from minilow.optimizers.optimizer import GradientMethod, Wrapper
from minilow.optimizers.update_rule import Held, Shapes, UpdateRule
from minilow.quantizers.formats import BFP, MAX_MANT_BITS
from minilow.utils.arguments import integer


class BFPOptimizer(Wrapper):
    """Keeps every parameter that has a gradient in block floating point (Drumond et al. 2018).

        first step only:  wide = Q(p; wide_bits)
        every step:       v = inner's update of wide;   wide = Q(v; wide_bits);   p = Q(v; mant_bits)

    Q is `Q.BFP` on tiles of `tile` × `tile` (0: the whole tensor), and the bit counts leave out the sign.
    The wide copy is saved with the optimiser; the inner optimiser's state stays in floating point.
    An element of p that is loaded or edited between steps replaces its wide copy.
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
        self._slack = 2.0 ** (2 - min(mant_bits, 10))  # float16 has 10
        self._wide = BFP(wide_bits, blocks="tile", tile=tile, rounding=rounding)

    def _updates(self, param: Parameter) -> bool:
        return param.grad is not None and super()._updates(param)

    def _state_shapes(self, param: Parameter, rule: UpdateRule, held: Held) -> Shapes:
        names = ["wide", "narrow"] if held("narrow") else ["wide"]
        return super()._state_shapes(param, rule, held) | dict.fromkeys(names, param.known_shape)

    def _current_wide(self, param: Parameter, rule: UpdateRule) -> Array:
        array = param.array
        if "wide" not in rule.state:
            return self._wide.quantize(array)
        wide = rule._array("wide", param)
        xp = get_array_module(array)
        if "narrow" in rule.state:  # p as the last step left it
            same = rule._array("narrow", param) == array
            return xp.where(same, wide, array) if on_gpu(array) or not same.all() else wide
        # An early file lacks it. There, trust what rounding can explain.
        largest = abs(wide).max() if wide.size else 0
        return xp.where(abs(wide - array) <= self._slack * largest, wide, array)

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        array = param.array
        grad = param.grad
        with using_config("train", True):  # or rounding would never be stochastic
            rule.state["wide"] = self._current_wide(param, rule)
            param.swap_arrays(rule.state["wide"], grad)
            try:
                super()._step(param, rule)
                updated = param.array
            finally:
                param.swap_arrays(array, grad)
            narrow = rule.state["narrow"] = self._narrow.quantize(updated)
            rule.state["wide"] = self._wide.quantize(updated)
        if param.bounds is not None:
            param.xp.clip(narrow, *param.bounds, out=narrow)
        array[...] = narrow
