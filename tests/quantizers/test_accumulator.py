"""Narrow accumulators, against a loop over the terms."""

import dataclasses

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda
from tests.support.families import FAMILIES, using

F32 = np.float32
OVERFLOWS = pytest.mark.parametrize("overflow", ["wrap", "saturate"])


def asymmetric(bits, step, zero):
    quantizer = Q.LearnedInteger(bits, signed=False, asymmetric=True)
    quantizer.step = step
    quantizer.zero_point[...], quantizer.initialized = zero, True
    return quantizer


# A quantiser, and the value of its integer 1.
FORMATS = {
    "signs": lambda: (Q.Sign(), 1),
    "steps": lambda: (Q.Step(), 1),
    "int4": lambda: (Q.Fixed(4, 2), 1 / 4),
    "int8": lambda: (Q.Fixed(8, 6), 1 / 64),
    "uint8": lambda: (Q.Fixed(8, 6, signed=False), 1 / 64),
    "zero point": lambda: (asymmetric(4, 0.5, 5), 1 / 2),
    "odd": lambda: (Q.DoReFa(3), 1 / 7),
}
PAIRS = pytest.mark.parametrize(
    ("left", "right", "bits"),
    [
        *[("signs", "signs", 3), ("steps", "int4", 4), ("int4", "signs", 5), ("int8", "int8", 14)],
        *[("uint8", "uint8", 13), ("zero point", "zero point", 4), ("int4", "odd", 6)],
    ],
)


def summed(terms, bits, overflow):
    """Add along the last axis."""
    limit, total = 2 ** (bits - 1), 0
    for term in np.moveaxis(terms, -1, 0):
        total = total + term
        total = (total + limit) % (2 * limit) - limit if overflow == "wrap" else total.clip(-limit, limit - 1)
    return total


def setting(left, right, bits, overflow, *shapes):
    """Return a precision, x and W, their integers, and the value of the sum 1."""
    rng = np.random.default_rng(bits)
    (of_x, a), (of_W, w) = FORMATS[left](), FORMATS[right]()
    x, W = (rng.standard_normal(shape, F32) for shape in shapes)
    integers = [np.rint(q(v).array / unit).astype(np.int64) for q, v, unit in ((of_x, x, a), (of_W, W, w))]
    return Precision(of_x, of_W, accumulate=Q.Accumulator(bits, overflow)), x, W, *integers, a, w


@pytest.mark.parametrize(("overflow", "expected"), [("wrap", 100), ("saturate", 27)])
@pytest.mark.parametrize("dtype", [np.float16, F32, np.float64])
def test_the_documented_terms(overflow, expected, dtype):
    precision = Precision(Q.Fixed(8, 0), Q.Fixed(8, 0), accumulate=Q.Accumulator(8, overflow))
    x, W, b = np.array([[100, 100, -100]], dtype), np.ones((1, 3), dtype), np.array([1000], dtype)
    y = F.linear(x, W, b, precision=precision).array
    np.testing.assert_array_equal(y, np.array([[expected + 1000]], dtype), strict=True)


@OVERFLOWS
@PAIRS
@pytest.mark.parametrize("family", FAMILIES)
def test_batched_products(family, left, right, bits, overflow):
    precision, x, W, X, V, a, w = setting(left, right, bits, overflow, (2, 1, 13, 70), (3, 70, 37))
    terms = X[..., :, None, :] * V.mT[..., None, :, :]
    expected = summed(terms, bits, overflow)
    assert (expected != terms.sum(-1)).any()
    with using(family, threads=3):
        np.testing.assert_allclose(F.matmul(x, W, precision=precision).array, expected * a * w, rtol=3e-7)


