"""1-D, depthwise and transposed convolutions are the one convolution, under any Precision."""

import copy
import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, cuda, inference, optimizers, serializers
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.quantizers import slots
from tests.inference import models
from tests.inference.models import evaluate, normal, on_purpose, ops, reloaded
from tests.support.families import use_tiles_of, using
from tests.support.layer_cases import deconvolved

pytestmark = on_purpose


def narrow(overflow):
    return Precision(Q.Fixed(5, 2), Q.Integer(4, "channel"), accumulate=Q.Accumulator(7, overflow))


# These round only their operands, and sum without overflow.
OPERANDS = {
    "float": Precision(),
    "binary": Precision.binary(),
    "xnor": Precision.xnor(),
    "signs": Precision(weight=Q.XNOR()),
    "integer": Precision.integer(4, 6),
    "zero points": Precision(*(Q.LearnedInteger(4, s, asymmetric=True) for s in ("tensor", "channel"))),
    "samples": Precision(Q.Integer(6, "channel"), Q.DoReFa(3)),
    "bitnet": Precision.bitnet(),
    "fp8": Precision.fp8("e4m3"),
    "blocks": Precision(*[Q.MX("int8", 8)] * 2),
    "ordered": Precision(Q.Float("e5m2"), Q.Sign(), accumulate="ordered"),
}
PRECISIONS = OPERANDS | {
    "hybrid": Precision.fp8("hybrid"),
    "bfp": Precision.bfp(7, tile=8),
    "binary gradients": Precision.binary(gradient_bits=8),
    "integer gradients": Precision.integer(gradient_bits=8),
    "wrap": narrow("wrap"),
    "saturate": narrow("saturate"),
}
LAYERS = {
    "1-D": (lambda **options: L.Convolution1D(None, 6, 3, 2, 1, dilate=2, groups=2, **options), (3, 18, 11)),
    "depthwise": (lambda **options: L.DepthwiseConvolution2D(None, 2, (3, 2), 2, 1, **options), (3, 5, 6, 7)),
    "transposed": (lambda **options: L.Deconvolution2D(None, 6, 3, 2, 1, groups=2, **options), (3, 16, 3, 4)),
}
every_layer = pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)


def each(table):
    return pytest.mark.parametrize("precision", table.values(), ids=table)


def run(layer, x):
    """Return y and the gradient of x. Whatever is drawn is the same each time."""
    minilow.random.seed(0)
    layer.cleargrads()
    y = layer(x := Variable(x))
    y.grad = normal(y.size).reshape(y.shape)
    y.backward()
    return y.array, x.grad


def assert_near(got, expected, share=2e-5):
    np.testing.assert_allclose(got, expected, rtol=0, atol=share * max(abs(expected).max(), 1), strict=True)


def swapped(W, groups):
    """Exchange the inputs and outputs of each group."""
    parts = W.reshape(groups, -1, *W.shape[1:]).swapaxes(1, 2)
    return parts.reshape(-1, *parts.shape[2:])


@each(PRECISIONS)
@pytest.mark.parametrize("name", ["1-D", "depthwise"])
def test_the_same_bits_as_the_plain_layer(name, precision):
    make, shape = LAYERS[name]
    layer, x = make(precision=precision, initial_bias=0.25), normal(*shape)
    layer(x)  # making W draws numbers too
    y, gx = run(layer, x)
    if name == "1-D":
        as_filters, images, options = lambda W: W[:, :, None], x[:, :, None], {"dilate": (1, 2), "groups": 2}
        geometry = (1, 3), (1, 2), (0, 1)
    else:
        as_filters, images, options = lambda W: W.swapaxes(0, 1).reshape(10, 1, 3, 2), x, {"groups": 5}
        geometry = (3, 2), 2, 1
    W = as_filters(layer.W.array)
    plain = L.Convolution2D(None, len(W), *geometry, False, W, 0.25, precision=precision, **options)
    for got, expected in zip((y, gx), run(plain, images)):
        np.testing.assert_array_equal(got, expected.reshape(got.shape))
    for (path, param), other in zip(layer.namedparams(), plain.params(), strict=True):
        np.testing.assert_array_equal(
            as_filters(param.grad) if path == "/W" else param.grad, other.grad, path
        )


