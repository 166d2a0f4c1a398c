"""Attention, SiLU, GELU, softmax and the norms: against PyTorch, and at their edges."""

import math
import tracemalloc

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
from minilow import Variable, cuda
from minilow.functions.layer_normalization import RMSNormalization
from tests.support.function_cases import attended
from tests.support.vectors import each_vector


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_gradients(function, *arrays):
    xs = [Variable(x) for x in arrays]
    y = function(*xs)
    y.grad = cuda.get_array_module(y.array).ones_like(y.array)
    y.backward()
    return cuda.to_cpu([y.array, *(x.grad for x in xs)])


def check_vector(vector, device):
    name, names, settings = (vector.options[key] for key in ("function", "inputs", "settings"))
    inputs = dict(zip(names, vector.variables(device, *names)))
    y = (
        RMSNormalization(**settings)(*inputs.values())
        if name == "rms_norm"
        else getattr(F, name)(**inputs, **settings)
    )
    vector.backward(y)
    vector.check(y=y.array, **{f"g{key}": x.grad for key, x in inputs.items()})


@each_vector("transformer")
def test_values_and_gradients_are_pytorchs(vector, family):
    check_vector(vector, cuda.CPU)


@each_vector("transformer")
def test_so_they_are_on_each_device(vector, device):
    check_vector(vector, device)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("function", [F.silu, F.gelu, lambda x: F.gelu(x, True)])
def test_gates_at_the_ends(function, dtype, device):
    top = np.finfo(dtype).max
    x = np.array([-np.inf, -top, 0, top, np.inf, np.nan], dtype)
    y, slope = with_gradients(function, cuda.to_device(device, x))
    np.testing.assert_array_equal(y, np.array([0, 0, 0, top, np.inf, np.nan], dtype), strict=True)
    np.testing.assert_allclose(slope, [0, 0, 0.5, 1, 1, np.nan], rtol=1e-6)


@pytest.mark.parametrize("dtype, reach, tolerance", [(np.float32, 12, 1e-5), (np.float64, 35, 1e-12)])
def test_gelu_is_accurate_in_its_tail(dtype, reach, tolerance, family):
    x = np.linspace(-reach, 6, 999, dtype=dtype)
    np.testing.assert_allclose(
        F.gelu(x).array, [v * math.erfc(-v / 2**0.5) / 2 for v in x.tolist()], tolerance
    )


def test_softmax_of_infinities_and_nan(family):
    x = np.float32([[0, -np.inf, 0], [3e38, 0, -1], [0, np.nan, 1]])
    np.testing.assert_array_equal(F.softmax(x).array, [[0.5, 0, 0.5], [1, 0, 0], [np.nan] * 3])
    assert F.log_softmax(x).array[0, 1] == -np.inf


def test_rms_normalization(family):
    layer = L.RMSNormalization(2, eps=3.5)
    layer.gamma.array[1] = 2
    y = layer(np.float32([[3, -4], [0, 0], [np.nan, 1]])).array
    np.testing.assert_array_equal(y, [[0.75, -2], [0, 0], [np.nan, np.nan]])
    assert repr(layer) == "RMSNormalization(size=2, eps=3.5)"
    assert with_gradients(layer, normal(0, 2))[1].shape == (0, 2) and not layer.gamma.grad.any()
    with pytest.raises(ValueError, match=r"x and gamma must have shapes .* got \(4, 3\) and \(2,\)"):
        layer(normal(4, 3))


def test_the_last_queries_alone_give_the_end_of_the_result(family):
    q, k, v = normal(3, 2, 70, 5)
    whole = F.attention(q, k, v, causal=True).array
    for count in (1, 33):
        np.testing.assert_allclose(F.attention(q[:, -count:], k, v, True).array, whole[:, -count:], atol=1e-6)


def test_hidden_keys_do_not_count_and_a_nan_spoils_its_own_query(family):
    (q, k, v), mask = normal(3, 4, 5), np.array([True, True, False, True])
    expected = attended(q, k, v, mask=mask)
    k[2], q[1, 0], expected[1] = np.nan, np.nan, np.nan
    np.testing.assert_allclose(F.attention(q, k, v, mask=mask).array, expected, atol=1e-6)


