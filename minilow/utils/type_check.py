"""Chainer's way of checking a Function's inputs, in `check_type_forward(in_types)`.

`in_types[i]` has `shape`, `ndim`, `size` and `dtype`, and `in_types.size()` counts the inputs. Expressions
made from them remember how they were written, so that `expect` can say which one failed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

__all__ = ["InvalidType", "eval", "expect", "make_variable", "prod"]


class InvalidType(TypeError, ValueError):
    """An input of a Function has the wrong dtype or shape, or their number is wrong."""


def _arithmetic(
    symbol: str, apply: Callable[[Any, Any], object], reflected: bool = False
) -> Callable[..., _Expression]:
    def method(self: _Expression, other: object) -> _Expression:
        a, b = (other, self) if reflected else (self, other)
        return _Expression(f"({a!r} {symbol} {b!r})", lambda: apply(eval(a), eval(b)))

    return method


def _comparison(symbol: str, holds: Callable[[Any, Any], object]) -> Any:
    def method(self: _Expression, other: object) -> _Condition:
        return _Condition(self, symbol, other, holds)

    return method


class _Expression:
    """A value and its spelling. It is computed late, so `ndim == 4` can fail before `shape[3]` is read."""

    __array_ufunc__ = None  # a NumPy scalar on the left must not swallow the expression

    def __init__(self, text: str, compute: Callable[[], Any]) -> None:
        self._text = text
        self.eval = compute

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> _Expression:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Expression(f"{self}.{name}", lambda: getattr(self.eval(), name))

    def __getitem__(self, key: object) -> _Expression:
        return _Expression(f"{self}[{key!r}]", lambda: self.eval()[eval(key)])

    def __call__(self, *args: object) -> _Expression:
        return _Expression(f"{self}({', '.join(map(repr, args))})", lambda: self.eval()(*map(eval, args)))

    def __iter__(self) -> Iterator[_Expression]:
        return (self[i] for i in range(len(self.eval())))

    def __bool__(self) -> bool:
        return bool(self.eval())

    __add__ = _arithmetic("+", operator.add)
    __radd__ = _arithmetic("+", operator.add, True)
    __sub__ = _arithmetic("-", operator.sub)
    __rsub__ = _arithmetic("-", operator.sub, True)
    __mul__ = _arithmetic("*", operator.mul)
    __rmul__ = _arithmetic("*", operator.mul, True)
    __mod__ = _arithmetic("%", operator.mod)
    __rmod__ = _arithmetic("%", operator.mod, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __eq__ = _comparison("==", operator.eq)
    __ne__ = _comparison("!=", operator.ne)
    __lt__ = _comparison("<", operator.lt)
    __le__ = _comparison("<=", operator.le)
    __gt__ = _comparison(">", operator.gt)
    __ge__ = _comparison(">=", operator.ge)

    def __neg__(self) -> _Expression:
        return _Expression(f"-{self}", lambda: -self.eval())


class _Condition(_Expression):
    def __init__(self, left: object, symbol: str, right: object, holds: Callable[[Any, Any], object]) -> None:
        super().__init__(f"{left!r} {symbol} {right!r}", lambda: holds(eval(left), eval(right)))
        self._sides = left, right

    def _found(self) -> str:
        return " and ".join(
            f"{side} = {side.eval()}" for side in self._sides if isinstance(side, _Expression)
        )


class _Inputs(tuple[_Expression, ...]):
    def size(self) -> _Expression:
        return make_variable(len(self), "in_types.size()")


def make_variable(value: object, name: str) -> _Expression:
    """Return an expression for `value`, which messages call `name`."""
    return _Expression(name, lambda: value)


def eval(expression: Any) -> Any:
    """Return the value of an expression, or of a tuple or list of them. Other values pass unchanged."""
    if type(expression) in (tuple, list):
        return type(expression)(map(eval, expression))
    return expression.eval() if isinstance(expression, _Expression) else expression


def prod(xs: object) -> _Expression:
    """Return an expression for the product of a shape."""
    return make_variable(math.prod, "prod")(xs)


def expect(*conditions: object) -> None:
    """Raise InvalidType for the first condition that does not hold."""
    for position, condition in enumerate(conditions):
        try:
            holds = bool(condition)
        except IndexError:
            raise InvalidType(f"expected {condition}, got too few axes for that") from None
        if not holds and isinstance(condition, _Condition):
            raise InvalidType(f"expected {condition}, got {condition._found()}")
        if not holds:
            raise InvalidType(f"expected condition {position} to hold, got {condition}")


def run(label: str, check: Callable[[_Inputs], None], arrays: Sequence[object]) -> None:
    """Call a Function's `check_type_forward` on its input arrays."""
    try:
        check(_Inputs(make_variable(array, f"in_types[{i}]") for i, array in enumerate(arrays)))
    except InvalidType as error:
        raise InvalidType(f"{label} {error}") from None
