"""Integers under a step that is trained or calibrated."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core.configuration import config
from minilow.core.function import Arrays
from minilow.core.link import Link, SharedFlag
from minilow.core.serializer import Serializer
from minilow.core.variable import Parameter
from minilow.cuda import Array, get_array_module
from minilow.kernels import IntMatrix
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import rounding
from minilow.kernels.ops.fused_norm import Normalized
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import (
    Backward,
    KnownShape,
    Quantized,
    Quantizer,
    TrainedQuantizer,
    may_encode,
    value_of,
)
from minilow.quantizers.fitting import (
    GREATEST_STEP,
    KEPT_SHARE,
    LEAST_STEP,
    Fit,
    Sample,
    sample_of,
    weights_to_fit,
)
from minilow.quantizers.levels import MAX_BITS, has_codes, span_of
from minilow.utils.arguments import choice, floating, integer, require

_MOST_RHO = 200  # takes any exponent to the greatest step
_CALLS_PER_WAIT = 32  # between two looks at a guessed sign on a GPU


class LearnedInteger(TrainedQuantizer, name="LearnedInteger"):
    """Integers under a learned step s, after LSQ (Esser et al. 2020). With v = x/s + z:

        y = s·(clamp(round(v), lo, hi) − z)

                  lo ≤ v ≤ hi      outside
        ∂y/∂x     1                0
        ∂y/∂s     round(v) − v     the bound that was hit, minus z

    Ties go to even, 0 is exact, and NaN stays NaN. `bits` includes the sign: [lo, hi] is [−2^(bits − 1),
    2^(bits − 1) − 1] or [0, 2^bits − 1]. Up to 8 bits, products run on the integer kernels.

    The first training batch starts s and z by least squared error, unless it is not finite or would be all
    zeros under any step; or `minilow.calibrate` does. Evaluation changes neither. If they have not started by
    then, a layer's weights start from themselves, and other inputs raise a RuntimeError. Weights that are
    all zeros start as if they reached ±√(3/fan-in).

    s is 2^exponent·exp(rho), where `rho` is the one parameter and starts near 0. So s stays positive, an
    update changes it by the same factor at every width, and weight decay draws it only to about its start.

    Args:
        scaling: One step for the 'tensor', or for weights one for each slice along axis 0 ('channel').
        signed: None follows the data. It starts unsigned if nothing was negative, and becomes signed for good
            once training meets a value below −s/2. s then starts again, unless it was assigned or is held.
        narrow: Raises a signed lo by one, which makes the range symmetric.
        asymmetric: Gives each step an integer z from lo to hi, which is not trained. Otherwise z is 0.
        power_of_two: Rounds log₂ s to a whole number. Its gradient passes straight through.
        rounds_first: Takes round(x/s) + z for round(v), as ONNX's QuantizeLinear does. They differ at ties.

    Attributes:
        zero_point: z as int32, with one value or one per channel; None unless `asymmetric`.
        has_step: Whether s has been set, from data or through `step`.
        initialized: Whether data have decided all that was left to them. Without `has_step`, `calibrate` saw
            only zeros, and s stands in until training starts it. All of these are saved.
    """

    granularity = "element"
    group = None  # a step serves whole rows
    starts_in_evaluation = False  # true for weights, whose values need no batch
    has_step, initialized, unsigned = SharedFlag(), SharedFlag(), SharedFlag()
    _step_is_assigned = False
    _least_seen: Array = None  # on a GPU, since the sign was last checked
    _unchecked_calls = 0
    _last_steps: tuple[object, Array] = None, None  # on the CPU: all that decided them, and the steps
    _stored = ("bits", "scaling", "narrow", "asymmetric", "power_of_two")

    def __init__(
        self,
        bits: int,
        scaling: str = "tensor",
        *,
        signed: bool | None = None,
        narrow: bool = False,
        asymmetric: bool = False,
        power_of_two: bool = False,
        rounds_first: bool = False,
    ) -> None:
        self._signed = None if choice("signed", signed, (None, False, True)) is None else bool(signed)
        self.bits = integer("bits", bits, 1 if self._signed is False else 2, MAX_BITS)
        self.scaling: Any = choice("scaling", scaling, ("tensor", "channel"))
        self.narrow = bool(choice("narrow", narrow, (False, True)))
        self.asymmetric = bool(choice("asymmetric", asymmetric, (False, True)))
        self.power_of_two = bool(choice("power_of_two", power_of_two, (False, True)))
        self.rounds_first = bool(choice("rounds_first", rounds_first, (False, True))) and self.asymmetric
        self.rho = Parameter(0.0, (None,) if scaling == "channel" else (1,))
        self.exponent: Array = None
        self.zero_point: Array = None
        self._restart()
        for name in ("exponent", "has_step", "initialized", "unsigned", *["zero_point"] * self.asymmetric):
            self.register_persistent(name)
        if scaling == "channel":
            self.granularity = "channel"

    def _restart(self) -> None:
        self.has_step, self.initialized, self.unsigned = False, False, self._signed is False
        self._step_is_assigned = False
        if self.rho.array is not None:
            self._store(np.ones(len(self.rho)), np.zeros(len(self.rho)))

    def _check_source(self, link: Link) -> None:
        for name in ("bits", "scaling", "narrow", "asymmetric", "power_of_two"):
            if getattr(link, name, None) != getattr(self, name):
                raise ValueError(f"link must have quantisers of the same formats, got {link!r} for {self!r}")

    def _persistent_shape(self, name: str) -> tuple[int | None, ...] | None:
        return self.rho.known_shape

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        if self.unsigned == self._signed:
            raise ValueError(f"the saved quantiser must have signed={self._signed}, got {not self.unsigned}")

    def _settings(self) -> dict[str, Any]:
        names = "narrow", "asymmetric", "power_of_two", "rounds_first"
        flags = {name: True for name in names if getattr(self, name)}
        return {"bits": self.bits, "scaling": self.scaling, "signed": self.signed} | flags

    @property
    def signed(self) -> bool | None:
        """Whether there are negative levels. While this is None, and so undecided, there are."""
        return not self.unsigned if self.initialized else self._signed

    @property
    def span(self) -> tuple[int, int]:
        """(lo, hi)."""
        return span_of(self.bits, not self.unsigned, self.narrow)

    @property
    def step(self) -> Array:
        """A float32 copy of s, 0-d or with one value per channel; None until there is one.

        Setting it, to a positive number or to one per channel, keeps the first batch from doing so.
        """
        if not self.has_step:
            return None
        with cuda.using_device(self.device):
            return self._steps().reshape(() if self.scaling == "tensor" else -1).copy()

    @step.setter
    def step(self, value: Any) -> None:
        steps = cuda.to_cpu(value) if cuda.is_array(value) else np.asarray(value)
        if steps.dtype.kind not in "fiu":
            raise TypeError(f"step must be a number or an array of them, got {value!r}")
        count = steps.size if self.rho.array is None or self._shape_is_open() else len(self.rho)
        if not steps.size or steps.size not in (1, count) or steps.size != max(steps.shape, default=1):
            wanted = "one value" if self.scaling == "tensor" else "one value, or one per channel"
            raise ValueError(f"step must have {wanted} ({count}), got shape {steps.shape}")
        steps = steps.astype(np.float64).ravel()
        if not ((steps >= LEAST_STEP) & (steps <= GREATEST_STEP)).all():
            raise ValueError(f"step must be positive, from 2**-126 to 2**127, got {value!r}")
        self._store(np.broadcast_to(steps, count))
        self.has_step = self._step_is_assigned = True

    def _shape_is_open(self) -> bool:
        """Return whether one step stands for channels that have not been seen yet."""
        return self.scaling == "channel" and len(self.rho) == 1 and not self.initialized

    def _store(self, steps: np.ndarray, zeros: np.ndarray | None = None) -> None:
        """Take host arrays. A `rho` within ±½ has the digits to give back any float32 step exactly."""
        steps = steps.astype(np.float32).astype(np.float64)
        exponent = np.rint(np.log2(steps)).astype(np.int32)
        if self.rho.array is None or self.rho.shape != steps.shape:
            self.rho.array = None
            self.rho.initialize(steps.shape)
            self.exponent, self.zero_point = None, None
        cuda.assign(self.rho.array, np.log(np.ldexp(steps, -exponent)).astype(self.rho.dtype))
        self._assign("exponent", exponent)
        if self.asymmetric and (zeros is not None or self.zero_point is None):
            self._assign("zero_point", np.zeros_like(exponent) if zeros is None else zeros.astype(np.int32))

    def _assign(self, name: str, values: np.ndarray) -> None:
        if getattr(self, name) is None:
            setattr(self, name, cuda.to_device(self.device, values))
        else:
            cuda.assign(getattr(self, name), values)  # in place, as `copy("share")` expects

    def _steps(self) -> Array:
        """Return s as a vector, which must not be changed."""
        rho = self.rho.array
        if type(rho) is not np.ndarray:
            return _steps_of(rho, self.exponent, self.power_of_two)
        source = rho.tobytes(), self.exponent.tobytes(), self.power_of_two  # a direct write shows in these
        known, steps = self._last_steps
        if source != known:
            steps = _steps_of(rho, self.exponent, self.power_of_two)
            steps.setflags(write=False)
            vars(self)["_last_steps"] = source, steps
        return steps

    def shape_parameters(self, x: Array) -> None:
        """Give each channel of `x` a step, or check that it has one."""
        if self.scaling == "tensor":
            return
        rho = self.rho.array
        if rho is not None and x.shape[:1] == rho.shape:
            return
        if x.ndim and len(x) and (self.rho.array is None or (len(x) > 1 and self._shape_is_open())):
            self._store(np.full(len(x), cuda.to_cpu(self._steps())[0] if self.has_step else 1))
        if self.rho.array is None or x.shape[:1] != self.rho.shape:
            channels = "channels" if self.rho.array is None else len(self.rho)
            raise ValueError(f"x must have shape ({channels}, ...), a slice for each step, got {x.shape}")

    def _fill_slot(self, slot: str, shapes: Iterable[KnownShape]) -> None:
        if slot.startswith("grad_"):  # all the layers would share the step, and none would train or save it
            raise ValueError(f"a layer's {slot} cannot learn a step, got {self!r}: use Q.Integer or Q.Fixed")
        if self.scaling == "channel" and slot != "weight":
            raise ValueError(
                f"the {slot} must have scaling='tensor', since its axis 0 is the batch; got {self!r}"
            )
        self.starts_in_evaluation = slot == "weight"
        for shape in shapes:
            if shape and shape[0]:
                self.shape_parameters(np.broadcast_to(False, [n or 1 for n in shape]))

    def _may_start(self) -> bool:
        return config.train or self.starts_in_evaluation

    def _awaits_data(self) -> bool:
        """A step that zeros left open waits for training."""
        if self.initialized:
            return config.train and not self.has_step
        return self._may_start()

    def prepare_parameters(self, x: Array) -> None:
        self._start_once(x)
        self._follow_sign(x)

    def _follow_sign(self, x: Array) -> None:
        is_guessed = self._signed is None and self.unsigned
        if not (is_guessed and config.train and x.size):
            return
        least = x.min()
        if cuda.on_gpu(x):
            least = self._least_now_and_then(least)
        if not least < 0 or not least < -float(self._steps().min()) / 2:  # or it rounds to 0 anyway
            return
        if not float(abs(x).max()) < GREATEST_STEP:
            return
        keeps_step = self._step_is_assigned or not self.rho.update_enabled
        sample = sample_of(x, self.scaling == "channel")
        self.start(*self.choose(sample, None if keeps_step else "mse", signed=True))

    def _least_now_and_then(self, least: Array) -> float:
        """Gather the least values on the GPU, and read them seldom, since that waits for it."""
        if self._least_seen is not None and cuda.device_of(self._least_seen) == cuda.device_of(least):
            least = get_array_module(least).minimum(least, self._least_seen)
        self._least_seen, self._unchecked_calls = least, self._unchecked_calls + 1
        if self._unchecked_calls < _CALLS_PER_WAIT:
            return 0
        self._least_seen, self._unchecked_calls = None, 0
        return float(least)

    def _start_once(self, x: Array) -> None:
        self.shape_parameters(x)
        if self.initialized and self.has_step:
            return
        can_evaluate = self.initialized or self.has_step
        if not x.size or (can_evaluate and not self._awaits_data()):
            return
        floating(x=x)
        x = weights_to_fit(x) if self.starts_in_evaluation else x
        peak = float(abs(x).max())
        if peak and not self._may_start():  # zeros are right under any step
            raise RuntimeError(
                f"{self!r} has no step yet, and evaluation does not set one: call minilow.calibrate(model, "
                "batches), train the model, load its trained weights, or set `step`"
            )
        if 0 < peak < GREATEST_STEP and (self.asymmetric or not self.unsigned or x.max() > 0):
            sample = sample_of(x, self.scaling == "channel")
            self.start(*self.choose(sample, None if self.has_step else "mse"))

    def choose(
        self, sample: Sample, method: str | None, signed: bool = False
    ) -> tuple[bool, np.ndarray, np.ndarray]:
        """Return the arguments of `start` for a sample, by a method of `calibrate`. With None, s stays.

        `signed` settles an open sign, whatever the sample holds.
        """
        guess = not signed and bool(sample.values.min() >= 0)
        unsigned = guess if self._signed is None else not self._signed
        span, share = (
            span_of(self.bits, not unsigned, self.narrow),
            KEPT_SHARE if method == "percentile" else 1,
        )
        fit = Fit(sample, span, self.asymmetric, self.power_of_two, share)
        if method == "mse":
            fit.minimize_error()
        elif method is None:
            fit.step = cuda.to_cpu(self._steps())
            if self.asymmetric:
                fit.choose_zero()
        return unsigned, fit.step, fit.zero

    def start(self, unsigned: bool, steps: np.ndarray, zeros: np.ndarray) -> None:
        """Settle the sign, s and z."""
        self._store(steps, zeros)
        self.unsigned, self.has_step, self.initialized = unsigned, True, True

    def fit(self, W: np.ndarray, costs: np.ndarray) -> None:
        """Start a step for each row of the host array W. `costs`, of its shape, weighs each squared error."""
        self.start(*self.choose(Sample(W, costs), "mse"))

    def start_without_data(self, reach: float) -> None:
        """Let evaluation hold ±`reach`. The first training batch still starts the sign, s and z."""
        high = self.span[1]
        count = 1 if self.rho.array is None else len(self.rho)
        step = np.clip(reach / high, LEAST_STEP, GREATEST_STEP)
        self._store(np.full(count, np.exp2(np.ceil(np.log2(step))) if self.power_of_two else step))
        self.initialized = True

    def _ready(self, x: Array) -> Array:
        """Return x as the kernels take it, which add z first."""
        self._start_once(x)  # for a direct call
        return rounding.to_multiples(x, self._steps()) if self.rounds_first else x

    def quantize(self, x: Array) -> Array:
        return rounding.to_values(self._ready(x), Levels(*self.span), self._steps(), self.zero_point)

    def encode(self, x: Array) -> IntMatrix | None:
        if not (has_codes(self.bits, x) and may_encode(self)):
            return None
        return rounding.to_codes(self._ready(x), Levels(*self.span), self._steps(), self.zero_point)

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        return value_of(self, x, axis), self._backward(x, overwrite=axis is not None)

    def _backward(self, x: Array, overwrite: bool = False) -> Backward:
        self.shape_parameters(x)
        levels, steps, zeros = Levels(*self.span), self._steps(), self.zero_point
        return lambda g: self._with_rho(*rounding.gradients(x, g, levels, steps, zeros, overwrite), steps)

    def _with_rho(self, gx: Array, of_steps: Array, steps: Array) -> Arrays:
        """Return gx and the parameters' gradients, given that of the steps."""
        of_rho = (of_steps * steps).astype(self.rho.dtype)
        return gx, *[of_rho if p is self.rho else None for p in self.params()]  # a subclass may have more

    def _takes_normalized(self, x: Normalized) -> bool:
        sign_is_safe = self._signed is not None or not self.unsigned or x.limits[0] >= 0
        is_settled = self.initialized and self.has_step and sign_is_safe
        return is_settled and self.scaling == "tensor" and self.bits <= 8 and not self.rounds_first

    def _encode_normalized(self, x: Normalized) -> Quantized | None:
        span, steps, zeros = self.span, self._steps(), self.zero_point
        if (codes := x.to_codes(span, steps, zeros)) is None:
            return None
        return Quantized(codes, lambda g: self._with_rho(*x.rounding_gradients(g, span, steps, zeros), steps))

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        steps = tuple(self._steps().tolist())
        zeros = tuple(self.zero_point.tolist()) if self.asymmetric else ()
        format = NumberFormat("integers", self.bits, *self.span, block=self.scaling, steps=steps, zeros=zeros)
        return format._replace(zero_point="after") if self.rounds_first else format

    def _describe(self) -> dict[str, Any]:
        format = self._number_format(np.float32)
        settings = {
            "bits": self.bits,
            "scaling": self.scaling,
            "narrow": self.narrow,
            "signed": not self.unsigned,
        }
        if self.rounds_first:
            settings["rounds_first"] = True
        return settings | {"step": list(format.steps), "zero": list(format.zeros) or None}

    @classmethod
    def _rebuild(
        cls,
        bits: int,
        scaling: str,
        narrow: bool,
        signed: bool,
        step: Any,
        zero: list[int] | None,
        rounds_first: bool = False,
    ) -> Quantizer:
        signed = choice("signed", signed, (False, True))
        quantizer = cls(
            bits,
            scaling,
            signed=signed,
            narrow=narrow,
            asymmetric=zero is not None,
            rounds_first=rounds_first,
        )
        quantizer.step, quantizer.initialized = step, True
        if zero is not None:
            require(
                len(zero) == len(quantizer.zero_point),
                f"zero must have a value for each step, got {len(zero)}",
            )
            quantizer.zero_point[...] = [integer("zero", value, *quantizer.span) for value in zero]
        return quantizer


