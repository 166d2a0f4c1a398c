"""Every public link and quantiser on the GPU against the CPU. To register one, add a line to `CASES`."""

import copy

import numpy as np
import pytest

import minilow
from minilow import Link, Precision, Variable, cuda, serializers
from minilow import links as L
from minilow import quantizers as Q
from tests.support.cases import as_tuple, output_gradients
from tests.support.devices import assert_same

ROWS, IMAGES, STEPS = (5, 37), (2, 5, 6, 7), (3, 2, 5)
LABELS = np.int32([0, 2, 1, 1, 2])
LEARNED = Precision(Q.LearnedInteger(4, asymmetric=True), Q.LearnedInteger(4, "channel", narrow=True))


def narrow(overflow):
    return Precision(Q.Fixed(4, 2), Q.Integer(4, "channel"), accumulate=Q.Accumulator(6, overflow))


# A link or quantiser, and its inputs: an array, or the shape of a random one.
CASES = [
    (lambda: L.Linear(None, 6), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision.xnor()), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision.dorefa()), ROWS),
    (lambda: L.BinaryLinear(None, 35), ROWS),
    (lambda: L.BinaryLinear(37, 6, nobias=False, binarize_input=False), ROWS),
    (lambda: L.BinaryLinear(37, 6, gradient_bits=8), ROWS),
    (lambda: L.BinaryConvolution2D(5, 4, 3, 2, 1, gradient_bits=8), IMAGES),
    (lambda: L.Convolution2D(5, 4, 3, pad=1, precision=Precision.xnor(gradient_bits=8)), IMAGES),
    (lambda: L.Linear(37, 6, precision=Precision.bitnet(gradient_bits=8)), ROWS),
    (lambda: L.BNNLinear(37, 6), ROWS),
    (lambda: L.BGEMMLinear(37, 6), ROWS),
    (lambda: L.BiRealLinear(37, 6), ROWS),
    (lambda: L.ElasticLinear(37, 6), ROWS),
    (lambda: L.Convolution2D(None, 4, 3, pad=1), IMAGES),
    (lambda: L.Convolution2D(5, 4, 3, pad=1, precision=Precision.xnor()), IMAGES),
    (lambda: L.IntegerConvolution2D(5, 4, 3, stride=2), IMAGES),
    (lambda: L.BinaryConvolution2D(5, 4, 3, pad=1), IMAGES),
    (lambda: L.BinaryConvolution2D(5, 4, 3, pad=1, pad_value=-1), IMAGES),
    (lambda: L.Convolution1D(None, 4, 3, 2, 1, precision=Precision.binary()), STEPS),
    (lambda: L.DepthwiseConvolution2D(None, 2, 3, pad=1, precision=LEARNED), IMAGES),
    (lambda: L.Deconvolution2D(None, 4, 3, 2, 1), IMAGES),
    (lambda: L.Deconvolution2D(5, 4, 3, 2, 1, precision=Precision.xnor()), IMAGES),
    (lambda: L.Deconvolution2D(5, 4, 2, 3, precision=Precision.integer(gradient_bits=8)), IMAGES),
    (lambda: L.Deconvolution2D(5, 4, 4, 2, 1, precision=narrow("saturate")), IMAGES),
    (lambda: L.GroupNormalization(5), IMAGES),
    (lambda: L.BFPLinear(None, 30), ROWS),
    (lambda: L.BFPConvolution2D(5, 4, 3, pad=1, scheme="per_sample"), IMAGES),
    (lambda: L.Linear(37, 6, precision=Precision.fp8("e4m3")), ROWS),
    (lambda: L.RNN(None, 4, 2, "gru", bidirectional=True, dropout=0.25), STEPS),
    (lambda: L.RNN(5, 4, 1, "tanh", precision=Precision.xnor()), STEPS),
    (lambda: L.BFPLSTM(5, 4, 2, mant_bits=4, tile=3), STEPS),
    (lambda: L.BFPLSTMCell(37, 4, mant_bits=4), ROWS),
    (lambda: L.ActivationBinarizer(), IMAGES),
    (lambda: L.RSign(), IMAGES),
    (lambda: L.Convolution2D(5, 4, 3, precision=Precision(L.RSign(), Q.XNOR())), IMAGES),
    (lambda: L.RPReLU(), IMAGES),
    (lambda: L.PReLU((5, 6)), IMAGES),
    (lambda: L.BatchNormalization(37), ROWS),
    (lambda: L.BatchNormalization(5), IMAGES),
    (lambda: L.LayerNormalization(), ROWS),
    (lambda: L.RMSNormalization(ROWS[-1]), ROWS),
    (lambda: L.EmbedID(3, 4), LABELS),
    (lambda: L.Classifier(L.Linear(None, 3)), ROWS, LABELS),
    (lambda: Q.Sign(), ROWS),
    (lambda: Q.Sign("sech2", zero=-1), ROWS),
    (lambda: Q.Step(), ROWS),
    (lambda: Q.XNOR(), IMAGES),
    (lambda: Q.DoReFa(), IMAGES),
    (lambda: Q.DoReFa(3), ROWS),
    (lambda: Q.DoReFaActivation(2), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision(Q.MinMax(), Q.Integer(8))), ROWS),
    (lambda: Q.LearnedInteger(4, asymmetric=True, rounds_first=True), ROWS),
    (lambda: Q.MinMax(), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision(Q.MX("int8"), Q.GroupedInteger(4))), ROWS),
    (lambda: Q.GroupedInteger(4), ROWS),
    (lambda: Q.Ternary(), ROWS),
    (lambda: Q.Ternary("absmean"), ROWS),
    (lambda: Q.Integer(4), ROWS),
    (lambda: Q.Integer(8, "token", rounding="stochastic"), STEPS),
    (lambda: Q.Fixed(4, 2, rounding="down"), IMAGES),
    (lambda: Q.Fixed(3, 2, signed=False, rounding="stochastic", overflow="wrap"), ROWS),
    (lambda: Q.LearnedInteger(4), IMAGES),
    (lambda: Q.LearnedInteger(3, "channel", asymmetric=True, power_of_two=True), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision(Q.Sign(zero=0), Q.Ternary())), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision(Q.DoReFaActivation(3), Q.DoReFa(2))), ROWS),
    (lambda: L.Linear(37, 6, precision=Precision.bitnet()), ROWS),
    (lambda: L.Convolution2D(5, 4, 3, pad=1, precision=LEARNED), IMAGES),
    (lambda: L.RNN(5, 4, 1, "gru", precision=LEARNED), STEPS),
    (lambda: L.Convolution2D(5, 4, 3, pad=1, precision=narrow("wrap")), IMAGES),
    (lambda: L.RNN(5, 4, 1, "gru", precision=narrow("saturate")), STEPS),
    (lambda: Q.BFP(4, "tile", 3, "stochastic"), IMAGES),
    (lambda: Q.Float("e4m3", "stochastic", "channel"), IMAGES),
    (lambda: Q.MX("e2m1"), ROWS),
]


