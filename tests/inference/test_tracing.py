"""A frozen model gives evaluation's result or refuses, at any size."""

import contextlib
import copy
import inspect
import io
import math

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, Variable, inference
from minilow.inference.graph.expressions import as_text, substituted
from tests.inference import models
from tests.inference.models import Lambda, evaluate, normal, reloaded
from tests.inference.test_freeze import assert_same
from tests.support import release

TABLE = np.arange(600, dtype=np.float32).reshape(300, 2)
FIXTURE = release.FIXTURES / "frozen_v4.npz"
LENGTHS = 1, 2, 3, 7, 8, 9, 10, 11, 16, 17, 20, 21, 64, 127, 128, 129, 255, 256, 257, 300, 301, 1000, 1001

BAND = np.float32(abs(np.arange(300) - np.arange(300)[:, None]) < 256)


def padded(x, count):
    return F.pad(x, ((0, 0), (0, count), (0, 0)), "constant")


def in_windows(x, n):
    y = padded(x, -n % 128)
    windows = y.reshape(len(x), y.shape[1] // 128, 128, 2)
    return (windows - windows.max(2, keepdims=True)).reshape(len(x), -1, 2)[:, :n]


# Functions of x (batch, n, 2) and n, and the lengths that must work when they are frozen at 20.
OF_A_LENGTH = {
    "last ten": (lambda x, n: x[:, max(n - 10, 0) :], (11, 1000)),
    "at least": (lambda x, n: x / max(n, 8), (9, 1000)),
    "at most": (lambda x, n: x[:, : min(n, 300)], (1, 300)),
    "branch": (lambda x, n: -x if n > 128 else x, (1, 128)),
    "branch on a float": (lambda x, n: -x if n / 2 > 64.0 else x, (1, 128)),
    "branch on NumPy's number": (lambda x, n: -x if np.int64(128) < n else x, (1, 128)),
    "branch on the size": (lambda x, n: -x if x[0].size > 256 else x, (1, 128)),
    "branch on an array's shape": (lambda x, n: -x if x.array.shape[1] > 128 else x, (1, 128)),
    "branch on a later length": (lambda x, n: -x if x[:, ::2].shape[1] > 64 else x, (1, 128)),
    "parity": (lambda x, n: x[:, 1:] if n % 2 else x, (2, 1000)),
    "half, rounded up": (lambda x, n: x[:, : (n + 1) // 2], LENGTHS),
    "ceil": (lambda x, n: x[:, : math.ceil(n / 3)], LENGTHS),
    "int": (lambda x, n: x[:, : int(n * 0.75) + 1], LENGTHS),
    "round": (lambda x, n: x[:, : round(n / 2) + 1], LENGTHS),
    "square": (lambda x, n: x[:, : n * n // 9 + 1], LENGTHS),
    "a rare step": (lambda x, n: x / (n // 1000 + 1), (1, 301)),
    "the length of a tail": (lambda x, n: (tail := x[:, -10:]) / tail.shape[1], (10, 1000)),
    "positions": (lambda x, n: x + F.get_item(TABLE, np.arange(256)[:n]), (1, 256)),
    "counted positions": (lambda x, n: x + F.get_item(TABLE, np.arange(n)), (1, 300)),
    "looked up": (lambda x, n: x + F.embed_id(np.arange(256)[None, :n], TABLE), (1, 256)),
    "a NumPy table": (lambda x, n: x + TABLE[:n], (1, 300)),
    "rotated": (lambda x, n: F.rotary_embedding(x), LENGTHS),
    "rotated from a place": (lambda x, n: F.rotary_embedding(x, np.arange(n) + 5), LENGTHS),
    "padded": (lambda x, n: padded(x, -n % 5), LENGTHS),
    "padded to windows": (lambda x, n: in_windows(x, n), LENGTHS),
    "the padded length": (lambda x, n: (y := padded(x, -n % 128)) / y.shape[1], (1, 128)),
    "a rare stride": (lambda x, n: x[:, n // 128 :], (1, 1000)),
    "a band": (lambda x, n: F.matmul(BAND[:n, :n], x), (1, 257, 300)),
    "a branch on a sliced table": (lambda x, n: -x if Variable(TABLE)[:n].shape[0] > 256 else x, (1, 256)),
    "a scaled table": (lambda x, n: x + Variable(TABLE)[:n] * 2, (1, 300)),
    "all of a short table": (lambda x, n: x * F.sum(Variable(TABLE[:8])[:n]), LENGTHS),
    "a branch on a short table": (lambda x, n: -x if Variable(TABLE[:8])[:n].shape[0] < 3 else x, (3, 1000)),
    "NumPy's minimum": (lambda x, n: x[:, : np.minimum(n, 256)], (1, 256)),
    "rare operators": (lambda x, n: x[:, :+n][:, ~n + 1 :][:, : pow(n, 2, 5) + 1], LENGTHS),
    "as an int": (lambda x, n: x / n if isinstance(n, int) else x, LENGTHS),
    "plain": (lambda x, n: x[:, : len(x[0]) - 1] if x.shape[1] == len(x[0]) else x, (2, 1000)),
}


def of_a_length(name):
    return Sequential(lambda x: OF_A_LENGTH[name][0](x, x.shape[1]))


def attempt(run, *inputs):
    with contextlib.suppress(Exception):
        return run(*inputs)


def session_of(frozen, folder):
    onnxruntime = pytest.importorskip("onnxruntime")
    inference.export_onnx(frozen, None, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


@pytest.mark.parametrize("name", OF_A_LENGTH)
def test_every_length_gives_evaluations_result_or_an_error(name, tmp_path):
    model = of_a_length(name)
    frozen = reloaded(inference.freeze(model, normal(2, 20, 2), dynamic=(1,)))
    session = session_of(frozen, tmp_path)
    for n in LENGTHS:
        x = normal(2, n, 2)
        expected = attempt(evaluate, model, x)
        results = attempt(frozen, x), attempt(lambda x: session.run(None, {"input": x})[0], x)
        for y in results:
            assert y is not None or n not in OF_A_LENGTH[name][1], n
            if y is not None:
                np.testing.assert_allclose(
                    y, expected, atol=1e-4 * ("rotated" in name or "band" in name), strict=True
                )


@pytest.mark.parametrize("name", ["branch", "at most", "half, rounded up", "ceil"])
def test_an_imported_export_keeps_its_arithmetic_and_conditions(name, tmp_path):
    pytest.importorskip("onnx")
    model = of_a_length(name)
    inference.export_onnx(model, normal(2, 20, 2), tmp_path / "model.onnx", dynamic=(1,))
    imported = inference.import_onnx(tmp_path / "model.onnx")
    for n in LENGTHS:
        y = attempt(imported, x := normal(2, n, 2))
        assert y is not None or n not in OF_A_LENGTH[name][1], n
        if y is not None:
            assert_same(y, evaluate(model, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.concat([x[:, start : start + 128] for start in range(0, x.shape[1], 128)]),
        lambda x: x + np.arange(x.shape[1]) % 256,
    ],
)
def test_a_plain_length_is_tested_far_beyond_the_example(function):
    with pytest.raises(ValueError, match="cannot freeze"):
        inference.freeze(Sequential(function), normal(2, 20), dynamic=(1,))


def test_a_length_that_follows_the_batch_by_a_slice():
    model = Sequential(lambda x: x / x[::8].shape[0])
    frozen = inference.freeze(model, normal(2, 4))
    assert_same(frozen(x := normal(8, 4)), evaluate(model, x))
    with pytest.raises(ValueError, match="was frozen for"):
        frozen(normal(9, 4))


def test_a_branch_that_avoids_a_misfit():
    def joined(x):
        y = F.unpooling_2d(F.max_pooling_2d(x, 2), 2, cover_all=False)
        return x + (F.resize_images(y, x.shape[2:]) if y.shape != x.shape else y)

    frozen = inference.freeze(model := Sequential(joined), normal(1, 1, 8, 8), dynamic=(2, 3))
    assert_same(frozen(x := normal(1, 1, 4, 30)), evaluate(model, x))
    with pytest.raises(ValueError, match="was frozen for"):
        frozen(normal(1, 1, 4, 7))


def test_a_square_window_is_not_exported_as_global_pooling(tmp_path):
    model = Sequential(lambda x: F.average_pooling_2d(x, x.shape[2]))
    session = session_of(inference.freeze(model, normal(1, 1, 8, 8), dynamic=(2, 3)), tmp_path)
    assert session.run(None, {"input": normal(1, 1, 5, 5)})[0].shape == (1, 1, 1, 1)
    assert attempt(session.run, None, {"input": normal(1, 1, 5, 10)}) is None


def test_a_refusal_states_the_condition_and_its_line(tmp_path):
    model, line = Sequential(lambda x: -x if x.shape[1] > 128 else x), inspect.currentframe().f_lineno
    frozen = inference.freeze(model, normal(2, 20), dynamic=(1,))
    message = rf"x.shape\[1\] <= 128, .* test_tracing.py:{line}"
    with pytest.raises(ValueError, match=rf"\(1, 129\).*{message}"):
        frozen(normal(1, 129))
    session = session_of(frozen, tmp_path)
    with pytest.raises(Exception, match=message):
        session.run(None, {"input": normal(1, 129)})


def test_a_branch_on_the_batch_size(tmp_path):
    model = Sequential(lambda x: -x if x.shape[0] > 100 else x)
    frozen = inference.freeze(model, normal(2, 4))
    assert_same(frozen(x := normal(100, 4)), x)
    with pytest.raises(ValueError, match=r"x.shape\[0\] <= 100"):
        frozen(normal(101, 4))
    with pytest.raises(ValueError, match=r"cannot freeze.*x.shape\[0\] <= 100"):
        inference.freeze(model, normal(101, 4))
    never_alone = inference.freeze(Sequential(lambda x: -x if x.shape[0] == 1 else F.relu(x)), normal(2, 4))
    with pytest.raises(ValueError, match=r"x.shape\[0\] != 1"):
        inference.export_c(never_alone, None, tmp_path / "c")
    with pytest.raises(ValueError, match=r"x.shape\[0\] != 1"):
        inference.export_onnx(never_alone, None, tmp_path / "model.onnx", format="qonnx")


def test_a_dense_layer_does_not_take_a_larger_image_for_more_samples(tmp_path):
    model = Sequential(L.Convolution2D(1, 2, 3, pad=1), lambda x: F.max_pooling_2d(x, 2, cover_all=False))
    model.append(L.Linear(512, 10))
    frozen = inference.freeze(model, normal(1, 1, 32, 32), dynamic=(2, 3))
    assert_same(frozen(x := normal(1, 1, 33, 32)), evaluate(model, x))
    with pytest.raises(ValueError, match="x cannot have"):
        frozen(normal(1, 1, 64, 64))
    assert attempt(session_of(frozen, tmp_path).run, None, {"input": normal(1, 1, 64, 64)}) is None


def test_an_exported_transformer_refuses_to_pass_its_context(tmp_path):
    frozen, _, inputs = models.frozen_at_any_size("cache")
    session, past = session_of(frozen, tmp_path), inputs(1, 14)[1]
    assert past.shape[3] == 13
    given = {"input1": past, "input2": past}
    assert session.run(None, given | {"input0": np.int32([[1]])})[0].shape[1] == 1
    with pytest.raises(Exception, match="<= 14"):
        session.run(None, given | {"input0": np.int32([[1, 2, 3]])})


def changed_in_place(x):
    (h := x + 1).array[...] *= 2
    return h


def caught(x):
    with contextlib.suppress(Exception):
        return x / x.array.max()
    return x


@pytest.mark.parametrize(
    ("function", "lines_down"),
    [
        (lambda x: x / 255 if x.array.max() > 100 else x, 1),
        (lambda x: x * (x.data > 0), 1),
        (lambda x: Variable(np.tanh(x.array)), 1),
        (lambda x: x + np.asarray(x.array).sum(), 1),
        (lambda x: x + x[0, 0].item(), 1),
        (lambda x: x + float(F.mean(x).array), 1),
        (lambda x: x if (x < 99).all() else -x, 1),
        (lambda x: x * np.where(x < 99, 1, 0), 1),
        (lambda x: x[x > 0], 1),
        (changed_in_place, 2),
        (caught, 3),
    ],
)
def test_reading_the_data_is_an_error_that_names_the_line(function, lines_down):
    line = function.__code__.co_firstlineno + lines_down - 1
    with pytest.raises(ValueError, match=f"at test_tracing.py:{line}, in /0, .* reads data"):
        inference.freeze(Sequential(F.relu, Sequential(function)), normal(1, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.tanh(x.array),
        lambda x: F.tanh(Variable(x.data)),
        lambda x: x * x.array,
        lambda x: F.tanh(copy.deepcopy(x)),
        lambda x: x + x.xp.ones_like(x.array),
        lambda x: x + minilow.cuda.get_array_module(x.array).ones(x.array.shape, x.array.dtype),
        lambda x: x.reshape(len(x.array), np.prod(x.shape[1:])),
        lambda x: minilow.report({"h": x}) or (f"{x.array!r} {x}" and -x),
    ],
)
def test_an_array_may_be_passed_on_and_asked_for_its_shape(function):
    model, x = Sequential(F.relu, function), normal(5, 4)
    assert_same(inference.freeze(model, x[:1])(x), evaluate(model, x))


def test_hooks_may_read_the_data():
    seen = []

    class Peak(minilow.LinkHook):
        def forward_postprocess(self, args):
            seen.append(float(args.out.array.max()))

    class Sum(minilow.FunctionHook):
        def forward_preprocess(self, function, in_data):
            seen.append(float(in_data[0].sum()))

    model, x = Sequential(L.Linear(4, 3).add_hook(Peak())), normal(5, 4)
    with Sum():
        frozen = inference.freeze(model, x)
    assert seen and np.isfinite(seen).all()
    assert_same(frozen(x), evaluate(model, x))


def test_what_a_model_keeps_from_a_trace_is_plain_afterwards():
    kept = []
    inference.freeze(Lambda(lambda m, x: kept.append((x.shape[0], x)) or -x), normal(1, 4))
    n, x = kept[0]
    assert type(n + 1) is int and n == 2
    assert type(x.array) is np.ndarray and [type(n) for n in x.shape] == [int, int]


def test_expressions():
    half = ("//", ("+", ("axis", 0, 1), 1), 2)
    assert substituted(half, lambda value, axis: 7) == 4
    assert as_text(("<", half, 9), lambda value, axis: "n") == "(n + 1) // 2 < 9"
    for vast in (("**", 9, ("**", 9, 9)), ("*", 2**64, 2), ("//", 1, 0)):
        with pytest.raises(ValueError, match="arithmetic on a length"):
            substituted(vast, max)
    for damaged in (("round", 3, -(10**7)), ("&", 1, 0.5), 10**400, ("exec", 1, 2)):
        with pytest.raises(ValueError):
            substituted(damaged, max)


def test_a_version_4_file_keeps_its_conditions():
    stored = np.load(FIXTURE)
    frozen = inference.load(io.BytesIO(stored["model"]))
    assert_same(frozen(stored["x"]), stored["y"])
    with pytest.raises(ValueError, match="<= 128"):
        frozen(normal(1, 129, 2))


if __name__ == "__main__":
    model, x = Sequential(*of_a_length("branch"), *of_a_length("half, rounded up")), normal(3, 9, 2)
    file = models.saved(inference.freeze(model, normal(2, 20, 2), dynamic=(1,)))
    np.savez_compressed(FIXTURE, model=np.frombuffer(file, np.uint8), x=x, y=evaluate(model, x))
