"""Files for FINN, run by qonnx's executor. `benchmarks/finn_networks.py` takes such files through FINN."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from examples import mnist_bnn
from minilow import Precision, Sequential, inference
from tests.inference.models import conv, dense, norm, normal, on_purpose, pool, residual, trained
from tests.support.devices import missing

pytestmark = on_purpose
onnx = pytest.importorskip("onnx")

IMAGE, LINE, VECTOR = (2, 7, 7), (2, 21), (20,)
PRODUCTS = ("MatMul", "XnorPopcountMatMul")
IN_HARDWARE = {*PRODUCTS, "MultiThreshold", "Im2Col", "MaxPoolNHWC"}


def exported(model, x, folder):
    """Return the frozen model, and its file after qonnx's clean-up and inference of data types."""
    try:
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.transformation.infer_datatypes import InferDataTypes
        from qonnx.util.cleanup import cleanup_model
    except ImportError:
        missing("qonnx")
    frozen = inference.freeze(model, x)
    inference.export_onnx(frozen, None, path := folder / "model.onnx", format="finn")
    return frozen, cleanup_model(ModelWrapper(str(path))).transform(InferDataTypes())


def executed(file, x):
    from qonnx.core.onnx_exec import execute_onnx

    return np.concatenate([execute_onnx(file, {"global_in": row[None]})["global_out"] for row in x])


def operators(file):
    return [node.op_type for node in file.graph.node if node.op_type != "Quant"]


def input_types(file):
    products = [node for node in file.graph.node if node.op_type in PRODUCTS]
    return [file.get_tensor_datatype(node.input[0]).name for node in products]


def check_structure(file):
    """Assert what FINN needs to put every layer in one partition, unchanged."""
    places = [i for i, op in enumerate(operators(file)) if op in IN_HARDWARE]
    assert places == list(range(places[0], places[-1] + 1))
    assert not {"Conv", "Pad", "BipolarQuant", "Add", "Div"} & set(operators(file))
    assert "Im2Col" in operators(file) or "MaxPoolNHWC" not in operators(file)
    assert operators(file)[:2] != ["Reshape", "Reshape"]
    for node in file.graph.node:
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        kinds = [file.get_tensor_datatype(name) for name in node.input]
        if node.op_type == "MultiThreshold":
            thresholds, kind = file.get_initializer(node.input[1]), file.get_tensor_datatype(node.output[0])
            assert thresholds.shape[1] == kind.max() - kind.min() and settings["out_bias"] == kind.min()
            assert (np.diff(thresholds) >= 0).all() and np.isfinite(thresholds).all()
            assert kinds[0].is_integer() == kinds[1].is_integer()
        elif node.op_type == "Im2Col":
            assert kinds[0].is_integer() and kinds[0].allowed(0)
        elif node.op_type == "MaxPoolNHWC":
            size = np.array(file.get_tensor_shape(node.input[0])[1:3])
            assert settings["strides"] == settings["kernel_shape"] and not any(settings["pads"])
            assert not (size % settings["strides"]).any()
            assert size[0] == size[1] or (size[0] == 1 and kinds[0].bitwidth() > 1)
        elif node.op_type == "MatMul":
            assert all(kind.is_integer() and kind.name != "BINARY" for kind in kinds)
            weights = file.get_initializer(file.find_producer(node.input[1]).input[0])
            assert not np.isin(weights, (0, 1)).all()
        elif node.op_type == "Mul":
            assert not np.allclose(file.get_initializer(node.input[1]), 1, atol=1e-5)


def cnn(*middle, precision=Precision.binary, **options):
    """The second convolution takes the options, and reads what `middle` makes of the first."""
    layers = conv(6, precision(), pad=1), *middle, conv(6, precision(), **options)
    return Sequential(*layers, norm(), dense(8, precision()))


def mlp(*middle, precision):
    return Sequential(dense(24, precision()), *middle, dense(8, precision()), norm())


def lines(precision):
    return Sequential(
        L.Convolution1D(None, 6, 3, precision=precision()), lambda x: F.max_pooling_1d(x, 2), norm(),
        L.Convolution1D(None, 6, 3, precision=precision()), norm(), dense(8, precision()),
    )  # fmt: skip