@pytest.mark.parametrize(
    "batch, queries, keys, width", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)]
)
def test_attention_with_an_empty_axis(batch, queries, keys, width, family):
    inputs = normal(batch, queries, 5), normal(batch, keys, 5), normal(batch, keys, width)
    y, *gradients = with_gradients(lambda *xs: F.attention(*xs, causal=True), *inputs)
    assert y.shape == (batch, queries, width) and not any(x.any() for x in (y, *gradients))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_sequence_never_has_all_its_scores(dtype):
    tokens = 4096
    q, k, v = normal(3, tokens, 2).astype(dtype)
    tracemalloc.start()
    y, _, _, gv = with_gradients(lambda *xs: F.attention(*xs, causal=True), q, k, v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tokens**2 * q.itemsize / 4
    np.testing.assert_allclose(y[-40:], attended(q[-40:].astype(float), k, v, causal=True), atol=1e-5)
    np.testing.assert_allclose(gv.sum(axis=0), tokens, rtol=1e-5)  # each query's weights add up to 1


def test_joining_the_heads_copies_nothing():
    q = normal(2, 7, 3, 4).swapaxes(1, 2)
    assert all(x.swapaxes(1, 2).flags.c_contiguous for x in with_gradients(F.attention, q, q, q))


def test_attention_does_not_wait_for_the_gpu(gpu):
    q, mask = (Variable(x) for x in cuda.to_gpu([normal(2, 40, 3), normal(40, 40)]))
    with gpu.no_sync():
        F.sum(F.attention(q, q, q, True, mask)).backward()
    assert not np.triu(cuda.to_cpu(mask.grad), 1).any() and mask.grad.any()


Q = normal(2, 3, 4)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: F.attention(Q, Q[..., :3], Q), ValueError, "q, k and v must have shapes"),
        (lambda: F.attention(Q, Q, Q[:, :2]), ValueError, "q, k and v must have shapes"),
        (lambda: F.attention(Q[0, 0], Q, Q), ValueError, "q, k and v must have shapes"),
        (lambda: F.attention(Q, Q, normal(3, 3, 4)), ValueError, "axes that broadcast"),
        (lambda: F.attention(Q, Q.astype(float), Q), TypeError, "k must have the dtype of q"),
        (lambda: F.attention(Q, Q, Q, mask=np.ones((3, 3), int)), TypeError, "mask must be boolean"),
        (lambda: F.attention(Q, Q, Q, mask=np.ones((2, 2, 3, 3), bool)), ValueError, "mask must broadcast"),
        (lambda: F.attention(Q, Q, Q, np.ones((3, 3), bool)), TypeError, "causal must be"),
        (lambda: F.gelu(Q, "none"), TypeError, "approximate must be"),
        (lambda: F.silu(np.arange(3)), TypeError, "x must be float"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_mish_at_its_edges():
    y, slope = with_gradients(F.mish, np.float32([-np.inf, -3e38, 0, 3e38, np.inf, np.nan]))
    np.testing.assert_array_equal(y, np.float32([0, 0, 0, 3e38, np.inf, np.nan]))
    np.testing.assert_allclose(slope, [0, 0, 0.6, 1, 1, np.nan], rtol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotated_scores_depend_on_distance_alone(interleaved):
    q, k = normal(2, 5, 8), normal(2, 8, 5).swapaxes(1, 2)

    def scores(start):
        a, b = (F.rotary_embedding(x, np.arange(5) + start, interleaved=interleaved).array for x in (q, k))
        return a @ b.swapaxes(1, 2)

    np.testing.assert_allclose(scores(10**9), scores(0), atol=1e-5)
    assert np.array_equal(F.rotary_embedding(q, interleaved=interleaved).array[:, 0], q[:, 0])


@pytest.mark.parametrize("shape", [(0, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_rotating_nothing(shape):
    assert [y.shape for y in with_gradients(F.rotary_embedding, np.zeros(shape, np.float32))] == [shape] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((normal(2, 3),), ValueError, "even features"),
        ((normal(4),), ValueError, "tokens, features"),
        ((normal(2, 3, 4), np.arange(4)), ValueError, "positions must have shape"),
        ((normal(2, 3, 4), normal(3)), TypeError, "positions must hold integers"),
        ((normal(2, 3, 4), None, 0), ValueError, "base must be at least 1"),
    ],
)
def test_what_cannot_be_rotated(arguments, error, message):
    with pytest.raises(error, match=message):
        F.rotary_embedding(*arguments)
