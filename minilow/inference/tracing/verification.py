"""Comparing a frozen model with evaluation, on inputs that were not traced.

A float sum may round differently in the two, and one that lands on a threshold then changes all that follows.
So where the outputs differ, each node is run on evaluation's own inputs for it. Only a node that still
differs is a fault.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minilow.core.operation import OPERATIONS
from minilow.core.variable import Variable, as_variable
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.following import BrokenCondition
from minilow.inference.graph.nodes import Graph, leaves, makers_of, needed
from minilow.inference.runtime.node_by_node import each_node
from minilow.inference.tracing.lowering import lower, wiring
from minilow.inference.tracing.stand_in import StandIn
from minilow.inference.tracing.tracer import Call, Trace
from minilow.kernels.operand import Operand
from minilow.utils.arguments import require

PROBE_BYTES = 1 << 24  # of a probe's largest value, unless one sample takes more
_MOST_DRAWN = 1_000_003  # random numbers; a prime, so that their repeats line up with no axis
_LARGE = np.array([-16, 16], np.float16)  # factors
_ADVICE = "compute from Variables with minilow.functions, not from their arrays or by Python control flow"


def other_data(x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return samples like those of `x` but not equal to them. Integers stay within the range of x."""
    shape = (count, *x.shape[1:])
    if x.dtype.kind != "f":
        low, high = (0, 1) if x.dtype == bool else (x.min(), x.max())
        return rng.integers(low, high, shape, x.dtype, endpoint=True)
    drawn = rng.standard_normal(min(math.prod(shape), _MOST_DRAWN), np.float32)
    noise = np.resize(drawn.astype(x.dtype, copy=False), shape)
    for i, sample in enumerate(noise.reshape(count, -1)):
        sample += x[i % len(x)].ravel()
    return noise