@OVERFLOWS
@PAIRS
@pytest.mark.parametrize(("groups", "pad_value"), [(1, 0), (2, 1), (3, -1)])
def test_convolutions(left, right, bits, overflow, groups, pad_value):
    precision, x, W, X, V, a, w = setting(left, right, bits, overflow, (2, 5 * groups, 8, 9), (6, 5, 3, 2))
    geometry = {"stride": (1, 2), "pad": (2, 1), "dilate": (2, 1), "groups": groups, "pad_value": pad_value}
    b = np.arange(6, dtype=F32)
    if (left, pad_value) == ("uint8", -1):
        with pytest.raises(ValueError, match="pad_value must be one of the input's levels"):
            F.convolution_2d(x, W, b, **geometry, precision=precision)
        return
    padded = np.pad(X, [(0, 0), (0, 0), (2, 2), (1, 1)], constant_values=round(pad_value / a))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 2), (2, 3))[:, :, :, ::2, ::2]
    rows = windows.transpose(0, 2, 3, 1, 4, 5).reshape(2, 8, 5, groups, 1, -1)
    sums = summed(rows * V.reshape(groups, 6 // groups, -1), bits, overflow).reshape(2, 8, 5, 6)
    y = F.convolution_2d(x, W, b, **geometry, precision=precision).array
    np.testing.assert_allclose(y.transpose(0, 2, 3, 1), sums * a * w + b, rtol=1e-6, atol=1e-6)


@OVERFLOWS
@pytest.mark.parametrize("bits", [16, 24, 25, 32])
@pytest.mark.parametrize("family", FAMILIES[:1])
def test_sums_beyond_float32_and_int32(family, bits, overflow):
    x = np.repeat(F32([[255, 255, 1]]), [70_001, 31, 3], axis=1)
    W = np.repeat(F32([[127, -128, 1]]), [70_001, 31, 3], axis=1)
    precision = Precision(
        Q.Fixed(8, 0, signed=False), Q.Fixed(8, 0), accumulate=Q.Accumulator(bits, overflow)
    )
    limit, rest = 2 ** (bits - 1), 3 - 31 * 255 * 128
    wrapped, saturated = (
        (70_001 * 255 * 127 + rest + limit) % (2 * limit) - limit,
        max(limit - 1 + rest, 3 - limit),
    )
    with using(family):
        assert F.linear(x, W, precision=precision).array == F32(wrapped if overflow == "wrap" else saturated)


@OVERFLOWS
@pytest.mark.parametrize("batch", [2, 16])
def test_a_recurrent_layer_is_its_products_at_each_step(overflow, batch):
    precision = Precision(Q.Fixed(6, 4), Q.Fixed(6, 6), accumulate=Q.Accumulator(8, overflow))
    cell = L.RNN(20, 24, 1, "tanh", precision=precision)
    x, h = np.random.default_rng(0).standard_normal((3, batch, 20), F32), np.zeros((batch, 24), F32)
    (c,), ys = cell.cells, cell(x)[0].array
    for step, y in zip(x, ys):
        sums = F.linear(step, c.Wx, c.bx, precision=precision) + F.linear(h, c.Wh, c.bh, precision=precision)
        np.testing.assert_allclose(y, np.tanh(sums.array), atol=1e-6)
        h = y


@OVERFLOWS
@pytest.mark.parametrize("grad_sums", [None, Q.Integer(8)])
def test_the_gradient_ignores_overflow(overflow, grad_sums):
    narrow, x, W, *_ = setting("int4", "int8", 6, overflow, (2, 3, 6, 6), (4, 3, 3, 3))
    results = []
    for accumulate in (narrow.accumulate, "fast"):
        precision = dataclasses.replace(narrow, accumulate=accumulate, grad_sums=grad_sums)
        inputs = Variable(x), Variable(W)
        y = F.convolution_2d(*inputs, precision=precision)
        F.sum(y * x[:, :1, :4, :4]).backward()
        results.append([y.array, *(v.grad for v in inputs)])
    assert [np.array_equal(*pair) for pair in zip(*results)] == [False, True, True]


@OVERFLOWS
def test_nan_stays_in_its_row_and_empty_batches_pass(overflow):
    precision, x, W, *_ = setting("int4", "int4", 4, overflow, (3, 9), (2, 9))
    x[1, 4] = np.nan
    assert np.isnan(F.linear(x, W, precision=precision).array).tolist() == [[n == 1] * 2 for n in range(3)]
    assert F.linear(x[:0], W, precision=precision).shape == (0, 2)
    assert F.convolution_2d(x[:0, :, None, None], W[..., None, None], precision=precision).shape == (
        0,
        2,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("input", "weight", "message"),
    [
        (
            None,
            Q.Sign(),
            "the input must be bits or integers of at most 8 bits under an Accumulator, got floats",
        ),
        (Q.Sign(), Q.Float("e4m3"), "the weight must be bits or integers"),
        (Q.Fixed(12, 4), Q.Sign(), "the input must be bits or integers of at most 8 bits"),
        (Q.Integer(8, "token"), Q.Sign(), "the input must have one scale .* each pixel"),
        (Q.Sign(), Q.MX("int8"), "the weight must"),
        (Q.DoReFa(2), Q.Sign(), "the input must have one whole zero point"),
    ],
)
def test_other_operands_raise(input, weight, message):
    x, W = np.random.default_rng(0).standard_normal((2, 2, 64, 3, 3), F32)
    with pytest.raises(ValueError, match=message):
        F.convolution_2d(x, W, precision=Precision(input, weight, accumulate=Q.Accumulator(32)))


@pytest.mark.parametrize("arguments", [(1,), (33,), (8.0,), (8, "clip")])
def test_bad_settings(arguments):
    with pytest.raises((TypeError, ValueError), match="bits|overflow"):
        Q.Accumulator(*arguments)


def test_a_switched_off_operand_sets_it_aside():
    precision, x, *_ = setting("int4", "int4", 4, "wrap", (3, 9), (2, 9))
    layer = L.Linear(9, 2, precision=precision)
    layer.quantize_input = False
    expected = F.linear(x, layer.W, layer.b, precision=Precision(weight=precision.weight))
    np.testing.assert_array_equal(layer(x).array, expected.array)


def test_a_hardware_format_trains_under_plain_adam():
    precision = Precision(
        Q.LearnedInteger(4, signed=False, power_of_two=True),
        Q.LearnedInteger(4, "channel", signed=True, power_of_two=True),
        accumulate=Q.Accumulator(16),
    )
    rng = np.random.default_rng(0)
    x = rng.random((256, 400), F32)
    t = (x[:, :8].sum(1) > x[:, 8:16].sum(1)).astype(np.int32)
    model = minilow.Sequential(L.Linear(400, 32), F.relu, L.Linear(32, 2))
    minilow.set_precision(model, precision)
    optimizer = minilow.optimizers.Adam(3e-3).setup(model)
    for _ in range(150):
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))
    assert F.accuracy(model(x), t).array > 0.95


