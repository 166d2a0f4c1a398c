"""Recurrent layers against a loop of linear layers, and their edge cases."""

import copy
import dataclasses
import gc
import tracemalloc

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda, optimizers, serializers
from minilow.kernels.matmul import table
from tests.support.cases import as_tuple
from tests.support.families import NATIVE, using

CELLS = ("lstm", "gru", "tanh", "relu")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def step(cell, x, state):
    """One step from ordinary functions."""
    precision = hidden = cell.precision
    if hasattr(cell, "hidden_input_quantizer"):
        hidden = dataclasses.replace(precision, input=cell.hidden_input_quantizer)
    if hasattr(cell, "hidden_weight_quantizer"):
        hidden = dataclasses.replace(hidden, weight=cell.hidden_weight_quantizer)
    a = F.linear(x, cell.Wx, cell.bx, precision=precision)
    k = F.linear(state[0], cell.Wh, cell.bh, precision=hidden)
    if cell.cell == "lstm":
        i, f, g, o = F.split_axis(a + k, 4, 1)
        c = F.sigmoid(f) * state[1] + F.sigmoid(i) * F.tanh(g)
        return F.sigmoid(o) * F.tanh(c), c
    if cell.cell == "gru":
        (ar, az, an), (kr, kz, kn) = F.split_axis(a, 3, 1), F.split_axis(k, 3, 1)
        z = F.sigmoid(az + kz)
        return ((1 - z) * F.tanh(an + F.sigmoid(ar + kr) * kn) + z * state[0],)
    return ((F.tanh if cell.cell == "tanh" else F.relu)(a + k),)


def unrolled(rnn, x, state, lengths):
    """A one-layer RNN, a step at a time on the active rows."""
    outputs, ends = [], []
    for direction, cell in enumerate(rnn.cells):
        states, ys = [part[direction] for part in as_tuple(state)], {}
        for t in range(len(x))[:: -1 if direction else 1]:
            active = np.flatnonzero(t < np.array(lengths))
            place = np.eye(len(lengths), dtype=x.dtype)[:, active]
            new = step(cell, x[t][active], [part[active] for part in states])
            states = [place @ n + (1 - place.sum(1, keepdims=True)) * old for n, old in zip(new, states)]
            ys[t] = place @ new[0]
        outputs.append(F.stack([ys[t] for t in range(len(x))]))
        ends.append(states)
    return F.concat(outputs, 2), tuple(F.stack(parts) for parts in zip(*ends))


def results(call, rnn, x, lengths):
    """Return the outputs, and the gradients of x, the states and the parameters."""
    shape = len(rnn.cells), x.shape[1], rnn.hidden_size
    arrays = [x, *normal(1 + (rnn.cell == "lstm"), *shape, dtype=x.dtype)]
    x, *states = inputs = [Variable(cuda.to_device(rnn.device, array)) for array in arrays]
    y, state = call(rnn, x, tuple(states) if len(states) == 2 else states[0], lengths)
    outputs = [y, *as_tuple(state)]
    weights = [normal(i + 1, *out.shape, dtype=x.dtype)[0] for i, out in enumerate(outputs)]
    rnn.cleargrads()
    sum(F.sum(out * cuda.to_device(rnn.device, w)) for out, w in zip(outputs, weights)).backward()
    return cuda.to_cpu([*(out.array for out in outputs), *(v.grad for v in [*inputs, *rnn.params()])])


def assert_matches_the_loop(rnn, x, lengths, device=-1, tolerance=2e-5):
    rnn(normal(2, 9, x.shape[2], dtype=x.dtype))  # quantisers with parameters start from this
    expected = results(unrolled, copy.deepcopy(rnn), x, lengths)
    for got, wanted in zip(results(L.RNN.forward, rnn.to_device(device), x, lengths), expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * abs(wanted).max())


class Halved(Q.BFP):
    def quantize(self, x):
        return super().quantize(x) / 2


