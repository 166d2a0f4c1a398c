"""SGD, momentum, RMSprop and Adam. State and arithmetic are float32 for a float16 parameter."""

import math

from minilow.core.serializer import Serializer, is_loading
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.kernels.ops.updates import adam
from minilow.optimizers.optimizer import GradientMethod
from minilow.optimizers.update_rule import UpdateRule
from minilow.utils.arguments import choice, real
from minilow.utils.arrays import widen


class SGDRule(UpdateRule):
    def update_core(self, param: Parameter) -> None:
        param.array -= self.hyperparam.lr * widen(param.grad)


class SGD(GradientMethod):
    """Gradient descent: p -= lr·g."""

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr=lr)

    def create_update_rule(self) -> UpdateRule:
        return SGDRule(self.hyperparam)


class MomentumSGDRule(UpdateRule):
    def init_state(self, param: Parameter) -> None:
        self._array("v", param)

    def update_core(self, param: Parameter) -> None:
        v = self._array("v", param)
        v *= self.hyperparam.momentum
        v -= self.hyperparam.lr * widen(param.grad)
        param.array += v


class MomentumSGD(GradientMethod):
    """Gradient descent with momentum: v = momentum·v − lr·g, from v = 0; then p += v."""

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr=lr, momentum=momentum)

    def create_update_rule(self) -> UpdateRule:
        return MomentumSGDRule(self.hyperparam)


class RMSpropRule(UpdateRule):
    def init_state(self, param: Parameter) -> None:
        self._array("ms", param)

    def update_core(self, param: Parameter) -> None:
        hp = self.hyperparam
        g = widen(param.grad)
        ms = self._array("ms", param)
        ms *= hp.alpha
        ms += (1 - hp.alpha) * g * g
        root = param.xp.sqrt(ms + hp.eps) if hp.eps_inside_sqrt else param.xp.sqrt(ms) + hp.eps
        param.array -= hp.lr * g / root

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        _check_squares(serializer, "RMSprop's ms", self.state.get("ms"))


class RMSprop(GradientMethod):
    """RMSprop (Tieleman and Hinton 2012): ms = alpha·ms + (1 − alpha)·g², from 0; p -= lr·g / (√ms + eps).

    With `eps_inside_sqrt` the divisor is √(ms + eps). With eps = 0, a gradient that has always been 0 gives
    NaN.
    """

    def __init__(
        self, lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-8, eps_inside_sqrt: bool = False
    ) -> None:
        super().__init__()
        self.hyperparam.eps_inside_sqrt = bool(choice("eps_inside_sqrt", eps_inside_sqrt, (False, True)))
        self.hyperparam._declare({"lr": lr, "alpha": real("alpha", alpha, 0, 1), "eps": eps}, closed=True)

    def create_update_rule(self) -> UpdateRule:
        return RMSpropRule(self.hyperparam)


class AdamRule(UpdateRule):
    _applies_bounds = True

    def init_state(self, param: Parameter) -> None:
        self._array("m", param)
        self._array("v", param)

    def update_core(self, param: Parameter) -> None:
        hp = self.hyperparam._values()
        beta1 = hp["beta1"]
        beta2 = hp["beta2"]
        eta = hp["eta"]
        adam(
            param.array,
            param.grad,
            self._array("m", param),
            self._array("v", param),
            step_size=eta * _alpha_t(hp["alpha"], beta1, beta2, self.t),
            beta1=beta1,
            beta2=beta2,
            eps=hp["eps"],
            decay=eta * hp["weight_decay_rate"],
            bounds=param.bounds,
        )

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        _check_squares(serializer, "Adam's v", self.state.get("v"))


class Adam(GradientMethod):
    """Adam (Kingma and Ba 2015), in one fused pass. At a parameter's t-th update, from m = v = 0:

        m += (1 − beta1)(g − m)        v += (1 − beta2)(g² − v)
        alpha_t = alpha·√(1 − beta2ᵗ) / (1 − beta1ᵗ)
        p -= eta·(alpha_t·m / (√v + eps) + weight_decay_rate·p)

    AMSGrad and AdaBound (`amsgrad`, `adabound`, `final_lr`, `gamma`) are not supported, and raise.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
        amsgrad: bool = False,
        adabound: bool = False,
        final_lr: float = 0.1,
        gamma: float = 1e-3,
    ) -> None:
        if amsgrad or adabound or (final_lr, gamma) != (0.1, 1e-3):
            raise ValueError("amsgrad, adabound, final_lr and gamma are not supported: leave them out")
        super().__init__(
            alpha=alpha, beta1=beta1, beta2=beta2, eps=eps, eta=eta, weight_decay_rate=weight_decay_rate
        )

    @property
    def alpha_t(self) -> float:
        """The bias-corrected step size of the last update, or before any, of the first."""
        return _alpha_t(self.alpha, self.beta1, self.beta2, max(self.t, 1))

    @property
    def lr(self) -> float:
        """Another name for `alpha_t`. To change the step size, set `alpha`."""
        return self.alpha_t

    @lr.setter
    def lr(self, value: float) -> None:
        raise AttributeError("Adam's lr follows from the step count: set alpha instead")

    def create_update_rule(self) -> UpdateRule:
        return AdamRule(self.hyperparam)


class AdamW(Adam):
    """Adam under the name of its decoupled weight decay (Loshchilov and Hutter 2019).

    Each step takes eta·weight_decay_rate·p off p, whatever alpha is. The default rate is 0.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, weight_decay_rate)


def _check_squares(serializer: Serializer, name: str, squares: Array) -> None:
    if is_loading(serializer) and squares is not None and (squares < 0).any():
        raise ValueError(f"{name} must not be negative, got {squares.min()}")


def _alpha_t(alpha: float, beta1: float, beta2: float, t: int) -> float:
    return alpha * math.sqrt(1 - beta2**t) / (1 - beta1**t)
