"""From what a trace saw of lengths to the expressions and conditions of a graph.

A second trace, at other sizes, shows which lengths are fixed. It also shows where a length went after Python
had turned it into a plain number.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from minilow.core.indexing import GetItem
from minilow.core.operators import MatMul, Reshape
from minilow.core.reductions import ArgMax, Reduction
from minilow.functions.attention import Attention
from minilow.functions.quantized_product import Product
from minilow.functions.recurrence import Recurrence
from minilow.functions.resizing import ResizeImages
from minilow.inference.graph.expressions import (
    AXIS,
    BATCH_SIZE,
    NEGATIONS,
    Expression,
    Number,
    is_number,
    lengths_in,
    substituted,
)
from minilow.inference.graph.nodes import Condition
from minilow.inference.tracing.symbols import Symbol
from minilow.inference.tracing.tracer import Call, Trace, Value
from minilow.utils.arguments import require

_REMOVE_AXES = Reshape, Reduction, ArgMax, MatMul, Product, Attention, ResizeImages, Recurrence

Pair = tuple[Number, Number]  # in the first trace and in the second


def value_in(trace: Trace, expression: Expression) -> Number:
    """Return what an expression is with the lengths of a trace."""
    return substituted(expression, lambda place, axis: trace.values[place].array.shape[axis])


def _form(expression: Expression) -> Expression:
    """Return an expression without its plain numbers."""
    if is_number(expression):
        return None
    return expression if expression[0] == AXIS else (expression[0], *map(_form, expression[1:]))


def check_same_way(first: Trace, second: Trace) -> None:
    """Raise a ValueError if a comparison of lengths came out otherwise in the second trace."""
    theirs = {(_form(test), place) for test, place in second.conditions}
    for test, place in first.conditions:
        name, *operands = form = _form(test)
        differs = (form, place) not in theirs and ((NEGATIONS[name], *operands), place) in theirs
        require(not differs, f"its Python control flow differs between two sizes, at {place}")


class Lengths:
    """The lengths of two traces. It is false if only the batch size differs.

    `number_of` gives the number of a Value in the graph.
    """

    def __init__(self, first: Trace, second: Trace, number_of: Callable[[Value], int]) -> None:
        self.traces, self.number_of = (first, second), number_of
        self.batches = len(first.inputs[0].array), len(second.inputs[0].array)
        self.assumed: list[Condition] = []
        self.followed: set[int] = set()  # the places in `plain` of the numbers that settings follow
        self.of_inputs = [
            (AXIS, x.place, axis)
            for x in first.inputs
            for axis in range(1, x.array.ndim)
            if self._differs((AXIS, x.place, axis))
        ]
        self.plain = self._reconciled(first.plain, second.plain)
        # The values whose lengths may change even where the traces agree, as that of x[:, -10:] does.
        self.doubtful: set[Value] = set()
        for x, other in zip(first.values, second.values):
            if x.maker and other.maker and self._may_be_cut_short(x.maker, other.maker):
                self.doubtful.add(x)
        for call, twin in zip(first.calls, second.calls):
            if self.doubtful.intersection(call.inputs) or _hides_a_length(call, twin):
                self.doubtful.update(call.outputs)

    def _may_be_cut_short(self, call: Call, twin: Call) -> bool:
        """Return whether a call makes a constant from W[:n], which is all of W wherever n is large enough."""
        return bool(self.doubtful.intersection(call.inputs)) or _slices(call) != _slices(twin)

    def __bool__(self) -> bool:
        return bool(self.of_inputs)

    def pair(self, expression: Expression) -> Pair:
        return value_in(self.traces[0], expression), value_in(self.traces[1], expression)

    def _differs(self, expression: Expression) -> bool:
        first, second = self.pair(expression)
        return first != second

    def _reconciled(self, mine: list[Condition], theirs: list[Condition]) -> list[Condition | None]:
        """Put lengths in the place of the plain numbers that differ, as in `x.shape[0] == len(y)`.

        An entry becomes None if such a number is no length.
        """
        twins: dict[Any, collections.deque[Expression]] = collections.defaultdict(collections.deque)
        for test, place in theirs:
            twins[_form(test), place].append(test)
        lengths = [test for test, _ in self.traces[0].plain if test[0] == AXIS]
        known = {self.pair(length): length for length in (*lengths, *self.of_inputs, BATCH_SIZE)}

        def merged(a: Expression, b: Expression) -> Expression:
            if is_number(a):
                return a if a == b else known[a, b]
            return a if a[0] == AXIS else (a[0], *map(merged, a[1:], b[1:]))

        found: list[Condition | None] = []
        for test, place in mine:
            waiting = twins[_form(test), place]
            try:
                found.append(Condition(merged(test, waiting.popleft() if waiting else test), place))
            except KeyError:
                found.append(None)
        return found

    def follows_batch(self, first: Number, second: Number) -> bool:
        return first * self.batches[1] == second * self.batches[0]

    def in_graph(self, expression: Expression) -> Expression:
        """Return an expression in the graph's values, with numbers for the lengths that are fixed."""

        def length(place: int, axis: int) -> Expression:
            value = self.traces[0].values[place]
            first, second = self.pair((AXIS, place, axis))
            if first == second and value not in self.doubtful:
                return first
            if first and self.follows_batch(first, second) and first % self.batches[0] == 0:
                return BATCH_SIZE if first == self.batches[0] else ("*", first // self.batches[0], BATCH_SIZE)
            return AXIS, self.number_of(value), axis

        return substituted(expression, length)

    def conditions(self) -> list[Condition]:
        """Return all that must hold of a call's lengths, for the model to do what it did in the traces."""
        first, second = self.traces
        unfollowed = (entry for i, entry in enumerate(self.plain) if i not in self.followed)
        # Nothing shows where a plain number went that is the same in both, so it must stay the same.
        pinned = [
            Condition(("==", test, value_in(first, test)), place)
            for test, place in filter(None, unfollowed)
            if not self._differs(test)
        ]
        places: dict[Expression, str] = {}
        compared = filter(None, self._reconciled(first.conditions, second.conditions))
        for test, place in (*compared, *pinned, *self.assumed):
            test = self.in_graph(test)
            if not _always_holds(test):
                places.setdefault(test, place)
        return [Condition(*entry) for entry in places.items()]

    def _reads_batch(self, expression: Expression) -> bool:
        pairs = [self.pair((AXIS, *length)) for length in lengths_in(expression)]
        return any(n and self.follows_batch(n, m) for n, m in pairs)

    def _usable(self, expression: Expression, kind: type) -> bool:
        """Return whether an expression is of this kind and follows the dynamic axes, but not the batch."""
        is_of_kind = type(self.pair(expression)[0]) is kind
        return is_of_kind and self._differs(expression) and not self._reads_batch(expression)

    def _of_symbol(self, call: Call, symbol: Symbol, wanted: Pair) -> Expression | None:
        """Return the expression of a Symbol that a Function held as a setting, if it can be followed."""
        places = [
            i
            for i in range(call.plain.start, call.plain.stop)
            if self.traces[0].plain[i].test is symbol.expression
        ]
        entry = self.plain[places[-1]] if places else None
        if not self or entry is None or self.pair(entry.test) != wanted or self._reads_batch(entry.test):
            return None
        self.followed.update([i for i in places if i not in self.followed][-1:])  # one for each use
        return self.in_graph(entry.test)

    def given_to(self, call: Call | None, wanted: Pair) -> Expression | None:
        """Return the expression that became this number on its way into a call, if there is one."""
        recent = filter(None, reversed(self.plain[call.plain] if call else []))
        found = [x for x in recent if self.pair(x.test) == wanted and self._usable(x.test, type(wanted[0]))]
        for other in found[1:]:  # it does not matter which one it was, so long as they are equal
            self.assumed.append(Condition(("==", found[0].test, other.test), other.place))
        return self.in_graph(found[0].test) if found else None

    def find(self, call: Call | None, wanted: Pair) -> Expression | None:
        """Return an expression for a number that a call used in the two traces, if there is one."""
        if wanted[0] == wanted[1]:
            return wanted[0]
        if (given := self.given_to(call, wanted)) is not None:
            return given
        earlier = [test for test, _ in filter(None, self.plain[: call.plain.stop if call else None])][::-1]
        known: dict[Pair, Expression] = {}
        for each in dict.fromkeys([*earlier, *self.of_inputs]):
            if self._usable(each, type(wanted[0])):
                known.setdefault(self.pair(each), each)
        guesses = _plain_arithmetic(known, wanted[0])
        return next((self.in_graph(each) for each in guesses if self.pair(each) == wanted), None)

    def explain(
        self, call: Call | None, first: Any, second: Any, symbols: Any = None, at: tuple[Any, ...] = ()
    ) -> list[Any] | None:
        """Return the `lengths` that turn the settings of one trace into those of the other, or None.

        `symbols` are the first's settings as the model gave them, with any Symbols.
        """
        if isinstance(first, (list, dict)) and type(first) is type(second) and len(first) == len(second):
            keys = first if isinstance(first, dict) else range(len(first))
            parts: list[Any] = [
                self.explain(call, first[key], second[key], _part(symbols, key), (*at, key)) for key in keys
            ]
            return None if None in parts else [length for part in parts for length in part]
        found = self._of_symbol(call, symbols, (first, second)) if call and type(symbols) is Symbol else None
        if is_number(found) or (found is None and repr(first) == repr(second)):
            return []
        if found is None and type(first) is type(second) and type(first) in (int, float):
            found = self.find(call, (first, second))
        return None if found is None else [{"at": list(at), "value": found}]


def _part(settings: Any, key: str | int) -> Any:
    if type(settings) is dict:
        return settings.get(key)
    return settings[key] if type(settings) in (list, tuple) and key in range(len(settings)) else None


def _plain_arithmetic(known: dict[Pair, Any], wanted: Number) -> Iterator[Expression]:
    """Yield what Python may have made of plain numbers, the likeliest first. Other sizes test the choice."""
    yield from known.values()
    if type(wanted) is not int:
        return
    whole: list[Any] = [(n, expression) for (n, _), expression in known.items() if n > 0]
    for (_, a), (_, b) in itertools.combinations(whole, 2):
        yield "+", a, b
    for n, expression in whole:
        yield ("*", expression, wanted // n) if wanted >= n else ("//", expression, n // max(wanted, 1))
    for n, expression in whole:
        yield "+", expression, wanted - n


def _slices(call: Call) -> list[slice]:
    index = call.function.index if isinstance(call.function, GetItem) else ()
    return [part for part in index if type(part) is slice]


def _hides_a_length(call: Call, twin: Call) -> bool:
    """Return whether a call may have made a length the same in both traces that is not so at every size.

    A slice, a stride or padding to a multiple can do that.
    """
    function = call.function
    if isinstance(function, GetItem):
        is_exact = not any(type(part) is slice and part != slice(None) for part in function.index)
    elif hasattr(function, "stride"):
        is_exact = getattr(function, "ksize", None) != getattr(twin.function, "ksize", None)  # it is global
    else:
        is_exact = isinstance(function, _REMOVE_AXES)
    before = max(_differing_axes(*pair) for pair in zip(call.inputs, twin.inputs))
    return not is_exact and any(_differing_axes(*pair) < before for pair in zip(call.outputs, twin.outputs))


def _differing_axes(x: Value, twin: Value) -> int:
    return sum(m != n for m, n in zip(x.array.shape, twin.array.shape))


def _least(expression: Expression) -> Number | None:
    """Return the least value of an expression that is never negative, and never falls as lengths grow."""
    if is_number(expression):
        return expression if expression >= 0 else None
    name, *operands = expression
    if name == AXIS:
        return 1 if expression == BATCH_SIZE else 0
    bounds = [_least(operand) for operand in operands]
    rises = name in ("+", "*") or (name == "//" and is_number(operands[1]))
    return substituted((name, *bounds), max) if rises and None not in bounds else None


def _always_holds(test: Expression) -> bool:
    """Return whether a comparison that held in a trace is plainly true at every size."""
    if is_number(test):
        return True
    name, left, right = test
    if left == right:
        return True
    least = _least(left)
    if least is None or not is_number(right):
        return False
    return (name in (">", "!=") and least > right) or (name == ">=" and least >= right)