# Products of the first are off the second's ties, where the last bit of a sum would decide.
SCALED, BLOCK = Q.Float("e4m3", scaling="tensor"), Q.BFP(4, "tensor")
PRECISIONS = {
    "float": None,
    "ordered": Precision(accumulate="ordered"),
    "tiled": Precision.bfp(4, tile=3, rounding="rne"),
    "tensor": Precision.bfp(4, tile=0, rounding="rne"),
    "per_sample": Precision.bfp(4, "per_sample", rounding="rne"),
    "every slot": Precision(SCALED, SCALED, BLOCK, SCALED, BLOCK, BLOCK),
    "mx": Precision(*[Q.MX("e2m3", 4)] * 4),
    "binary": Precision.binary(),
    "xnor": Precision.xnor(),
    "scaled bits": Precision(Q.XNOR(), Q.DoReFa(), grad_output=Q.Integer(4)),
    "surrogates": Precision(Q.DoReFaActivation(3), Q.DoReFa(3), Q.DoReFaActivation(3)),
    "subclass": Precision(Halved(4), Halved(4), grad_output=Halved(4)),
}


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("name", PRECISIONS)
def test_every_precision_acts_on_each_step_alone(name, cell):
    rnn = L.RNN(7, 5, 1, cell, bidirectional=True, precision=PRECISIONS[name])
    assert_matches_the_loop(rnn, normal(4, 5, 7), [4, 0, 2, 4, 3])


@pytest.mark.parametrize("name", ["ordered", "tiled", "every slot", "binary", "xnor"])
def test_lengths_and_precisions_on_the_gpu(gpu, name):
    rnn = L.RNN(7, 5, 1, "gru", bidirectional=True, precision=PRECISIONS[name])
    assert_matches_the_loop(rnn, normal(3, 4, 7), [3, 1, 0, 3], device=0)


@pytest.mark.parametrize("name", ["float", "tiled", "binary"])
def test_a_large_batch_on_every_family(family, name):
    rnn = L.RNN(30, 26, nobias=name == "binary", precision=PRECISIONS[name])
    assert_matches_the_loop(rnn, normal(3, 14, 30), [3] * 13 + [1])


TILES, BYTES, ROWS = Q.BFP(5, "tile", 12), Q.Integer(6), Q.Integer(4, "channel")
# Each precision, and which products are integer ones: those that give y, the gradient of x, and that of W.
INTEGERS = {
    "tiled": (Precision(TILES, TILES, grad_output=TILES), "yxW"),
    "tensor": (Precision.bfp(5, tile=0, rounding="rne"), "yxW"),
    "samples": (Precision(Q.BFP(5), TILES, grad_output=Q.BFP(5)), "yx"),
    "mx": (Precision(*[Q.MX("int8", 8)] * 2, grad_output=Q.MX("int8", 8)), "y"),
    "integer": (Precision(BYTES, Q.Ternary(), grad_output=BYTES), "yxW"),
    "channels": (Precision(BYTES, ROWS, grad_output=BYTES), "yW"),
    "unsigned": (Precision(Q.DoReFaActivation(8), Q.DoReFa(3), grad_output=BYTES), "yxW"),
    "fixed": (Precision(Q.Fixed(6, 4), Q.Fixed(6, 6), grad_output=Q.Fixed(8, 4)), "yxW"),
    "sums": (Precision(BYTES, ROWS, grad_sums=BYTES), "yxW"),
    "sums of tokens": (Precision(Q.Integer(6, "token"), ROWS, grad_output=TILES, grad_sums=BYTES), "yxW"),
    "sums of tiles": (Precision(TILES, TILES, grad_sums=BYTES), "yxW"),
    "sums of bits": (dataclasses.replace(Precision.xnor(), grad_sums=BYTES), "yxW"),
    "learned": (dataclasses.replace(Precision.integer(4, 4), grad_sums=BYTES), "yxW"),
    "zero point": (Precision(Q.LearnedInteger(5, asymmetric=True), Q.Ternary(), grad_output=BYTES), "yx"),
    "shares": (Precision(TILES, TILES, grad_output=TILES, grad_weight=TILES), "yxW"),
}
LENGTHS = [3] * 17 + [0, 2, 1, 2]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_act_on_each_step_alone(name, cell):
    rnn = L.RNN(15, 13, 1, cell, bidirectional=True, precision=INTEGERS[name][0])
    assert_matches_the_loop(rnn, normal(3, 21, 15), LENGTHS)


