"""How fast binary weights change."""

import numpy as np

from minilow import cuda, serializers
from minilow.core import reporter
from minilow.core.serializer import Serializer
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.kernels.ops.binarizers import binarize
from minilow.training.extensions.base import WRITER
from minilow.training.extensions.plot import PlotReport
from minilow.training.intervals import Period, Training, Trigger


class FlipRatio:
    """Reports, for each binary layer, the share of its weights whose sign changed since the last call.

    The key is the layer's name and '/flip_ratio', as in 'main/predictor/l1/flip_ratio'. It is called at every
    iteration by default, so a log holds the mean share per step. Zero counts as positive. A layer with a lazy
    shape is first reported at the second call. A model with no binary weight is refused.

    Args:
        filename: The plot in the trainer's folder, which needs the 'plot' extra; None for no plot.
        plot_trigger: When a point is added to the plot.
    """

    priority = WRITER

    def __init__(
        self, filename: str | None = "flip_ratio.png", plot_trigger: Period | Trigger = (1, "epoch")
    ) -> None:
        self._plot = None if filename is None else PlotReport([], trigger=plot_trigger, filename=filename)
        self._signs: dict[str, Array] = {}

    def initialize(self, trainer: Training) -> None:
        layers = _binary_layers(trainer)
        if not layers:
            raise ValueError("FlipRatio needs a model with binary weights, and this one has none")
        self._signs = {**_signs(layers), **self._signs}  # a snapshot's come first

    def __call__(self, trainer: Training) -> None:
        before = self._signs
        self._signs = _signs(_binary_layers(trainer))
        for key, now in self._signs.items():
            if key in before:
                old = cuda.to_device(cuda.device_of(now), before[key])
                reporter.report({key: cuda.get_array_module(now).count_nonzero(now != old) / now.size})
        if self._plot is not None:
            self._plot._follow(self._signs)
            self._plot(trainer)

    def serialize(self, serializer: Serializer) -> None:
        # One entry of bits, because the layers are not known before training starts.
        bits = np.concatenate([np.zeros(0, bool), *cuda.to_cpu(list(self._signs.values()))])
        sizes = {key: signs.size for key, signs in self._signs.items()}
        sizes = serializers.serialize_json(serializer, "sizes", sizes, _are_sizes)
        packed = serializer(
            "signs", np.packbits(bits) if serializers.is_saving(serializer) else None, shape=(None,)
        )
        if serializers.is_loading(serializer) and packed is not None:
            if len(packed) != (needed := -(-sum(sizes.values()) // 8)):
                raise ValueError(f"signs must have {needed} bytes, got {len(packed)}")
            parts = np.split(np.unpackbits(packed).astype(bool), np.cumsum(list(sizes.values()), dtype=int))
            self._signs = dict(zip(sizes, parts))
        if self._plot is not None:
            self._plot.serialize(serializer["plot"])

    def _check_loaded(self, trainer: Training) -> None:
        for key, signs in _signs(_binary_layers(trainer)).items():
            if key in self._signs and self._signs[key].size != signs.size:
                raise ValueError(f"{key} must have {signs.size} signs, got {self._signs[key].size}")


def _are_sizes(sizes: object) -> bool:
    return isinstance(sizes, dict) and all(isinstance(n, int) and n >= 0 for n in sizes.values())


def _binary_layers(trainer: Training) -> dict[str, list[Parameter]]:
    layers: dict[str, list[Parameter]] = {}
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        for path, param in optimizer.target.namedparams():
            if param.is_binary_weight:
                layers.setdefault(f"{name}{path.rpartition('/')[0]}/flip_ratio", []).append(param)
    return layers


def _signs(layers: dict[str, list[Parameter]]) -> dict[str, Array]:
    return {
        key: params[0].xp.concatenate([binarize(param.array, 0, False, 0, 1).ravel() > 0 for param in params])
        for key, params in layers.items()
        if all(param.array is not None for param in params)
    }
