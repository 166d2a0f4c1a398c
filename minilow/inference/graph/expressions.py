"""Arithmetic on lengths that are known only at the call, as data.

An expression is a number, `["axis", value, axis]` for a length of one of the graph's values, or
`[operator, *operands]`. The operators mean what they do in Python.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

Expression = Any
Number = int | float

AXIS = "axis"
BATCH_SIZE = (AXIS, 0, 0)
COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
NEGATIONS = {"<": ">=", "<=": ">", "==": "!=", "!=": "==", ">=": "<", ">": "<="}
OPERATORS: dict[str, Callable[..., Any]] = COMPARISONS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "floor": math.floor,
    "round": round,
}
_LARGEST = 2**64


def is_number(expression: Expression) -> bool:
    return type(expression) in (int, float, bool)


def lengths_in(expression: Expression) -> Iterator[tuple[int, int]]:
    """Yield the (value, axis) of each length that an expression reads."""
    if is_number(expression):
        return
    name, *operands = expression
    if name == AXIS:
        yield operands[0], operands[1]
    else:
        for operand in operands:
            yield from lengths_in(operand)


def substituted(expression: Expression, length: Callable[[int, int], Expression]) -> Expression:
    """Put `length(value, axis)` in the place of each length, and work out every part that is then known."""
    if is_number(expression):
        return _checked(expression)
    name, *operands = expression
    if name == AXIS:
        return length(*operands)
    if name not in OPERATORS or len(operands) != (1 if name in ("floor", "round") else 2):
        raise ValueError(f"{name!r} is no operator on {len(operands)} numbers")
    operands = [substituted(operand, length) for operand in operands]
    unknown = [operand for operand in operands if not is_number(operand)]
    if unknown:
        neutral = {"+": 0, "-": 0, "*": 1}.get(name)
        changes_nothing = any(type(x) is int and x == neutral for x in operands[1 if name == "-" else 0 :])
        return unknown[0] if changes_nothing else (name, *operands)
    try:
        if name == "**":
            math.pow(*operands)  # which overflows at once, where integers would fill the memory
        return _checked(OPERATORS[name](*operands))
    except (ArithmeticError, TypeError) as error:
        raise ValueError(f"arithmetic on a length fails: {error}") from None


def _checked(number: Number) -> Number:
    if type(number) is int and abs(number) > _LARGEST:
        raise ValueError(f"arithmetic on a length passes the limit of {_LARGEST}")
    return number


def as_text(expression: Expression, length: Callable[[int, int], str]) -> str:
    """Write an expression as Python would, with `length(value, axis)` for each length."""
    if is_number(expression):
        return str(expression)
    name, *operands = expression
    if name == AXIS:
        return length(*operands)
    if len(operands) == 1:
        return f"{name}({as_text(operands[0], length)})"
    texts = []
    for operand in operands:
        bare = name in COMPARISONS or is_number(operand) or operand[0] == AXIS
        texts.append(as_text(operand, length) if bare else f"({as_text(operand, length)})")
    return f" {name} ".join(texts)
