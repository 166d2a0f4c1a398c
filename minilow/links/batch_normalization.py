"""Batch normalisation with a trained scale and shift, and running statistics for evaluation."""

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda, initializers
from minilow.core.configuration import config
from minilow.core.link import Link
from minilow.core.serializer import Serializer, is_loading
from minilow.core.variable import InitialValue, Parameter, Variable, as_variable
from minilow.cuda import Array
from minilow.functions.batch_normalization import batch_normalization, feature_axes, fixed_batch_normalization
from minilow.utils.arguments import Ints, count, floating, real, shape_of
from minilow.utils.arrays import widen


class BatchNormalization(Link):
    """Normalises by the batch's statistics in training, and by `avg_mean` and `avg_var` in evaluation.

    See `F.batch_normalization`. A batch with one value for each channel is treated as in evaluation, which
    changes nothing. With a float16 `dtype`, the averages are float32.

    Args:
        size: The shape of gamma and beta, usually the number of channels. None takes it from the first input.
        decay: The weight of the old value in the running averages.
        use_gamma, use_beta: False leaves that parameter out, fixing it at 1 or 0.
        axis: The axes that the statistics run over. The default is all but those of `size`, after axis 0.
    """

    avg_mean: Array
    avg_var: Array

    def __init__(
        self,
        size: Ints | None = None,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: DTypeLike | None = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: InitialValue = None,
        initial_beta: InitialValue = None,
        axis: Ints | None = None,
        initial_avg_mean: InitialValue = None,
        initial_avg_var: InitialValue = None,
    ) -> None:
        self.decay = real("decay", decay, 0, 1)
        self.eps = real("eps", eps, 0)
        self.axis = axis
        self._dtype = np.dtype(initializers.Zero(dtype).dtype or np.float32)
        self.gamma = self._parameter(initial_gamma, 1) if use_gamma else None
        self.beta = self._parameter(initial_beta, 0) if use_beta else None
        self._initial_averages = {"avg_mean": (initial_avg_mean, 0), "avg_var": (initial_avg_var, 1)}
        for name in self._initial_averages:
            self.add_persistent(name, None)
        self.N = 0
        self.register_persistent("N")
        if size is not None:
            self._create(shape_of("size", size))

    def _parameter(self, initial: InitialValue, default: int) -> Parameter:
        initial = default if initial is None else initial
        parameter = Parameter(initial if callable(initial) else initializers.Constant(initial))
        parameter.default_dtype = self._dtype
        return parameter

    def _has_lazy_parameter(self) -> bool:
        gamma = self.gamma
        beta = self.beta
        return (gamma is not None and gamma.array is None) or (beta is not None and beta.array is None)

    def _create(self, shape: tuple[int, ...]) -> None:
        for parameter in self.params():
            if parameter.array is None:
                parameter.initialize(shape)
        for name, (initial, default) in self._initial_averages.items():
            if getattr(self, name) is None:
                average = self._parameter(initial, default)
                average.default_dtype = np.promote_types(self._dtype, np.float32)
                average.initialize(shape)
                setattr(self, name, cuda.to_device(self.device, widen(average.array)))

    def forward(self, x: Variable | Array, *, finetune: bool = False) -> Variable:
        """With `finetune`, the averages become plain means over the batches since `start_finetuning`."""
        x = as_variable(x)
        if self.avg_mean is None or self.avg_var is None or self._has_lazy_parameter():
            if x.ndim < 2:
                raise ValueError(f"x must have shape (batch, C, ...), got {x.shape}")
            self._create(tuple(x.shape[i] for i in feature_axes(x.ndim, 1, self.axis)))
        gamma = self.xp.ones_like(self.avg_mean) if self.gamma is None else self.gamma
        beta = self.xp.zeros_like(self.avg_mean) if self.beta is None else self.beta
        if not config.train or x.size == self.avg_mean.size:
            return fixed_batch_normalization(x, gamma, beta, self.avg_mean, self.avg_var, self.eps, self.axis)
        decay = self.decay
        if finetune:
            self.N += 1
            decay = 1 - 1 / self.N
        averages = {"running_mean": self.avg_mean, "running_var": self.avg_var}
        return batch_normalization(x, gamma, beta, eps=self.eps, decay=decay, axis=self.axis, **averages)

    def start_finetuning(self) -> None:
        """Restart the count of batches behind `finetune=True`."""
        self.N = 0

    def serialize(self, serializer: Serializer) -> None:
        super().serialize(serializer)
        if not is_loading(serializer):
            return
        count("N", self.N)
        averages = {name: x for name in self._initial_averages if (x := getattr(self, name)) is not None}
        for name, average in averages.items():
            floating(**{name: average})
            setattr(self, name, widen(average))
        params = [x for x in (self.gamma, self.beta) if x is not None and x.array is not None]
        shapes = [x.shape for x in (*params, *averages.values())]
        if len(set(shapes)) > 1:
            raise ValueError(f"gamma, beta, avg_mean and avg_var must have one shape, got {shapes}")
        if self.avg_var is not None and ((var := cuda.to_cpu(self.avg_var)) < 0).any():
            raise ValueError(f"avg_var must not be negative, got {var.min()}")

    def _settings(self) -> dict[str, object]:
        shape = None if self.avg_mean is None else self.avg_mean.shape
        return {
            "size": shape[0] if shape and len(shape) == 1 else shape,
            "decay": self.decay,
            "eps": self.eps,
        }