@pytest.mark.parametrize("name", ["tiled", "mx", "unsigned", "sums of tokens", "zero point"])
def test_integers_on_the_gpu(gpu, name):
    rnn = L.RNN(9, 8, 1, "gru", precision=INTEGERS[name][0])
    assert_matches_the_loop(rnn, normal(2, 9, 9), [2] * 8 + [1], device=0)


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_products_are_planned_once_for_all_steps(name, monkeypatch):
    precision, integers = INTEGERS[name]
    rnn, x = L.RNN(15, 13, precision=precision), normal(3, 21, 15)
    rnn(x)
    used, plan = [], table.look_up
    monkeypatch.setattr(table, "look_up", lambda *args: used.append((found := plan(*args)).kernel) or found)
    results(L.RNN.forward, rnn, x, LENGTHS)
    planned = "yyxx" + "WW" * (3 if precision.grad_weight else 1)
    assert [kernel in ("int8", "popcount") for kernel in used] == [each in integers for each in planned]


@pytest.mark.parametrize("name", ["tiled", "integer", "fixed", "sums"])
def test_nan_reaches_the_weights_gradient_through_codes(name):
    rnn, x = L.RNN(15, 13, precision=INTEGERS[name][0]), normal(3, 21, 15)
    x[2, 5, 3] = np.nan
    results(L.RNN.forward, rnn, x, None)
    assert np.isnan(rnn.cells[0].Wx.grad[:, 3]).all()


def test_float64_has_codes_under_grad_sums():
    rnn = L.RNN(15, 13, precision=INTEGERS["sums"][0])
    x = normal(3, 21, 15)
    expected = results(L.RNN.forward, rnn, x, LENGTHS)[0]
    state = tuple(normal(2, 1, 21, 13).astype(np.float64))
    y = rnn(x.astype(np.float64), state, LENGTHS)[0]
    assert y.dtype == np.float64
    np.testing.assert_array_equal(y.array, expected)


@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-2), (np.float64, 1e-12)])
@pytest.mark.parametrize("cell", CELLS)
def test_dtypes(device, cell, dtype, tolerance):
    rnn = L.RNN(3, 4, 1, cell)
    for param in rnn.params():
        param.array = param.array.astype(dtype)
    assert_matches_the_loop(rnn, normal(3, 2, 3, dtype=dtype), [3, 3], device, tolerance)


def test_binary_layers_multiply_no_floats(monkeypatch):
    used, plan = set(), table.look_up
    monkeypatch.setattr(table, "look_up", lambda *args: used.add((found := plan(*args)).kernel) or found)
    results(L.RNN.forward, L.RNN(64, 64, precision=Precision.binary()), normal(4, 16, 64), None)
    assert used == {"popcount", "sum table"}  # forward, and backward


@pytest.mark.skipif(not NATIVE, reason="only the compiled kernels share the GPU's exp and tanh")
def test_ordered_layers_give_the_same_bits_on_both_devices(gpu):
    rnn, x = L.RNN(7, 5, 2, precision=PRECISIONS["ordered"]), normal(5, 13, 7)
    here = results(L.RNN.forward, rnn, x, None)
    assert all(map(np.array_equal, here, results(L.RNN.forward, rnn.to_gpu(), x, None)))