def integer(bits):
    return lambda: Precision.integer(bits, bits)


def zero_points():
    inputs = Q.LearnedInteger(4, signed=False, asymmetric=True)
    return Precision(inputs, Q.LearnedInteger(3, "channel", asymmetric=True))


def flatten(x):
    return x.reshape(len(x), -1)


def to_floats(x):
    return F.cast(x, np.float32)


# `trained` gives every norm some γ below 0, and some of 0.
NETWORKS = {
    **{
        f"pad {n}, pool, norm": (lambda n=n: cnn(pool(2), norm(), pad=1, pad_value=n), IMAGE)
        for n in (0, -1, 1)
    },
    **{
        f"pad {n}, norm, pool": (lambda n=n: cnn(norm(), pool(2), pad=1, pad_value=n), IMAGE)
        for n in (0, -1, 1)
    },
    "unpadded": (lambda: cnn(pool(2), norm()), IMAGE),
    "a row left out": (lambda: cnn(pool(2, cover_all=False), norm(), pad=1), IMAGE),
    "a row left out, unpadded": (
        lambda: Sequential(conv(6, dilate=2, ksize=2), pool(3, cover_all=False), norm(), dense(8)),
        IMAGE,
    ),
    "padded pooling": (lambda: cnn(norm(), pool(3, pad=1), pad=1), IMAGE),
    "pooled, pointwise": (lambda: Sequential(conv(9, ksize=1), norm(), pool(2), conv(8, ksize=1)), (4, 6, 6)),
    "reshaped input": (lambda: Sequential(flatten, lambda x: x.reshape(-1, 7, 2, 7), conv(8, pad=1)), IMAGE),
    "pooled input": (lambda: Sequential(pool(2), conv(6), norm(), dense(8)), IMAGE),
    "xnor": (
        lambda: Sequential(conv(6, Precision.xnor(), pad=1), pool(2), norm(), dense(8, Precision.xnor())),
        IMAGE,
    ),
    "geometry": (lambda: cnn(norm(), stride=(2, 1), pad=(1, 2), dilate=2, cover_all=True), (2, 8, 6)),
    "depthwise": (lambda: cnn(norm(), F.relu, precision=integer(4), groups=6, pad=1), IMAGE),
    "pointwise": (lambda: cnn(norm(), ksize=1, stride=2), IMAGE),
    "zero points": (lambda: cnn(pool(2), norm(), precision=zero_points, pad=1), IMAGE),
    "norm after flattening": (lambda: Sequential(conv(6), pool(2), flatten, norm(), dense(8)), IMAGE),
    "ReAct": (lambda: cnn(L.RPReLU(), precision=lambda: Precision(L.RSign(), Q.XNOR())), IMAGE),
    "averaged scores": (
        lambda: Sequential(conv(6), norm(), conv(8), lambda x: F.mean(x, axis=(2, 3))),
        IMAGE,
    ),
    "binary lines": (lambda: lines(Precision.binary), LINE),
    "integer lines": (lambda: lines(integer(3)), LINE),
    **{f"{n} bits": (lambda n=n: mlp(norm(), F.relu, precision=integer(n)), VECTOR) for n in (2, 3, 4, 8)},
    "ternary": (lambda: mlp(norm(), precision=lambda: Precision(Q.Sign(zero=0), Q.Ternary())), VECTOR),
    "steps": (lambda: mlp(norm(), precision=lambda: Precision(Q.Step(), Q.Step())), VECTOR),
    "arithmetic": (lambda: Sequential(lambda x: 1 - x, dense(8), lambda x: 3 - 2 * x / 7, F.softmax), VECTOR),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_scores_are_the_frozen_models(name, tmp_path):
    make, shape = NETWORKS[name]
    x = normal(8, *shape)
    frozen, file = exported(trained(make(), x), x, tmp_path)
    check_structure(file)
    assert len(np.unique(frozen(x), axis=0)) > 1
    np.testing.assert_allclose(executed(file, x), frozen(x), 1e-5, 1e-4)


@pytest.mark.parametrize("integer_only", [False, True])
def test_a_model_from_quantize(integer_only, tmp_path):
    x = normal(8, *IMAGE)
    layers = L.Convolution2D(None, 6, 3, pad=1), norm(), F.relu, pool(2), L.Linear(None, 8)
    model = minilow.quantize(trained(Sequential(*layers), x), [x], integer_only=integer_only)
    frozen, file = exported(model, x, tmp_path)
    check_structure(file)
    np.testing.assert_allclose(executed(file, x), frozen(x), 1e-5, 1e-4)


@pytest.mark.parametrize("rounding", ["rne", "rnaz", "rtz", "down"])
def test_ties_fall_as_in_the_frozen_model(rounding, tmp_path):
    """Half of the inputs, and of the first layer's sums, lie halfway between two integers."""

    def precision():
        return Precision(Q.Fixed(4, 0, rounding=rounding), Q.Sign())

    model = Sequential(L.Linear(6, 24, True, precision=precision()), lambda x: x / -2)
    model.append(L.Linear(24, 8, True, precision=precision()))
    x = np.rint(4 * normal(30, 6)) / 2
    frozen, file = exported(model, x, tmp_path)
    np.testing.assert_array_equal(executed(file, x), frozen(x))


@pytest.mark.parametrize("scaled", [lambda x: x * 1e-7 + 1e-6, lambda x: x * 1.00001])
def test_a_small_shift_and_a_factor_near_one_are_kept(scaled, tmp_path):
    """FINN runs RemoveIdentityOps, which drops an Add or a Mul that does little."""
    x = normal(8, *VECTOR)
    frozen, file = exported(trained(Sequential(dense(8), F.relu, scaled), x), x, tmp_path)
    from qonnx.transformation.remove import RemoveIdentityOps

    np.testing.assert_allclose(executed(file.transform(RemoveIdentityOps()), x), frozen(x), 2e-6)


@pytest.mark.parametrize(
    ("middle", "options", "kind"),
    [
        (lambda: [pool(2), norm()], {}, "BINARY"),
        (lambda: [norm(), pool(2)], {"pad": 1, "pad_value": -1}, "BINARY"),
        (lambda: [pool(2), norm()], {"pad": 1, "pad_value": -1}, "INT2"),
        (lambda: [norm(), pool(2)], {"pad": 1}, "INT2"),
    ],
)
def test_signs_take_one_bit_where_the_padding_allows(middle, options, kind, tmp_path):
    x = normal(8, *IMAGE)
    _, file = exported(trained(cnn(*middle(), **options), x), x, tmp_path)
    assert input_types(file)[1:] == [kind, "BINARY"]


@pytest.mark.parametrize(("pad_value", "kind"), [(0, "INT2"), (-1, "BINARY")])
def test_the_example(pad_value, kind, tmp_path):
    model, x = mnist_bnn.cnn(8, pad_value), normal(2, 1, 28, 28).clip(-1, 1)
    model(x)
    _, file = exported(model, x, tmp_path)
    check_structure(file)
    assert input_types(file) == ["INT8", kind, kind, kind, "BINARY"]


@pytest.mark.parametrize(
    ("first", "comparisons"),
    [
        (lambda: [to_floats, conv(6, Precision(weight=Q.Sign()), pad=1)], 1),
        (lambda: [to_floats, conv(6, Precision(Q.Fixed(8, 0, signed=False), Q.Ternary()))], 1),
        (lambda: [lambda x: (to_floats(x) / 127.5 - 1).transpose(0, 3, 1, 2), conv(6, integer(4)())], 2),
    ],
)
def test_the_hardware_takes_bytes_as_they_are(first, comparisons, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (8, 5, 5, 5), np.uint8)
    frozen, file = exported(trained(Sequential(*first(), norm(), dense(8)), x), x, tmp_path)
    check_structure(file)
    start = next(node for node in file.graph.node if node.op_type in IN_HARDWARE)
    assert file.get_tensor_datatype(start.input[0]).name == "UINT8"
    assert operators(file).count("MultiThreshold") == comparisons
    np.testing.assert_allclose(executed(file, x), frozen(x), 1e-5, 1e-4)


def between(*middle):
    return lambda: Sequential(conv(6, pad=1), *middle, dense(3))


def second(make):
    return lambda: Sequential(conv(6, pad=1), make(), dense(3))


ACCUMULATING = Precision(Q.Sign(), Q.Sign(), accumulate=Q.Accumulator(4))
ROUNDING_ITS_OUTPUT = Precision(Q.Sign(), Q.Sign(), output=Q.Fixed(6, 1))
REFUSED = [
    (lambda: Sequential(conv(6, Precision(weight=Q.Sign())), dense(3)), "in /0 .*floats.*input quantiser"),
    (second(lambda: conv(6, Precision(Q.Sign()))), "in /1 .*weight quantiser"),
    (second(lambda: conv(6, Precision(Q.Fixed(12, 4), Q.Sign()))), "in /1 .*at most 8 bits"),
    (second(lambda: conv(6, Precision.bitnet())), "in /1 .*one fixed step"),
    (second(lambda: conv(6, ACCUMULATING)), "in /1 .*Leave `accumulate` out"),
    (second(lambda: conv(6, Precision.integer(), pad=1, pad_value=1)), "in /1 .*Use pad_value=0"),
    (second(lambda: conv(6, ksize=1, stride=(1, 2))), "in /1 .*Use a larger window"),
    (second(lambda: L.Deconvolution2D(None, 2, 2)), "in /1 .*no such layer"),
    (second(lambda: Sequential(pool(7), conv(6, pad=1))), "in /1/0 .*axis of one pixel"),
    (second(residual), "Add after /1/b .*Remove the shortcut"),
    (between(pool(3, 2)), "after /0 .*stride equal to ksize"),
    (between(pool((1, 2))), "after /0 .*Make both square"),
    (between(pool(2), pool(2)), "after /0 .*one larger window"),
    (between(lambda x: F.average_pooling_2d(x, 2)), "AveragePooling2D after /0 .*Use max pooling"),
    (between(lambda x: F.max(x, axis=(2, 3))), "Max after /0 .*Use max_pooling_2d"),
    (between(lambda x: F.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), "constant")), "Pad after /0 .*`pad_value`"),
    (lambda: Sequential(dense(3, ROUNDING_ITS_OUTPUT)), "Quantize .* /0 .*output quantiser"),
    (between(F.silu), "SiLU after /0 .*monotone"),
    (between(lambda x: x + normal(7, 7)), "Add after /0 .*one number for each channel"),
    (between(lambda x: x.transpose(0, 2, 3, 1)), "Transpose after /0 .*only flatten"),
    (
        lambda: Sequential(conv(6), lambda x: x * 1e30 * 0, conv(2, Precision(Q.Fixed(4, 0), Q.Sign()))),
        "after /0 .*NaN",
    ),
    (lambda: Sequential(pool(2, cover_all=False), conv(2)), "at the input .*Crop"),
    (lambda: Sequential(lambda x: -x, pool(2), conv(2)), "at the input .*Pool first"),
    (lambda: Sequential(norm(), lambda x: x.transpose(0, 3, 1, 2), dense(2)), "in /0 .*mixes its channels"),
    (lambda: Sequential(dense(3), F.sign), "Sign after /0 .*outside the model"),
    (lambda: Sequential(dense(3), lambda x: (x, -x)), "one input and one output"),
    (lambda: Sequential(F.relu), "a dense or convolutional layer"),
]


@pytest.mark.parametrize(("make", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_refusal_names_the_layer_and_the_cure(make, words, tmp_path):
    model, x = make(), normal(4, *IMAGE)
    model(x)
    frozen = inference.freeze(model, x)
    with pytest.raises(ValueError, match=words):
        inference.export_onnx(frozen, None, tmp_path / "model.onnx", format="finn")
    assert not list(tmp_path.iterdir())


def test_thresholds_that_float32_cannot_hold_are_refused(tmp_path):
    precision = Precision(Q.Fixed(8, 0, signed=False), Q.Fixed(8, 0))
    first = L.Linear(1000, 2, initialW=100, initial_bias=-2e7, precision=precision)
    model = Sequential(first, L.BinaryLinear(2, 3))
    with pytest.raises(ValueError, match="in /0 .*fewer bits"):
        inference.export_onnx(model, normal(2, 1000), tmp_path / "model.onnx", format="finn")