def geometries(count, seed):
    """Yield the channels, the size of x and the layer's settings. Some phases have no taps, or no pixels."""
    rng = np.random.default_rng(seed)
    while count:
        size, ksize, stride, dilate = rng.integers(1, [[5], [5], [4], [3]], (4, 2))
        pad, groups = rng.integers(0, 4, 2), int(rng.choice([1, 1, 2]))
        outsize = stride * (size - 1) + dilate * (ksize - 1) + 1 - 2 * pad + rng.integers(1 - stride, stride)
        if outsize.min() > 0:
            count -= 1
            names, values = (
                ("ksize", "stride", "pad", "dilate", "outsize"),
                (ksize, stride, pad, dilate, outsize),
            )
            settings = {name: tuple(value.tolist()) for name, value in zip(names, values)}
            yield groups * rng.choice([1, 3, 16, 40], 2), size, settings | {"groups": groups}


def check_transposed(precision, channels, size, settings, share=2e-5):
    """Compare with the float layer on operands that were quantised beforehand, and that with the formula."""
    x, groups = normal(2, channels[0], *size), settings["groups"]
    layer = L.Deconvolution2D(
        None, channels[1], initial_bias=normal(channels[1]), precision=precision, **settings
    )
    y, gx = run(layer, x)
    twin, geometry = copy.deepcopy(layer), {name: settings[name] for name in settings if name != "ksize"}

    def quantized(x):
        pairs = (twin.precision.input, x), (twin.precision.weight, swapped(twin.W, groups))
        x, filters = (v if q is None else slots.applied(q, v, 1) for q, v in pairs)
        operands = x, swapped(filters, groups), twin.b
        assert_near(y, deconvolved(*(v.array for v in operands), **geometry).astype(np.float32))
        return F.deconvolution_2d(*operands, **geometry)

    twin.cleargrads()
    assert_near(gx, run(Sequential(quantized), x)[1], share)
    for name in ("W", "b"):
        assert_near(getattr(layer, name).grad, getattr(twin, name).grad, share)


@each(OPERANDS)
def test_a_transposed_convolution_multiplies_the_quantised_pixels_alone(precision):
    for geometry in geometries(10, len(repr(precision))):
        check_transposed(precision, *geometry)


@pytest.mark.parametrize("preset", [Precision.binary, Precision.xnor, Precision.integer, Precision.bitnet])
def test_its_integer_gradients_are_near_the_float_ones(preset):
    for geometry in geometries(5, 1):
        check_transposed(preset(gradient_bits=8), *geometry, share=0.04)


@pytest.mark.parametrize("name", ["float", "binary", "signs", "integer", "blocks"])
def test_it_goes_in_tiles(name, monkeypatch):
    use_tiles_of(monkeypatch, 256)
    for geometry in geometries(3, 2):
        check_transposed(OPERANDS[name], *geometry)


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
def test_its_accumulator_takes_the_terms_of_the_convolution_with_inserted_zeros(overflow):
    x, W, spread = 3 * normal(2, 9, 4, 5), normal(9, 6, 4, 3), np.zeros((2, 9, 7, 9), np.float32)
    spread[:, :, ::2, ::2], precision = x, narrow(overflow)
    y = F.deconvolution_2d(x, W, None, 2, 1, precision=precision).array
    filters = W.swapaxes(0, 1)[:, :, ::-1, ::-1]
    np.testing.assert_array_equal(y, F.convolution_2d(spread, filters, pad=(2, 1), precision=precision).array)
    assert (
        y
        != F.deconvolution_2d(x, W, None, 2, 1, precision=Precision(precision.input, precision.weight)).array
    ).any()


