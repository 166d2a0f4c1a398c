"""Native plans give what the operations give one by one, on whole networks, and stay within their bounds."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from minilow.inference.runtime import arena, fused, program, runner
from tests.inference import models
from tests.inference.models import (
    Lambda,
    build,
    conv,
    dense,
    evaluate,
    norm,
    normal,
    on_purpose,
    pool,
    reloaded,
)
from tests.inference.test_freeze import assert_same
from tests.support.families import NATIVE, using

pytestmark = [on_purpose, pytest.mark.skipif(not NATIVE, reason="plans need the native kernels")]
on_x86 = pytest.mark.skipif(not any("avx" in name for name in NATIVE), reason="float layers are left to BLAS")


def quantized(model, *bits):
    minilow.set_precision(model, Precision.integer(*bits))
    return model


NETWORKS = {
    "react": lambda: minilow.models.BiRealNet(20, 10, react=True),
    "mobilenet": lambda: minilow.models.MobileNet(10, width=0.25, precision=Precision.binary()),
    "int8 mobilenet": lambda: quantized(minilow.models.MobileNet(10, width=0.25)),
    "7-bit mobilenet v2": lambda: quantized(minilow.models.MobileNetV2(10, width=0.35), 7),
    "int8 resnet": lambda: quantized(minilow.models.ResNet(20, 10)),
    "resnet": lambda: minilow.models.ResNet(20, 10),
    "4-bit resnet": lambda: quantized(minilow.models.ResNet(20, 10), 4, 4),
    "wide bits": lambda: Sequential(
        conv(70, pad=1), norm(), conv(130, pad=1, stride=2), pool(2), norm(), dense(9)
    ),
}


def calls(frozen):
    """Return the calls of the one plan that ran last."""
    return [call for group in frozen._last[1].plan.groups for tasks in group.task_lists for call in tasks]


@on_x86
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_plan_that_gives_evaluations_bits(name):
    model, x = NETWORKS[name](), normal(3, 3, 37, 41)
    model(x)
    frozen, expected = inference.freeze(model, x), evaluate(model, x)
    assert "not planned" not in repr(frozen)
    for family, threads in zip((name for name in NATIVE if name != "portable"), (1, 3, 2, 1)):
        with using(family, threads):
            assert_same(frozen(x[:1]), expected[:1])
            assert calls(frozen)
            assert_same(frozen(x), expected)


@pytest.mark.parametrize("name", models.FOLDED | models.OTHERS | models.INTEGERS)
def test_bands_and_threads_change_no_bit(name, monkeypatch):
    for setting in ("TILE_FLOATS", "TILE_ROWS", "THREAD_ROWS", "SHARED_COST"):
        monkeypatch.setattr(fused, setting, 3)
    model, x = build(name)
    with using(threads=3):
        assert_same(inference.freeze(model, x)(x[:2]), evaluate(model, x[:2]))


@pytest.mark.parametrize("name", ["joined", "packed"])
def test_values_stay_integers_through_relu_pooling_and_concatenation(name):
    model, x = build(name)
    frozen = inference.freeze(model, x)
    frozen(x)
    kernels = [kernel for kernel, _ in calls(frozen)]
    assert "max_pool_codes" in kernels and "max_pool" not in kernels
    task_lists = [group.task_lists[0] for group in frozen._last[1].plan.groups[:-1]]
    sinks = [arguments[4:7] for tasks in task_lists for kernel, arguments in tasks if kernel == "epilogue"]
    assert sinks and all(floats is None and codes is not None for floats, _, codes in sinks)


def sinks_of(frozen):
    return [arguments[4:7] for kernel, arguments in calls(frozen) if kernel == "epilogue"]


@pytest.mark.parametrize("ksize", [3, 5])
@pytest.mark.parametrize("inputs", [Q.LearnedInteger(8), Q.LearnedInteger(5, asymmetric=True)], ids=repr)
def test_depthwise_layers_read_bytes_through_relu6(inputs, ksize):
    precision = Precision(inputs, Q.Integer(8, "channel"))
    depthwise = L.Convolution2D(24, 24, ksize, 2, 1, groups=24, precision=precision)
    model = Sequential(conv(24, precision), norm(), lambda x: F.clipped_relu(x, 1.1), depthwise)
    model(x := normal(2, 3, 13, 12))
    frozen = inference.freeze(model, x)
    assert_same(frozen(x), evaluate(model, x))
    assert "depthwise_codes" in [kernel for kernel, _ in calls(frozen)]
    assert all(floats is None for floats, _, _ in sinks_of(frozen)[:-1])


class RoundedShortcut(minilow.Chain):
    def __init__(self, rounding):
        super().__init__()
        self.first, self.second = (conv(24, Precision.integer(), pad=1) for _ in range(2))
        self.roundings = minilow.ChainList(rounding(), rounding())

    def forward(self, x):
        h = self.roundings[0](F.relu(self.first(x)))
        return F.average_pooling_2d(self.roundings[1](h + self.second(h)), 2)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_rounded_value_is_bytes_for_a_shortcut_and_an_average(monkeypatch, asymmetric, threads):
    for setting in ("TILE_FLOATS", "TILE_ROWS", "THREAD_ROWS", "SHARED_COST"):
        monkeypatch.setattr(fused, setting, 30)
    model = RoundedShortcut(lambda: Q.LearnedInteger(6, asymmetric=asymmetric))
    model(x := normal(2, 3, 13, 12))
    frozen = inference.freeze(model, x)
    with using(threads=threads):
        assert_same(frozen(x), evaluate(model, x))
    assert all(floats is None for floats, _, _ in sinks_of(frozen))


def test_a_rounded_value_is_floats_for_other_readers():
    rounding = Q.Fixed(6, 3)
    model = Sequential(
        conv(8, Precision.integer()), lambda x: F.silu(h := rounding(x)) * h + F.relu(h), rounding
    )
    model(x := normal(2, 3, 7, 6))
    assert_same(inference.freeze(model, x)(x), evaluate(model, x))


@pytest.mark.parametrize(
    ("weight", "bits"),
    [(Q.Ternary(), 2), (Q.Integer(2, "channel"), 2), (Q.Integer(4), 4), (Q.DoReFa(3), 4), (Q.XNOR(), 1)],
    ids=repr,
)
@pytest.mark.parametrize("inputs", [Q.Integer(8, "token"), Q.Fixed(6, 3, rounding="down")], ids=repr)
def test_narrow_weights_stay_packed(weight, bits, inputs):
    layer, x = L.Linear(1000, 1500, precision=Precision(inputs, weight)), normal(70, 1000)
    frozen = reloaded(inference.freeze(layer, x))
    tracemalloc.start()
    frozen(x[:1])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept - frozen._compiler().arenas[0].memory.size < 1500 * 1000 * bits / 8 + 150_000
    for count in (1, 5, 70):
        assert_same(frozen(x[:count]), evaluate(layer, x[:count]))


@pytest.mark.parametrize(
    "first", [lambda: L.BinaryLinear(None, 70, binarize_input=False), lambda: conv(6, models.SIGNS, pad=1)]
)
def test_pixels_go_straight_to_the_integer_kernels(first):
    x = np.random.default_rng(0).integers(256, size=(5, 3, 9, 8), dtype=np.uint8)
    model = models.trained(Sequential(first(), norm(), dense(4)), x)
    frozen = reloaded(inference.freeze(model, x))
    assert_same(frozen(x), evaluate(model, x.astype(np.float32)))
    kernel, arguments = next(
        call
        for plan in frozen._compiler().arenas[0].plans
        for call in plan.groups[0].task_lists[0]
        if "dot" in call[0]
    )
    assert kernel in ("dot_packed", "dot_codes") and arguments[0].dtype == np.uint8


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("length", "group"), [(70, 32), (300, 64), (5000, 32), (40, 128)])
def test_inputs_in_groups_meet_packed_weights_that_have_none(length, group, bits):
    precision = Precision(Q.MX("int8", group), Q.Integer(bits, "channel"))
    layer, x = L.Linear(length, 37, precision=precision), normal(19, length)
    x[3, 5] = np.nan
    frozen = reloaded(inference.freeze(layer, x[:2]))
    for count in (1, 19):
        assert_same(frozen(x[:count]), evaluate(layer, x[:count]))
    plans = frozen._compiler().arenas[0].plans
    calls = [call[0] for plan in plans for each in plan.groups for call in each.task_lists[0]]
    assert "dot_packed" in calls


def test_pixels_may_be_scaled_first():
    x = np.random.default_rng(0).integers(256, size=(5, 3, 9, 8), dtype=np.uint8)
    mean = np.float32([0.4, 0.5, 0.6])[:, None, None]
    model = Sequential(lambda x: (F.cast(x, np.float32) / 255 - mean) / 0.25, conv(6, Precision.integer()))
    model(x)
    frozen = inference.freeze(model, x)
    assert_same(frozen(x), evaluate(model, x))
    assert "not planned" not in repr(frozen)


@on_x86
@pytest.mark.parametrize("mask", [None, "padding", "boolean", "constant", "constant boolean"])
@pytest.mark.parametrize("key_heads", [1, 3])
def test_attention_is_part_of_the_plan(mask, key_heads):
    layers = minilow.ChainList(*(L.Linear(12, size) for size in (12, 4 * key_heads, 4 * key_heads, 5)))
    fixed = {"constant": normal(37, 37), "constant boolean": normal(3, 1, 37) > 0}

    class Model(minilow.ChainList):
        def forward(self, x, *masks):
            q, k, v = (F.reshape(layer(x, n_batch_axes=2), (len(x), 37, -1, 4)) for layer in list(layers)[:3])
            q, k, v = (F.transpose(y, (0, 2, 1, 3)) for y in (q, k, v))
            y = F.attention(q, k, v, mask is None, *masks or [fixed.get(mask)])
            return layers[3](F.reshape(F.transpose(y, (0, 2, 1, 3)), x.shape), n_batch_axes=2)

    given = {"padding": [normal(2, 1, 1, 37)], "boolean": [normal(2, 1, 37, 37) > 0]}
    model, inputs = Model(layers), (normal(2, 37, 12), *given.get(mask, []))
    minilow.set_precision(model, Precision.bitnet())
    frozen = inference.freeze(model, inputs)
    assert "not planned" not in repr(frozen)
    with using(threads=3), minilow.using_config("train", False):
        assert_same(frozen(*inputs), model(*inputs).array)


def test_bits_cross_a_node_that_is_not_planned():
    model, x = build("groups")
    frozen = inference.freeze(model, x)
    assert repr(frozen).count("not planned") == 1
    x[1, 0, 0, 0] = np.nan
    assert_same(frozen(x), evaluate(model, x))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["joined", "bitnet", "int8", "residual"])
def test_a_value_that_is_not_finite_spreads_as_in_evaluation(name, value):
    model, x = build(name)
    frozen, clean = inference.freeze(model, x), x.copy()
    x[2].flat[5] = value
    with np.errstate(invalid="ignore"):
        assert_same(frozen(x), evaluate(model, x))
    assert_same(frozen(clean), evaluate(model, clean))


def test_results_are_the_callers_own():
    model = Lambda(lambda m, x: (y := m.a(x), y.reshape(len(x), -1), F.relu(y)), a=conv(5))
    model(x := normal(2, 3, 5, 5))
    frozen = inference.freeze(model, x)
    first = frozen(x)
    frozen(-x)
    assert_same(first, evaluate(model, x))


def test_plans_and_arenas_are_bounded_and_weights_are_laid_out_once(monkeypatch):
    monkeypatch.setattr(program, "KEPT_SHAPES", 4)
    monkeypatch.setattr("minilow.inference.frozen.KEPT_SHAPES", 4)
    model, x = build("joined", 20)
    frozen = reloaded(inference.freeze(model, x))
    frozen(x)
    weights = dict(frozen._compiler().weights)
    for count in range(1, 20):
        frozen(x[:count])
    (kept,) = frozen._compiler().arenas
    assert len(kept.plans) == 4 and frozen._compiler().weights == weights
    monkeypatch.setattr(runner, "KEPT_BYTES", 100)
    frozen(x)
    assert not frozen._compiler().arenas


@on_x86
def test_values_share_the_arena():
    model, x = minilow.models.BiRealNet(56, 10), normal(1, 3, 32, 32)
    frozen = inference.freeze(model, x)
    frozen(x)
    plan = frozen._last[1].plan
    assert plan.size < 4 * 16 * 32 * 32 * 4 < sum(plan.sizes) / 5


def test_threads_call_at_their_own_sizes():
    frozen, model, inputs = models.frozen_at_any_size("bireal")
    batches = [inputs(1 + i % 3, 4 + i % 5) for i in range(15)] * 4
    with using(threads=2), ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda batch: frozen(*batch), batches))
    for batch, *found in zip(batches, *(results[i : i + 15] for i in range(0, 60, 15))):
        assert_same(tuple(found), (evaluate(model, *batch),) * 4)


def test_a_view_beyond_its_buffer_is_refused_before_anything_runs():
    x, y = arena.placeholder((8,), np.float32), arena.placeholder((8,), np.float32)
    plan = arena.CallPlan([arena.CallGroup([[("add", (x, x, y))]])], [x], [y], arena.placeholder((1,), "f"))
    ends, tasks = [np.ones(8, "f"), np.empty(8, "f")], plan.groups[0].task_lists[0]
    run, (name, (a, b, out)) = arena.Arena().bind(plan)[0], tasks[0]
    run(ends)
    assert (ends[1] == 2).all()
    for wrong in (ends[0][:7], ends[0][::-1], np.broadcast_to(ends[0], 8)):
        with pytest.raises(ValueError, match="an array must be as large|an end must"):
            run([ends[0], wrong])
    tasks[0] = name, (a, b._replace(offset=4), out)
    with pytest.raises((TypeError, ValueError), match="buffer"):
        arena.Arena().bind(plan)
    tasks[0] = name, (a, b._replace(shape=(7,)), out)
    with pytest.raises(ValueError, match=r"b must have shape \(8\)"):
        arena.Arena().bind(plan)[0](ends)


def test_a_deleted_model_is_freed_at_once():
    model, x = build("joined")
    frozen = inference.freeze(model, x)
    frozen(x)
    compiler = weakref.ref(frozen._compiler())
    del frozen
    assert compiler() is None


def test_nodes_that_nothing_reads_are_no_fault():
    frozen = inference.freeze(Sequential(L.Linear(3, 4), F.tanh), x := normal(2, 3))
    graph = frozen._graph
    graph.nodes[-1].inputs = [0]
    np.testing.assert_array_equal(type(frozen)(graph)(x), F.tanh(x).array)
