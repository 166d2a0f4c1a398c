"""Einsum, as transposes and matrix products."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.utils.arguments import require

_UNNAMED = "0123456789"  # the labels of the axes that '...' stands for, which line up from the right


class _Term(NamedTuple):
    x: Variable
    labels: str  # one for each axis

    def lengths(self, labels: str) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: str) -> Variable:
        """Return the axes with these labels, in this order, and sum over the others."""
        others = tuple(i for i, label in enumerate(self.labels) if label not in labels)
        x = F.cast(self.x.sum(others), self.x.dtype) if others else self.x
        left = _among(self.labels, labels)
        return x if left == labels else x.transpose([left.index(label) for label in labels])


def _among(labels: str, wanted: str) -> str:
    return "".join(label for label in labels if label in wanted)


def _without(labels: str, unwanted: str) -> str:
    return "".join(label for label in labels if label not in unwanted)


def _product(a: _Term, b: _Term, kept: str) -> _Term:
    shared = _among(a.labels, b.labels)
    batch, summed = _among(shared, kept), _without(shared, kept)
    rows, columns = (_among(_without(term.labels, shared), kept) for term in (a, b))

    def matrices(term: _Term, first: str, second: str) -> Variable:
        shape = *term.lengths(batch), math.prod(term.lengths(first)), math.prod(term.lengths(second))
        return term.arranged(batch + first + second).reshape(shape)

    y = matrices(a, rows, summed) @ matrices(b, summed, columns)
    return _Term(y.reshape((*y.shape[:-2], *a.lengths(rows), *b.lengths(columns))), batch + rows + columns)


def _einsum(*inputs: Variable, equation: str) -> Variable:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = []
    for x, part in zip(inputs, left.split(","), strict=True):
        labels = part.replace("...", _UNNAMED[: max(x.ndim - len(part) + 3, 0)][::-1])
        require(len(set(labels)) == len(labels) == x.ndim, f"{part!r} must label each of {x.ndim} axes once")
        terms.append(_Term(x, labels))
    used = "".join(term.labels for term in terms)
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in used if label.isalpha() and used.count(label) == 1)
        )
    result = result.replace("...", _among(_UNNAMED, used)[::-1])
    total = terms.pop(0)
    while terms:
        factor = terms.pop(0)
        total = _product(total, factor, result + "".join(term.labels for term in terms))
    return total.arranged(result)


OPERATORS: dict[str, Callable[..., Any]] = {"Einsum": _einsum}