def flattened(outputs):
    return [y for part in as_tuple(outputs) for y in as_tuple(part)]


def inputs_of(specs):
    rng = np.random.default_rng(0)
    return [x if isinstance(x, np.ndarray) else rng.standard_normal(x).astype(np.float32) for x in specs]


def run(layer, xs, gradients=None):
    """Run forward and backward; return the output gradients that were used, and the results by name."""
    minilow.random.seed(1)
    xs = [Variable(x) for x in xs]
    params = dict(layer.namedparams()) if isinstance(layer, Link) else {}
    for param in params.values():
        param.cleargrad()
    ys = flattened(layer(*xs))
    gradients = gradients or output_gradients(ys)
    for y, g in zip(ys, gradients):
        y.grad = g
        y.backward()
    results = {f"output {i}": y.array for i, y in enumerate(ys)}
    return gradients, results | {f"gradient of {key}": x.grad for key, x in [*enumerate(xs), *params.items()]}


def test_every_public_link_and_quantiser_has_a_case():
    public = {getattr(module, name) for module in (L, Q) for name in module.__all__}
    assert public - {type(make()) for make, *_ in CASES} == {
        Q.Quantizer,
        Q.Accumulator,
    }  # neither can run alone


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case[0]()).__name__)
def test_values_gradients_and_state(gpu, case):
    here, arrays = case[0](), inputs_of(case[1:])
    there, moved = copy.deepcopy(here), cuda.to_gpu(arrays)
    if isinstance(there, Link):
        there.to_gpu()  # before any lazy shape is known
    gradients, _ = run(there, moved)
    run(here, arrays)
    for train in (True, False):
        with minilow.using_config("train", train):
            with gpu.no_sync():
                _, got = run(there, moved, gradients)
            for name, expected in run(here, arrays)[1].items():
                assert_same(got[name], expected, f"{name}, with train={train}")
    if isinstance(there, Link):
        saved = serializers.collect(there.serialize)
        for name, expected in serializers.collect(here.serialize).items():
            np.testing.assert_allclose(saved[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)
