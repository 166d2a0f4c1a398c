"""Every operation has one description, and its shape rule holds at every batch size."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, cuda, inference
from minilow.core.operation import OPERATIONS
from minilow.core.operators import Elementwise
from minilow.core.specs import Spec
from minilow.functions.activations import Tanh
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph import checking
from minilow.inference.graph.checking import infer
from minilow.inference.graph.nodes import Graph, Node, leaves
from minilow.inference.graph.operations import operation_of
from minilow.inference.tracing.stand_in import standing_in
from minilow.interchange.onnx.converters import CONVERTERS
from minilow.utils.lengths import BATCH, UNKNOWN, Length, sliced
from tests.functions.test_on_gpu import CASES
from tests.inference import models
from tests.inference.models import evaluate, normal, on_purpose, ops, reloaded

pytestmark = on_purpose
PUBLIC = [case for case in CASES if case.name in F.__all__]


def at(shape, batch):
    return tuple(n.factor * batch + n.offset if isinstance(n, Length) and n.symbol else n for n in shape)


def has_an_empty_value(case):
    """No frozen value may be empty."""
    inputs = case.inputs(np.float32)
    return not all(x.size for x in (*inputs, *case.forward(*map(minilow.Variable, inputs))))


@pytest.mark.parametrize("name", F.__all__)
def test_a_public_function_freezes_or_is_listed_as_training_only(name):
    cases = [case for case in PUBLIC if case.name == name and not has_an_empty_value(case)]
    assert cases
    for case in cases:
        # The case's first input is the one sample of a batch, and the others are constants.
        first, *others = case.inputs(np.float32)
        model = Sequential(lambda x, case=case, others=others: case.call(x[0], *others))
        with standing_in(model, first[None]) as stand_in:
            used = [type(call.function) for call in stand_in.trace([first[None].copy()]).calls]
            expected = evaluate(model, first[None])
        reasons = [kind.training_only for kind in used if getattr(kind, "training_only", "")]
        if reasons:
            with pytest.raises(ValueError, match=reasons[0]):
                inference.freeze(model, first[None])
        else:
            frozen = reloaded(inference.freeze(model, first[None]))
            for y, wanted in zip(leaves(frozen(first[None])), leaves(expected), strict=True):
                np.testing.assert_array_equal(y, wanted, strict=True)


def test_a_name_belongs_to_one_built_in_class():
    assert not any(kind.training_only for kind in OPERATIONS.values())
    for name, module in ("Tanh", "minilow.functions.other"), ("Tanh", __name__), ("Mine", __name__):
        with pytest.raises(TypeError, match=f"cannot take the name '{name}'"):
            type("Mine", (Elementwise,), {"__module__": module}, name=name)
    assert OPERATIONS["Tanh"] is Tanh and "Mine" not in OPERATIONS


def test_a_subclass_of_ones_own_is_refused_whatever_it_calls_itself():
    kind = type("Tanh", (Tanh,), {})
    kind.op_name = "Tanh"
    with pytest.raises(ValueError, match="holds no code"):
        inference.freeze(Sequential(kind()), normal(2, 3))


@pytest.mark.parametrize(
    "op, settings, message",
    [
        ("LeakyReLU", {"slope": [0.1]}, "slope must be a number"),
        ("LeakyReLU", {"slope": None}, "slope must be a number"),
        ("LeakyReLU", {}, "slope"),
        ("Tanh", {"slope": 0.1}, "takes no arguments"),
        ("GELU", {"approximate": 1}, "approximate must be True or False"),
        ("ArgMax", {"axis": 1.0}, "axis must be an integer"),
        ("Pack", {"axis": 1, "signed": True, "threshold": [0.0], "flip": [False]}, "must be an array"),
    ],
)
def test_settings_are_checked_against_the_constructor(op, settings, message):
    with pytest.raises(ValueError, match=f"node 0 .*{message}"):
        FrozenModel(Graph([Spec((1,), "float32")], [Node(op, [0], [1], settings)], 1))


@pytest.fixture
def softsign():
    class Softsign(Elementwise, name="Softsign"):
        __module__ = "minilow.functions.softsign"
        monotone_inputs = (0,)

        def compute(self, xp, x):
            return x / (1 + abs(x))

        def gradient(self, xp, x, g):
            return g / (1 + abs(x)) ** 2

    yield Softsign
    del OPERATIONS["Softsign"]


def test_an_activation_is_one_class_and_a_row_for_onnx(softsign, device, monkeypatch, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setitem(CONVERTERS, "Softsign", "Softsign")
    x = normal(5, 8)
    model = Sequential(L.BinaryLinear(8, 8), softsign(), L.BinaryLinear(8, 3), softsign())
    expected, frozen = evaluate(model, x), reloaded(inference.freeze(model, x))
    assert ops(frozen) == ["Pack", "BitLinear", "BitLinear", "Softsign"]  # the first became a threshold
    np.testing.assert_array_equal(frozen(x), expected)
    inference.export_onnx(model, x, path := tmp_path / "model.onnx")
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"input": x})[0], expected, 1e-6)
    np.testing.assert_allclose(
        cuda.to_cpu(evaluate(model.to_device(device), cuda.to_device(device, x))), expected, 1e-6
    )
    minilow.gradient_check.check_backward(softsign(), x.astype(float), np.ones(x.shape))


@pytest.mark.parametrize("name", models.MODELS)
def test_shapes_for_any_batch_are_those_of_each(name):
    model, x = models.build(name)
    frozen = inference.freeze(model, x)
    for batch in (1, 4):
        each = checking.infer(frozen._graph, batch)
        assert {value: at(y.shape, batch) for value, y in infer(frozen._graph).items()} == {
            value: y.shape for value, y in each.items()
        }
        shapes = [each[value].shape for value in leaves(frozen._graph.outputs)]
        assert [y.shape for y in leaves(frozen(x[:batch]))] == shapes


def test_a_length_that_only_the_call_decides_is_checked_then():
    frozen = inference.freeze(Sequential(lambda x: x[:3] + x), normal(2, 4))
    assert frozen(normal(3, 4)).shape == (3, 4)
    with pytest.raises(ValueError, match=r"node 1 \(Add\).*\(3, 4\), \(4, 4\)"):
        frozen(normal(4, 4))


def test_a_graph_that_does_not_fit_the_traced_batches_is_refused():
    graph = inference.freeze(Sequential(lambda x: x[:3] + x), normal(2, 4))._graph
    graph.nodes[0].settings["index"] = [[None, 2, None]]
    with pytest.raises(ValueError, match=r"node 1 \(Add\).*\(2, 4\), \(3, 4\)"):
        FrozenModel(graph)


def test_lengths_and_their_slices():
    assert [repr(n) for n in (2 * BATCH + BATCH - 1, (4 * BATCH + 3) // 2, BATCH * BATCH, BATCH // 2)] == [
        *("3·batch-1", "2·batch+1", "?", "?")
    ]
    ends = [None, *range(-4, 5)]
    for length in (BATCH, 2 * BATCH + 1):
        for part in [slice(a, b, node) for a in ends for b in ends for node in (None, -1, 2, -3)]:
            n = sliced(length, part)
            counts = [len(range(at([length], batch)[0])[part]) for batch in range(1, 12)]
            assert n == UNKNOWN or not counts[0] or counts == [at([n], batch)[0] for batch in range(1, 12)]


def test_the_rule_of_an_index_is_numpys():
    rng, shape, compared = np.random.default_rng(0), (3, 4, 3, 2), 0
    arrays = {"index0": np.array([0, 2]), "index1": np.array([[1], [-1]]), "index2": np.ones(3, bool)}
    arrays |= {"index3": np.eye(4, 3, dtype=bool), "index4": np.array([3])}
    parts = [0, -2, 3, None, "...", True, [None, None, None], [1, None, 2], [None, 0, -1], *arrays]
    for _ in range(3000):
        index = [parts[i] for i in rng.integers(len(parts), size=rng.integers(5))]
        node = Node("GetItem", [0], [1], {"index": index}, arrays)
        operation, x = operation_of(node), Spec(shape, "float32")
        try:
            expected = operation.prepare(x)(np.zeros(shape)).shape
        except IndexError:
            with pytest.raises(ValueError):
                operation.infer(x)
        else:
            compared += 1
            assert operation.infer(x).shape == expected, index
    assert compared > 1000