def test_it_multiplies_no_inserted_zeros(monkeypatch):
    plan, taps_read = Convolution.plan, []

    def counting(self, *arguments):
        taps_read.append(self.window.out_pixels * self.window.tap_count)
        return plan(self, *arguments)

    monkeypatch.setattr(Convolution, "plan", counting)
    y = F.deconvolution_2d(normal(1, 8, 5, 5), normal(8, 2, 6, 6), None, 3, precision=Precision.binary())
    assert sum(taps_read) == y.shape[2] * y.shape[3] * 6 * 6 // 9


@every_layer
@each(PRECISIONS)
def test_frozen_equals_evaluation(make, shape, precision):
    layer, x = make(precision=precision, initial_bias=0.25), normal(*shape)
    layer(x)
    np.testing.assert_array_equal(reloaded(inference.freeze(layer, x))(x), evaluate(layer, x))


@every_layer
@pytest.mark.parametrize(("name", "kernel"), [("binary", "popcount"), ("integer", "int8")])
def test_summary_and_the_frozen_kernels(make, shape, name, kernel, capsys, monkeypatch):
    model, x = Sequential(make(precision=PRECISIONS[name])), normal(*shape)
    y, layer = model(x), model[0]
    kernel = "depthwise" if isinstance(layer, L.DepthwiseConvolution2D) else kernel
    minilow.summary(model, x)
    row = capsys.readouterr().out.splitlines()[1].split()
    places = (x if isinstance(layer, L.Deconvolution2D) else y)[0, 0].size
    assert row[:4] == ["/0", type(layer).__name__, *("x".join(map(str, v.shape[1:])) for v in (x, y))]
    assert f"{layer.W.size * places:,}" in row and row[-1] == kernel
    frozen, plan, used = reloaded(inference.freeze(model, x)), minilow.kernels.matmul.table.look_up, set()
    monkeypatch.setattr(
        minilow.kernels.matmul.table, "look_up", lambda *given: used.add((p := plan(*given)).kernel) or p
    )
    with using("reference"):  # whose records ask the table
        frozen(x)
    assert used == {kernel}


def test_only_bits_stand_between_binary_1d_layers():
    frozen = inference.freeze(*models.build("binary lines"))
    assert ops(frozen)[:6] == ["Reshape", "Pack", "BitConvolution", "BitPooling", "BitConvolution", "Reshape"]


@every_layer
def test_calibration_gives_each_output_a_step(make, shape):
    model, x = Sequential(make()), normal(*shape)
    outputs = model(x).shape[1]
    layer = model[0]
    layout, sizes = layer.weight_layout(), np.float32(4) ** -np.arange(outputs, dtype=np.float32)
    filters = layout.to_filters(layer.W.array) * sizes[:, None, None, None]
    layer.W.array = layout.to_stored(filters).copy()
    exact = model(x).array
    minilow.set_precision(model, Precision.integer())
    minilow.calibrate(model, [x], "max")
    np.testing.assert_allclose(layer.weight_quantizer.step, abs(filters).max(axis=(1, 2, 3)) / 127, 1e-5)
    errors, signals = (
        abs(y).swapaxes(0, 1).reshape(outputs, -1).max(1) for y in (evaluate(model, x) - exact, exact)
    )
    assert (errors < 0.03 * signals).all()
    (row,) = minilow.error_report(model, x)
    assert (row["layer"], row["kind"], row["weight_clipped"]) == ("/0", type(layer).__name__, 0)
    assert 30 < row["snr"] < 60


@every_layer
def test_a_lazy_layer_loads_and_is_calibrated(make, shape):
    layer, fresh, x = *(make(precision=Precision.integer()) for _ in range(2)), normal(*shape)
    assert layer.in_channels is None and "in_channels=None" in repr(layer)
    with pytest.raises(ValueError, match="x must have shape"):
        layer(x[0])
    minilow.calibrate(layer, [x])
    serializers.save_npz(file := io.BytesIO(), layer)
    serializers.load_npz(file, fresh)
    assert fresh.in_channels == shape[1]
    np.testing.assert_array_equal(evaluate(fresh, x), evaluate(layer, x))