def _probes(x: np.ndarray, most: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the example's last samples, then batches of sparse, large, small, negative and zero ones."""
    yield x[-most:]
    if x.dtype.kind == "f":
        changes: list[Callable[[np.ndarray], np.ndarray]] = [
            lambda v: v * rng.choice(_LARGE, v.shape),
            lambda v: abs(v) / 16,
            lambda v: -abs(v),
        ]
    else:
        changes = [lambda v: v, lambda v: np.full_like(v, x.max()), lambda v: np.where(v == x.min(), -1, v)]
    changes = [lambda v: v * rng.integers(0, 2, v.shape, bool), *changes, np.zeros_like]
    for change, count in zip(changes, (4, 4, 1, 5, 1)):
        yield change(other_data(x, min(count, most), rng)).astype(x.dtype, copy=False)


def verify(
    frozen: FrozenModel,
    model: StandIn,
    traces: tuple[Trace, Trace],
    examples: list[np.ndarray],
    rng: np.random.Generator,
    count: int | None,
) -> None:
    """Raise a ValueError that names the first layer in which `frozen` is not the model, on `count` probes."""
    most = max(1, PROBE_BYTES // frozen._sample_bytes)
    probes = zip(*(_probes(x, most, rng) for x in examples))
    for probe in itertools.islice(probes, count):
        try:
            frozen._at_size(len(probe[0]), [x.shape[1:] for x in probe])
        except BrokenCondition:  # which the frozen model will state
            continue
        except ValueError:  # a fault, unless the model refuses the size too
            pass
        expected = _attempt(model, *(as_variable(x.copy()) for x in probe))
        if expected is None:  # the model itself refuses such inputs
            continue
        if not _agree(_attempt(frozen, *probe), expected, exactly=True):
            graph = lower(*traces, frozen._graph.dynamic)[0]
            _compare_nodes(graph, traces[0], model.trace([x.copy() for x in probe], keep=True), probe)
            _compare_folding(graph, frozen._graph, probe)
        plain = _attempt(model, *(x.copy() for x in probe))
        if plain is not None and not _agree(expected, plain):
            _compare_with_arrays(model, probe)


def _attempt(run: Callable[..., Any], *inputs: Any) -> Any:
    try:
        return run(*inputs)
    except Exception:  # a user's model may raise anything
        return None


def _agree(got: Any, expected: Any, exactly: bool = False, size: float = 0) -> bool:
    """Return whether arrays, or tuples of them, agree wherever `expected` is finite: to rounding, or exactly.

    `size` is that of the terms, for sums that may cancel.
    """
    for y, wanted in itertools.zip_longest(leaves(got), leaves(expected)):
        if y is None or wanted is None or y.size != wanted.size:
            return False
        y = y.reshape(wanted.shape)  # F.squeeze, say, also drops a batch axis of one
        if np.array_equal(y, wanted):
            continue
        finite = np.isfinite(wanted)
        rounding = 1e-2 if np.float16 in (y.dtype, wanted.dtype) else 1e-4
        y, wanted = y[finite].astype(float), wanted[finite].astype(float)
        allowed = 0 if exactly or not y.size else rounding * (abs(wanted) + np.median(abs(wanted)) + size)
        if not (abs(y - wanted) <= allowed).all():
            return False
    return True


def _compare_nodes(graph: Graph, first: Trace, probed: Trace, probe: Sequence[np.ndarray]) -> None:
    """Check the graph of the `first` trace, as it is before folding, against the trace of a probe."""
    evaluated: dict[int, tuple[Call, np.ndarray]] = {}
    where = "on other inputs" if len(probe[0]) > 1 else "on a batch of one, whose axis a bare squeeze drops,"
    for call, other in itertools.zip_longest(
        needed(first.calls, first.outputs), needed(probed.calls, probed.outputs)
    ):
        same_call = call and other and wiring(call) == wiring(other)
        require(same_call, f"{where} its Python control flow differs, from {other or call} on; {_ADVICE}")
        evaluated |= {number: (other, y.array) for number, y in zip(call.numbers, other.outputs)}
    values = dict(enumerate(probe))
    for node in each_node(graph, values, _attempt):
        for number in evaluated.keys() & node.outputs:
            call, expected = evaluated[number]
            terms = np.nan_to_num(call.inputs[0].array.astype(float), posinf=0, neginf=0)
            agrees = _agree(values[number], expected, size=abs(terms).mean() if call.layer else 0)
            excused = OPERATIONS[node.op].rounds_inside and values[number] is not None
            require(agrees or excused, f"{where} {call} differs from evaluation; {_ADVICE}")
            values[number] = expected.reshape(values[number].shape)
    outputs = [y.array for y in leaves(probed.outputs)]
    agrees = _agree([values[number] for number in leaves(graph.outputs)], outputs)
    require(agrees, f"{where} an output differs from evaluation; {_ADVICE}")


def _compare_folding(graph: Graph, folded: Graph, probe: Sequence[np.ndarray]) -> None:
    """Folding changes no value that it keeps, so long as none is infinite."""
    expected: dict[int, Any] = dict(enumerate(probe))
    values = dict(expected)
    makers = makers_of(each_node(graph, expected, _attempt))
    if not all(np.isfinite(y).all() for y in expected.values() if isinstance(y, np.ndarray)):
        return
    for node in each_node(folded, values, _attempt):
        number = node.outputs[0]
        y, wanted = values[number], expected[number]
        if isinstance(y, Operand):
            kept = isinstance(wanted, Operand) and y.shape == wanted.shape
            y, wanted = (y.unpack(), wanted.unpack()) if kept else (None, None)
        else:
            kept = node.arrays.keys() == makers[number].arrays.keys()  # or its bias is now in a threshold
        require(not kept or _agree(y, wanted), f"{node.op} in {node.layer or '/'} differs from evaluation")


def _compare_with_arrays(model: StandIn, probe: Sequence[np.ndarray]) -> None:
    """The first value that is not as on Variables may differ by rounding, as NumPy widens to float64."""
    runs: list[list[Any]] = []
    model.watch = lambda path, out: runs[-1].append((path, [getattr(y, "array", y) for y in leaves(out)]))
    for wrap in (Variable, np.asarray):
        runs.append([])
        model(*(wrap(x.copy()) for x in probe))
    model.watch = None
    culprit = "it"
    for (path, got), (other, expected) in zip(*runs):
        arrays = all(isinstance(y, np.ndarray) for y in (*got, *expected))
        if path != other or (arrays and not _agree(got, expected, exactly=True)):
            if path == other and _agree(got, expected):
                return
            culprit = f"the link {path}"
            break
    raise ValueError(
        f"{culprit} gives other results on arrays than on the Variables that are traced: treat both alike"
    )