def _steps_of(rho: Array, exponent: Array, power_of_two: bool) -> Array:
    """Return 2^exponent·exp(rho) as float32. Going through float64 gives every device the same bits."""
    if type(rho) is np.ndarray and rho.size == 1 and not power_of_two and abs(exponent.item()) <= 128:
        # Python's floats are float64 too, and far quicker for one value.
        step = math.ldexp(math.exp(min(rho.item(), _MOST_RHO)), exponent.item())
        return np.array([min(max(step, LEAST_STEP), GREATEST_STEP)], np.float32)
    xp = get_array_module(rho)
    rho = xp.minimum(rho.astype(np.float64), _MOST_RHO)
    factors = xp.exp2(xp.rint(rho / math.log(2))) if power_of_two else xp.exp(rho)
    steps = xp.ldexp(factors, exponent)
    return xp.minimum(xp.maximum(steps, LEAST_STEP), GREATEST_STEP).astype(np.float32)


def learned_in(model: Link) -> list[LearnedInteger]:
    """Return the quantisers with a learned step in and below `model`."""
    return [link for link in model.links() if isinstance(link, LearnedInteger)]


def let_start(model: Link) -> None:
    """Let the missing steps of a throwaway model start from the next batch, even in evaluation."""
    for quantizer in learned_in(model):
        quantizer.starts_in_evaluation |= not (quantizer.has_step or quantizer.initialized)
