"""The binary optimiser, which flips weights and keeps no latent ones."""

from typing import Any

from minilow.core.configuration import using_config
from minilow.core.link import Link, own_params, structure_version
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.kernels.ops.binarizers import binarize
from minilow.optimizers.optimizer import GradientMethod, Wrapper, target_of
from minilow.optimizers.rules import Adam
from minilow.optimizers.update_rule import Held, Shapes, UpdateRule, apply_bounds
from minilow.quantizers import slots
from minilow.quantizers.base import Quantizer, active

_LEAST = 2.0**-24  # the least positive float16


class Bop(Wrapper):
    """Bop (Helwegen et al. 2019). For each binary weight W, with w = ±1 as its layer binarises it:

        m = (1 − gamma)·m + gamma·g, from m = 0;        W = −w where w·m > threshold, else w

    So W is ±1 from the first step on, and a tie flips nothing. If the quantiser reads a scale off W, as
    `Q.XNOR` does, W keeps its magnitudes and only changes sign. A NaN in W or g makes W NaN, so that it
    shows in the loss. A model with no binary weight is refused.

    While a layer's `quantize_weight` is off, `others` trains its weight. At each such handover, in either
    direction, the optimiser that takes over starts afresh.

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
        self._layers: dict[Parameter, list[Link]] = {}
        self._listed: tuple[int, Link] | None = None  # the structure's version and model behind `_layers`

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

    def _layer_of(self, param: Parameter) -> Link | None:
        """Return a layer that holds `param`. A tied weight counts as real while any of its layers is off."""
        target = target_of(self)
        if self._listed != (structure_version(), target):
            self._listed = structure_version(), target
            self._layers = {}
            for link in target.links():
                for _, own in own_params(link):
                    self._layers.setdefault(own, []).append(link)
        layer = None
        for layer in self._layers.get(param, ()):
            if not _is_on(layer):
                break
        return layer

    def _state_shapes(self, param: Parameter, rule: UpdateRule, held: Held) -> Shapes:
        own = {"average": param.known_shape} if param.is_binary_weight or held("average") else {}
        others = super()._state_shapes(param, rule, held)
        return own | others if not own or any(map(held, others)) else own

    def _step(self, param: Parameter, rule: UpdateRule) -> None:
        layer = self._layer_of(param) if param.is_binary_weight else None
        if not (param.is_binary_weight and _is_on(layer)):
            if rule.state.pop("average", None) is not None:
                rule.t = 1  # Adam's bias correction counts its own steps
            super()._step(param, rule)
            return
        if "average" not in rule.state:
            for name in super()._state_shapes(param, rule, rule.state.__contains__):
                rule.state.pop(name, None)
            rule._started = False
        hp = rule.hyperparam
        weights = param.array
        m = rule._array("average", param)
        m *= 1 - hp.gamma
        m += hp.gamma * param.grad
        signs, magnitudes = _split(weights, layer)
        flips = binarize(signs * m, hp.threshold, True, 1, -1)
        if magnitudes is not None:  # a zero needs some size to get to the other side
            flips *= param.xp.where((magnitudes == 0) & (flips < 0), _LEAST, magnitudes)
        param.xp.multiply(signs, flips, out=weights)
        apply_bounds(param)


def _quantizer(layer: Link | None) -> Quantizer | None:
    return getattr(getattr(layer, "precision", None), "weight", None)


def _is_on(layer: Link | None) -> bool:
    return getattr(layer, "quantize_weight", True) and active(_quantizer(layer)) is _quantizer(layer)


def _split(weights: Array, layer: Any) -> tuple[Array, Array]:
    """Return the signs that the layer gives its weights, and the magnitudes if its output depends on them."""
    quantizer = _quantizer(layer)
    if quantizer is None or weights.ndim < 2:
        centered = weights - layer.weight_center if hasattr(layer, "weight_center") else weights
        return binarize(centered, 0, False, -1, 1), None
    if slots.is_elementwise(quantizer) and hasattr(quantizer, "zero"):  # a sign or a step: one pass less
        return binarize(weights, 0, quantizer.zero != 1, -1, 1), None
    if hasattr(layer, "weight_layout"):  # its outputs are not on axis 0
        layout = layer.weight_layout()
        signs, magnitudes = _split_filters(layout.to_filters(weights), quantizer)
        return layout.to_stored(signs), None if magnitudes is None else layout.to_stored(magnitudes)
    return _split_filters(weights, quantizer)


def _split_filters(weights: Array, quantizer: Quantizer) -> tuple[Array, Array]:
    with using_config("train", False):  # nothing is drawn or set from data
        values = slots.rounded(quantizer, weights, 1)
        signs = binarize(values, 0, True, -1, 1)
        if slots.is_elementwise(quantizer):
            return signs, None
        signs_suffice = (slots.rounded(quantizer, signs, 1) == values).all()
    return signs, abs(weights) * ~signs_suffice + signs_suffice
