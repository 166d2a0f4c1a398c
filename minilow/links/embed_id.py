"""A trained table of vectors."""

from minilow.core.link import Link
from minilow.core.variable import InitialValue, Parameter, Variable
from minilow.cuda import Array
from minilow.functions.embedding import embed_id
from minilow.initializers import Normal
from minilow.utils.arguments import integer


class EmbedID(Link):
    """Maps integer ids, from 0 to in_size − 1, to the rows of `W` (in_size, out_size). See `F.embed_id`.

    Args:
        initialW: An initializer, array or number. The default is a standard Gaussian.
        ignore_label: The id that gives zeros.
    """

    def __init__(
        self, in_size: int, out_size: int, initialW: InitialValue = None, ignore_label: int | None = None
    ) -> None:
        super().__init__()
        shape = integer("in_size", in_size, 1), integer("out_size", out_size, 1)
        self.ignore_label = None if ignore_label is None else integer("ignore_label", ignore_label)
        self.W = Parameter(Normal(1.0) if initialW is None else initialW, shape)

    def forward(self, x: Variable | Array) -> Variable:
        return embed_id(x, self.W, self.ignore_label)

    def _settings(self) -> dict[str, object]:
        return {"in_size": self.W.shape[0], "out_size": self.W.shape[1], "ignore_label": self.ignore_label}