@every_layer
@pytest.mark.parametrize(
    "weight", [Q.Sign(), Q.XNOR(), Q.LearnedInteger(1, "channel", signed=False)], ids=repr
)
def test_bop_flips_the_signs_that_the_layer_sees(make, shape, weight):
    layer, x = make(precision=Precision(weight=weight)), normal(*shape)
    run(layer, x)
    layout = layer.weight_layout()
    seen = slots.rounded(layer.precision.weight, layout.to_filters(layer.W.array), 1)
    optimizers.Bop(threshold=1e9).setup(layer).update()
    np.testing.assert_array_equal(layout.to_filters(layer.W.array) > 0, seen > 0)
    optimizers.Bop(threshold=0, gamma=1).setup(layer).update()
    assert (layer.W.array * layer.W.grad <= 0).all()


@every_layer
@pytest.mark.parametrize("name", ["float", "binary gradients", "integer"])
def test_results_are_channels_last_and_an_empty_batch_works(make, shape, name):
    layer, x = make(precision=PRECISIONS[name]), normal(*shape)
    y, _ = run(layer, x)
    assert np.moveaxis(y, 1, -1).flags.c_contiguous
    empty, gx = run(layer, x[:0])
    assert (empty.shape, gx.shape) == ((0, *y.shape[1:]), (0, *shape[1:])) and not layer.W.grad.any()


@pytest.mark.parametrize("function", [F.depthwise_convolution_2d, F.deconvolution_2d])
def test_a_weight_that_is_computed_freezes(function):
    W, x = normal(3, 3, 2, 2), normal(4, 3, 5, 5)
    model = Sequential(lambda x: function(x, x.mean() * W, precision=Precision(weight=Q.XNOR())))
    np.testing.assert_array_equal(reloaded(inference.freeze(model, x))(x), evaluate(model, x))


@every_layer
def test_floats_go_through_cudnn(make, shape, gpu_with_cudnn, monkeypatch):
    layer, x = make(), normal(*shape)
    expected, twin = (*run(layer, x), layer.W.grad), copy.deepcopy(layer).to_gpu()
    monkeypatch.delattr(ConvolutionGeometry, "im2col")
    y = twin(moved := Variable(cuda.to_gpu(x)))
    twin.cleargrads()
    y.grad = cuda.to_gpu(normal(y.size).reshape(y.shape))
    y.backward()
    for got, wanted in zip((y.array, moved.grad, twin.W.grad), expected):
        assert_near(got.get(), wanted)


X, W = normal(2, 4, 3, 3), normal(4, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.convolution_1d(X, W), r"shapes \(B, C, L\) and"),
        (lambda: F.convolution_1d(X[0], W[0], groups=2), "x must have 6 channels"),
        (
            lambda: F.convolution_1d(X[0], W[0], stride=(1, 2)),
            "stride must be an integer or a sequence of one",
        ),
        (lambda: F.depthwise_convolution_2d(X, W), r"x must have 2 channels for W of shape \(4, 2, 3, 3\)"),
        (lambda: F.depthwise_convolution_2d(X, W[0]), r"\(multiplier, C, kh, kw\)"),
        (lambda: F.depthwise_convolution_2d(X[:, :2], W, normal(2)), r"b must have shape \(8,\)"),
        (lambda: F.deconvolution_2d(X, W[:3]), "x must have 3 channels"),
        (lambda: F.deconvolution_2d(X, W, groups=3), "groups must divide the 4 input channels"),
        (lambda: F.deconvolution_2d(X, W, pad=3), "x must be larger"),
        (lambda: F.deconvolution_2d(X, W, stride=2, outsize=(7, 9)), "outsize must be from 6 to 8"),
        (lambda: F.deconvolution_2d(X, W, outsize=5), r"outsize must be \(height, width\)"),
        (lambda: L.Deconvolution2D(4, 3, 3, groups=2), "out_channels must be a multiple of groups=2"),
        (lambda: L.DepthwiseConvolution2D(4, 0, 3), "channel_multiplier must be at least 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
