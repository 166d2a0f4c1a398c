"""Loss scaling, which keeps small gradients from underflowing in narrow formats."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from minilow.core.serializer import Serializer
from minilow.core.variable import Parameter
from minilow.serializers import serialize_count
from minilow.utils.arguments import real

_LARGEST = 2.0**15  # the largest power of two in float16


class LossScaler:
    """A fixed scale, none, or with `interval` a power of two that follows the overflows."""

    def __init__(self, scale: float | None = None, interval: int | None = None) -> None:
        self.scale = scale
        self._interval = interval
        self._overflowed = False
        self._good_steps = 0

    def backward(self, run: Callable[[], None]) -> None:
        """Run a `backward_pass` at this `scale`."""
        if self._interval is None:
            run()
        else:
            with np.errstate(over="ignore", invalid="ignore"):  # overflow is how the scale is found
                run()

    def accepts(self, params: list[Parameter]) -> bool:
        """Return whether to take this step, and adapt the scale. If dynamic, it reads one scalar."""
        if self._interval is None or self.scale is None:
            return True
        finite = True
        for param in params:
            finite = param.xp.isfinite(param.grad).all() & finite
        if not bool(finite):
            self.scale = max(self.scale / 2, 1.0)
            self._overflowed = True
            self._good_steps = 0
            return False
        self._good_steps += 1
        if not self._overflowed or self._good_steps >= self._interval:
            self.scale = min(self.scale * 2, _LARGEST)
            self._good_steps = 0
        return True

    def serialize(self, serializer: Serializer) -> None:
        if self._interval is not None:
            self.scale = real("scale", serializer("scale", self.scale), 1, _LARGEST)
            self._overflowed = bool(serializer("overflowed", self._overflowed))
            self._good_steps = serialize_count(serializer, "good_steps", self._good_steps)


@contextlib.contextmanager
def unscaled(params: Iterable[Parameter]) -> Iterator[None]:
    """Divide out the factor that `backward(loss_scale=)` left in the gradients, without underflow."""
    with contextlib.ExitStack() as stack:
        for param in params:
            if param.grad_loss_scale is not None and param.grad is not None:
                if param.dtype == np.float16:
                    stack.enter_context(param.update_rule._in_float32(param))
                param.grad /= param.grad_loss_scale
                param.grad_loss_scale = None
        yield