def test_padding_affects_nothing_and_gets_no_gradient():
    rnn, x = L.BFPLSTM(3, 4, 2, bidirectional=True, rounding="rne"), normal(4, 2, 3)
    clean = results(L.RNN.forward, rnn, x, [2, 3])
    x[2:, 0], x[3:] = np.nan, 1e30
    for got, expected in zip(results(L.RNN.forward, rnn, x, Variable(np.int32([2, 3]))), clean):
        np.testing.assert_array_equal(got, expected)
    assert not clean[0][2:, 0].any() and not clean[3][2:, 0].any()


def test_stochastic_results_do_not_depend_on_the_threads():
    rnn, outcomes = L.BFPLSTM(64, 128), []
    for threads, seed in [(1, 0), (3, 0), (3, 1)]:
        minilow.random.seed(seed)
        with using(threads=threads):
            outcomes.append(results(L.RNN.forward, rnn, normal(2, 70, 64), None))
    assert all(map(np.array_equal, outcomes[0], outcomes[1]))
    assert not np.array_equal(outcomes[0][0], outcomes[2][0])


def test_each_step_draws_afresh_and_evaluation_draws_nothing():
    rnn = L.RNN(16, 16, 1, "tanh", precision=Precision(Q.BFP(2, rounding="stochastic")))
    rnn.cells[0].Wh.array[...] = 0
    x = np.broadcast_to(normal(2, 16), (2, 2, 16))
    assert not np.array_equal(*rnn(x)[0].array)
    before = minilow.random.get_state()
    with minilow.using_config("train", False):
        np.testing.assert_array_equal(*rnn(x)[0].array)
    np.testing.assert_array_equal(minilow.random.get_state(), before)


def test_the_cell_is_one_step_of_the_layer():
    rnn, cell = L.BFPLSTM(3, 4, rounding="rne"), L.BFPLSTMCell(None, 4, rounding="rne")
    cell.copyparams(rnn.cells[0])
    x, state = normal(3, 2, 3), None
    y, (_, c) = rnn(x)
    for t in range(3):
        state = cell(x[t], state)
        np.testing.assert_allclose(state[0].array, y.array[t], atol=1e-6)
    np.testing.assert_allclose(state[1].array, c.array[0], atol=1e-6)


def test_batch_first_with_one_block_and_no_initial_state():
    rnn, x, zeros = L.BFPLSTM(3, 4, 2, tile=0, rounding="rne"), normal(5, 2, 3), np.zeros((2, 2, 4), "f")
    y, (h, _) = rnn(x, (zeros, zeros))
    rnn.batch_first = True
    swapped, (same_h, _) = rnn(x.swapaxes(0, 1))
    np.testing.assert_array_equal(swapped.array.swapaxes(0, 1), y.array)
    np.testing.assert_array_equal(same_h.array, h.array)


def test_dropout_acts_between_layers_in_training():
    rnn, x = L.RNN(50, 50, 2, "relu", dropout=0.5, nobias=True), np.ones((4, 8, 50), np.float32)
    for cell in rnn.cells:
        cell.Wx.array[...], cell.Wh.array[...] = np.eye(50), 0
    y, h = rnn(x)
    assert set(np.unique(y.array)) == {0, 2} and abs(y.array.mean() - 1) < 0.1 and (h.array[0] == 1).all()
    with minilow.using_config("train", False):
        assert (rnn(x)[0].array == 1).all()


def test_precision_switches_and_bounds_reach_the_cells(tmp_path):
    rnn, x = L.RNN(3, 4, 2), normal(3, 2, 3)
    plain = rnn(x)[0].array
    minilow.set_precision(rnn, Precision.binary(), exclude=["/cells/0"])
    assert [cell.Wh.bounds for cell in rnn.cells] == [None, (-1, 1)] and rnn.cells[1].bh.bounds is None
    rnn.precision = Precision.xnor()
    assert not np.allclose(rnn(x)[0].array, plain)
    assert rnn.cells[0].input_quantizer.tau.shape == (3,) and rnn.cells[0].hidden_input_quantizer.initialized
    rnn.quantize_input = rnn.quantize_weight = False
    serializers.save_npz(tmp_path / "rnn.npz", rnn)
    loaded = L.RNN(None, 4, 2, precision=Precision.xnor())
    serializers.load_npz(tmp_path / "rnn.npz", loaded)
    np.testing.assert_array_equal(loaded(x)[0].array, plain)
    loaded.precision = None
    assert len(list(loaded.params())) == 8


