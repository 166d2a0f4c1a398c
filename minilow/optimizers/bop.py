"""The binary optimiser, which flips weights and keeps no latent ones."""

from minilow.kernels.binarizers import binarize
from minilow.link import Link
from minilow.optimizers.optimizer import GradientMethod, Wrapper
from minilow.optimizers.rules import Adam
from minilow.optimizers.update_rule import Shapes, UpdateRule, apply_bounds
from minilow.utils.arrays import widen
from minilow.variable import Parameter


class Bop(Wrapper):
    """Bop (Helwegen et al. 2019). For each binary weight W, with w = +1 where W ≥ 0 and −1 elsewhere:

        m = (1 − gamma)·m + gamma·g, from m = 0;        W = −w where w·m > threshold, else w

    So W is ±1 from the first step on, and a tie flips nothing. A NaN in W or g makes W NaN, so that it
    shows in the loss. A model with no binary weight is refused.

    Args:
        threshold: How strong the averaged gradient must be to flip a weight.
        gamma: The weight of the newest gradient in the average, from 0 to 1.
        others: The optimiser of all other parameters, by default `Adam()`. Its hyperparameters, such as
            `alpha`, are attributes of this optimiser too.
    """

    def __init__(
        self, threshold: float = 1e-8, gamma: float = 1e-4, others: GradientMethod | None = None
    ) -> None:
        super().__init__("others", Adam() if others is None else others, threshold=threshold, gamma=gamma)

    @property
    def others(self) -> GradientMethod:
        """The optimiser of the parameters that are not binary."""
        return self._inner

    def _check_target(self, link: Link) -> None:
        if not any(param.is_binary_weight for param in link.params()):
            raise ValueError(
                f"Bop needs binary weights, and this {type(link).__name__} has none: "
                "use a binary layer, or call set_precision before setup"
            )
        super()._check_target(link)

    def _state_shapes(self, param: Parameter, rule: UpdateRule) -> Shapes:
        return (
            {"average": param.known_shape} if param.is_binary_weight else super()._state_shapes(param, rule)
        )

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        if not param.is_binary_weight:
            super()._step(param, rule)
            return
        hp, weights, m = rule.hyperparam, param.array, rule._array("average", param)
        m *= 1 - hp.gamma
        m += hp.gamma * widen(param.grad)
        signs = binarize(weights, 0, False, -1, 1)
        weights[...] = signs * binarize(signs * m, hp.threshold, True, 1, -1)
        apply_bounds(param)