@OVERFLOWS
@PAIRS
def test_the_gpu_gives_the_same_bits(gpu, left, right, bits, overflow):
    precision, x, W, *_ = setting(left, right, bits, overflow, (2, 10, 5, 6), (6, 5, 3, 3))

    def products(x, W):
        images = F.convolution_2d(x, W, pad=1, groups=2, pad_value=1, precision=precision)
        return images.array, F.linear(x.reshape(-1, 30), W.reshape(-1, 30), precision=precision).array

    expected = products(x, W)
    for quantizer in (precision.input, precision.weight):
        if isinstance(quantizer, minilow.Link):
            quantizer.to_gpu()
    for got, wanted in zip(products(cuda.to_gpu(x), cuda.to_gpu(W)), expected):
        np.testing.assert_array_equal(got.get(), wanted)


@OVERFLOWS
def test_the_gpu_does_not_wait(gpu, overflow):
    precision, x, W, *_ = setting("int4", "signs", 4, overflow, (2, 5, 5, 6), (6, 5, 3, 3))
    expected, on_gpu = F.convolution_2d(x, W, pad=1, precision=precision), (cuda.to_gpu(x), cuda.to_gpu(W))
    with gpu.no_sync():
        y = F.convolution_2d(*on_gpu, pad=1, precision=precision)
    np.testing.assert_array_equal(y.array.get(), expected.array)


def test_calibration_and_the_error_report_see_floats(capsys):
    x, steps, ratios = np.random.default_rng(0).standard_normal((64, 50), F32), [], []
    for accumulate in ("fast", Q.Accumulator(10)):
        minilow.random.seed(0)
        model = minilow.Sequential(L.Linear(50, 20), F.relu, L.Linear(20, 3))
        minilow.set_precision(model, dataclasses.replace(Precision.integer(), accumulate=accumulate))
        minilow.calibrate(model, [x])
        assert model[0].precision.accumulate == accumulate
        steps.append(model[2].input_quantizer.step)
        ratios.append(minilow.error_report(model, x)[0]["snr"])
    assert steps[0] == steps[1] and ratios[0] > 30 and ratios[1] < 3