@pytest.mark.parametrize("shape, lengths", [((0, 2, 3), None), ((3, 0, 3), []), ((3, 2, 3), [0, 0])])
def test_no_step_carries_the_state(shape, lengths):
    h = normal(2, shape[1], 4)
    y, last = L.RNN(3, 4, 2, "gru")(np.ones(shape, np.float32), h, lengths)
    np.testing.assert_array_equal(y.array, np.zeros((*shape[:2], 4)))
    np.testing.assert_array_equal(last.array, h)


@pytest.mark.parametrize("cell", CELLS)
def test_nan_spreads_along_its_own_sequence(device, cell):
    x = normal(3, 2, 3)
    x[1, 0, 0] = np.nan
    y = cuda.to_cpu(L.RNN(3, 4, 1, cell).to_device(device)(cuda.to_device(device, x))[0].array)
    assert np.isnan(y).mean(axis=2).tolist() == [[0, 0], [1, 0], [1, 0]]


def test_memory_is_flat_when_the_graph_is_cut_every_35_steps():
    cell, x, state, loss, sizes = L.BFPLSTMCell(8, 8), normal(2, 8), None, 0, []
    optimizer = optimizers.BFPOptimizer(optimizers.Adam(), 7, 15).setup(cell)
    gc.disable()
    try:
        for t in range(1, 1001):
            state = cell(x, state)
            loss = loss + F.sum(state[0])
            if t % 35 == 0:
                optimizer.update(lambda total=loss: total)
                loss.unchain_backward()
                loss = 0
                if t >= 805:
                    tracemalloc.start()
                    sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        gc.enable()
        tracemalloc.stop()
    assert sizes[-1] < sizes[2] + 50_000  # 35 steps hold ten times that


X, H = np.ones((3, 2, 5), np.float32), np.ones((1, 2, 4), np.float32)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: L.RNN(5, 4, cell="elman"), ValueError, "cell must be one of"),
        (lambda: L.RNN(5, 0), ValueError, "hidden_size"),
        (lambda: L.RNN(5, 4, 0), ValueError, "n_layers"),
        (lambda: L.RNN(5, 4, dropout=1), ValueError, "dropout"),
        (lambda: L.RNN(5, 4, precision="bfp"), TypeError, "precision"),
        (lambda: L.BFPLSTM(5, 4, mant_bits=0), ValueError, "mant_bits"),
        (lambda: L.RNN(6, 4)(X), ValueError, "in_size=6"),
        (lambda: L.RNN(5, 4)(X[0]), ValueError, "time, batch"),
        (lambda: L.BFPLSTMCell(5, 4)(X), ValueError, "batch, in_size"),
        (lambda: L.RNN(5, 4)(X.astype(int)), TypeError, "x must be float"),
        (lambda: L.RNN(5, 4)(X, H), TypeError, r"pair \(h, c\)"),
        (lambda: L.RNN(5, 4, cell="gru")(X, (H, H)), TypeError, "one array h"),
        (lambda: L.RNN(5, 4)(X, (H, H[0])), ValueError, "state c must have shape"),
        (lambda: L.RNN(5, 4)(X, (H.astype("d"), H)), TypeError, "state h"),
        (lambda: L.RNN(5, 4)(X, None, [1, 4]), ValueError, "lengths must be 2 numbers from 0 to 3"),
        (lambda: L.RNN(5, 4)(X, None, [1]), ValueError, "lengths"),
        (lambda: L.RNN(5, 4)(X, None, [1.5, 2]), TypeError, "lengths"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
