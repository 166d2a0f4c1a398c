"""A trained table of vectors."""

import dataclasses
from collections.abc import Iterable

from minilow.core.variable import InitialValue, Parameter, Variable
from minilow.cuda import Array
from minilow.functions.embedding import embed_id
from minilow.initializers import Normal
from minilow.links.quantized import QuantizedLink
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import integer


class EmbedID(QuantizedLink):
    """Maps integer ids, from 0 to in_size − 1, to the rows of `W` (in_size, out_size). See `F.embed_id`.

    Args:
        initialW: An initializer, array or number. The default is a standard Gaussian.
        ignore_label: The id that gives zeros.
        precision: Its `weight` quantiser rounds the table. `set_precision` passes embeddings over, and
            `minilow.quantize` gives them 8 bits. A dense layer that shares `W` and `weight_quantizer` freezes
            with the same copy.
    """

    multiplies = False
    _switches = ("quantize_weight",)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        initialW: InitialValue = None,
        ignore_label: int | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        shape = integer("in_size", in_size, 1), integer("out_size", out_size, 1)
        self.ignore_label = None if ignore_label is None else integer("ignore_label", ignore_label)
        self.W = Parameter(Normal(1.0) if initialW is None else initialW, shape)
        self.precision = precision

    def _weights(self) -> Iterable[Parameter]:
        return (self.W,)

    def forward(self, x: Variable | Array) -> Variable:
        precision = self.precision
        if precision and not self.quantize_weight:
            precision = dataclasses.replace(precision, weight=None)
        return embed_id(x, self.W, self.ignore_label, precision=precision)

    def _settings(self) -> dict[str, object]:
        sizes = {"in_size": self.W.shape[0], "out_size": self.W.shape[1]}
        return sizes | {"ignore_label": self.ignore_label, **self._precision_setting()}
