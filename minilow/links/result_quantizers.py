"""Quantisers on the values that a link's own Python makes, such as shortcuts.

No layer owns such a value. So it goes by the Function that makes it, and by the number of that Function's
earlier calls in the link's `forward`: 'ReLU_1' is the result of the second ReLU.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from minilow.core.containers import Chain
from minilow.core.function import Function
from minilow.core.hooks import intercepted_by
from minilow.core.link import Link
from minilow.core.variable import Variable


class Followed:
    """Stands for a link's `forward`, and has `change(name, y)` replace each result of its own Functions."""

    def __init__(self, forward: Callable[..., Any], change: Callable[[str, Variable], Variable]) -> None:
        self.forward: Callable[..., Any] = forward.forward if isinstance(forward, Followed) else forward
        self.change = change

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        counts = collections.Counter[str]()

        def call(function: Function, inputs: Sequence[Any]) -> Any:
            label = function.label.removeprefix("Fixed")  # a batch norm has one name in both modes
            name = f"{label}_{counts[label]}"
            counts[label] += 1
            with intercepted_by(None):
                result = function(*inputs)
                return self.change(name, result) if isinstance(result, Variable) else result

        with intercepted_by(call):
            return self.forward(*args, **kwargs)


class ResultQuantizers(Chain):
    """A link's quantisers, under the names of the results that they round."""

    def rounded(self, name: str, y: Variable) -> Variable:
        quantizer = getattr(self, name, None)
        return y if quantizer is None else quantizer(y)


def result_quantizers(link: Any) -> ResultQuantizers:
    """Return the link's child of that name, which is made if need be."""
    if not hasattr(link, "result_quantizers"):
        # An imported model's own __setattr__ would take this child for a layer that it never calls.
        Link.__setattr__(link, "result_quantizers", ResultQuantizers().to_device(link.device))
        link.forward = Followed(link.forward, link.result_quantizers.rounded)
    return link.result_quantizers


def remove_result_quantizers(link: Link) -> None:
    if isinstance(link.forward, Followed):
        link.forward = link.forward.forward
        delattr(link, "result_quantizers")
