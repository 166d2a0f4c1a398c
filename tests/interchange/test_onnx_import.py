"""Files as other tools write them, against ONNX Runtime and QONNX's formulas."""

import numpy as np
import pytest

import minilow.functions as F
from minilow import Precision, Sequential, inference
from minilow.models import Transformer
from tests.inference.models import normal, ops, reloaded, trained
from tests.interchange.test_qonnx import network

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class File:
    """Builds a graph. An input of a node that is no name becomes an initializer."""

    def __init__(self, path):
        self.path, self.nodes, self.constants = path, [], []

    def __call__(self, op, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"{op}{len(self.nodes)}.{i}" for i in range(outputs)]
        self.nodes.append(onnx.helper.make_node(op, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, x, name=None):
        array = np.asarray(x, {float: np.float32}.get(type(x)))
        self.constants.append(onnx.numpy_helper.from_array(array, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def save(self, y, shape, opset=18, dtype="f4", **options):
        info = onnx.helper.make_tensor_value_info
        listed = [info(x.name, x.data_type, x.dims) for x in self.constants] if opset < 10 else []
        x = info("x", onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        ends = (
            [x, *listed],
            list(map(onnx.helper.make_empty_tensor_value_info, [y] if isinstance(y, str) else y)),
        )
        graph = onnx.helper.make_graph(self.nodes, "test", *ends, self.constants)
        opsets = [onnx.helper.make_opsetid(*each) for each in (("", opset), ("com.microsoft", 1))]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, self.path, **options)
        return self.path


@pytest.fixture
def g(tmp_path):
    return File(tmp_path / "model.onnx")


def by_runtime(path, x, in_rows=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    batches = x[:, None] if in_rows else [x]
    results = [session.run(None, {session.get_inputs()[0].name: batch})[0] for batch in batches]
    return np.concatenate(results) if in_rows else results[0]


def flattened(g, x):
    batch = g("Unsqueeze", g("Gather", g("Shape", x), np.int64(0), axis=0), axes=[0])
    return g("Reshape", x, g("Concat", batch, [-1], axis=0))


W, V = normal(6, 4, 3, 3), abs(normal(4)) + 0.5
SIZE = [1, 4, 7, 6]
FLOATS = {
    "conv": (18, lambda g: g("Conv", "x", W, normal(6), pads=[1, 0, 1, 0], strides=[2, 1], dilations=[1, 2])),
    "uneven conv": (18, lambda g: g("Conv", "x", W[:, :2], group=2, auto_pad="SAME_UPPER", strides=[2, 2])),
    "lines": (
        18,
        lambda g: g("MaxPool", g("Conv", g("Reshape", "x", [0, 4, -1]), W[:, :, 0]), kernel_shape=[3]),
    ),
    "transposed": (
        18,
        lambda g: g("ConvTranspose", "x", W[:4], strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
    ),
    "max, ceil": (
        18,
        lambda g: g("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    ),
    "uneven max": (18, lambda g: g("MaxPool", "x", kernel_shape=[3, 2], pads=[0, 0, 1, 1])),
    "average": (18, lambda g: g("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)),
    "average with the padding": (
        18,
        lambda g: g("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    ),
    "average, ceil": (18, lambda g: g("AveragePool", "x", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)),
    "norm": (9, lambda g: g("BatchNormalization", "x", V, -V, V / 2, V, epsilon=0.1, momentum=0.9)),
    "shape arithmetic": (9, lambda g: g("MatMul", flattened(g, "x"), g("Transpose", normal(5, 168)))),
    "fixed batch": (
        9,
        lambda g: g("Gemm", g("Reshape", "x", [1, -1]), normal(5, 168), normal(1, 5), transB=1, alpha=0.5),
    ),
    "constant node": (18, lambda g: g("Mul", "x", g("Sqrt", g("Constant", value_float=2.0)))),
    "old softmax": (9, lambda g: g("Softmax", "x", axis=2)),
    "softmax": (18, lambda g: g("LogSoftmax", "x", axis=2)),
    "old attributes": (
        9,
        lambda g: g(
            "Slice",
            g("Pad", g("Clip", "x", min=0.0), pads=[0, 0, 1, 2, 0, 1, 0, 0], value=2.0),
            starts=[1],
            ends=[2**62],
            axes=[2],
        ),
    ),
    "new inputs": (
        18,
        lambda g: g(
            "Slice", g("Pad", g("Clip", "x", "", 0.5), [1, 2], 2.0, [3]), [-1], [-(2**62)], [3], [-2]
        ),
    ),
    "split": (18, lambda g: g("Concat", *g("Split", "x", axis=2, num_outputs=2, outputs=2)[::-1], axis=2)),
    "reflect": (18, lambda g: g("Pad", "x", [0, 0, 2, 1, 0, 0, 1, 0], mode="reflect")),
    "crop": (18, lambda g: g("Pad", "x", [0, 0, -2, 1, 0, -1, 1, -1])),
    "shuffle": (18, lambda g: g("DepthToSpace", g("Concat", "x", g("Erf", "x"), axis=1), blocksize=2)),
    "torch's shuffle": (
        18,
        lambda g: g("DepthToSpace", g("Conv", "x", normal(8, 4, 1, 1)), blocksize=2, mode="CRD"),
    ),
    "instance norm": (18, lambda g: g("ReduceL2", g("InstanceNormalization", "x", V, -V), [1])),
    "squeeze": (18, lambda g: g("Squeeze", g("ReduceMean", "x", [2, 3]), [2, 3])),
    "excite": (18, lambda g: g("Mul", g("HardSwish", "x"), g("HardSigmoid", g("GlobalAveragePool", "x")))),
    "prelu": (18, lambda g: g("PRelu", g("PRelu", "x", V.reshape(4, 1, 1)), normal(6))),
    "nearest": (18, lambda g: g("Resize", "x", "", np.float32([1, 1, 2, 3]))),
    "bilinear": (18, lambda g: g("Resize", "x", "", np.float32([1, 1, 2, 1.5]), mode="linear")),
    "upsample": (9, lambda g: g("Upsample", "x", np.float32([1, 1, 2, 2]))),
    "layer norm": (18, lambda g: g("LayerNormalization", g("Dropout", "x"), normal(6))),
    "rounding": (
        18,
        lambda g: g("Sum", *(g(op, g("Pow", "x", 3.0)) for op in ("Floor", "Ceil", "Round", "Sign"))),
    ),
    "choice": (
        18,
        lambda g: g("Where", g("Greater", "x", 0.0), g("Tanh", "x"), g("Max", g("Elu", "x"), -0.3)),
    ),
    "label": (18, lambda g: g("ArgMax", g("Flatten", g("Gather", "x", [2, 0], axis=1)), axis=1, keepdims=0)),
}


@pytest.mark.filterwarnings("error")
def test_a_logarithm_that_is_dropped_raises_no_warning(g):
    path = g.save(g("Where", g("Greater", "x", 0.0), g("Log", "x"), "x"), ["batch", 3])
    assert inference.import_onnx(path)(np.float32([[0, -2, 1]])).tolist() == [[0, -2, 0]]


@pytest.mark.parametrize("name", FLOATS)
def test_float_operators(name, g):
    opset, make = FLOATS[name]
    path, x = g.save(make(g), SIZE, opset), normal(3, *SIZE[1:])
    np.testing.assert_allclose(
        reloaded(inference.import_onnx(path))(x), by_runtime(path, x), 1e-4, 1e-4, strict=True
    )


def test_open_axes_are_dynamic(g):
    path = g.save(g("GlobalMaxPool", g("Conv", "x", W, strides=[2, 2])), ["n", 4, "h", "w"])
    frozen, x = inference.import_onnx(path), normal(2, 4, 21, 90)
    assert frozen.input_shapes == ((4, None, None),)
    np.testing.assert_allclose(frozen(x), by_runtime(path, x), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_shape": [3], "pads": [1, 1]},
        {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "count_include_pad": 1},
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1},
        {"kernel_shape": [3], "strides": [3], "ceil_mode": 1},
    ],
)
def test_average_pooling_follows_an_open_axis(settings, g):
    path = g.save(g("AveragePool", "x", **settings), ["batch", 2, "n"])
    frozen = inference.import_onnx(path)
    for x in (normal(2, 2, n) for n in range(3, 10)):
        np.testing.assert_allclose(frozen(x), by_runtime(path, x), atol=1e-6)


def length(g, x, axis):
    return g("Shape", x, start=axis, end=axis + 1)


ROWS = normal(100, 2)
MADE_FROM_A_LENGTH = {
    "slice": lambda g, n: g("Slice", ROWS, [0], n, [0]),
    "slice of a short table": lambda g, n: g("Slice", ROWS[:40], [0], n, [0]),
    "scaled slice": lambda g, n: g("Mul", g("Slice", ROWS, [0], n, [0]), 2.0),
    "slice of integers": lambda g, n: g("Slice", np.arange(100), [0], n, [0]),
    "range": lambda g, n: g("Range", 0, g("Squeeze", n), 1),
    "zeros": lambda g, n: g("ConstantOfShape", n),
}


@pytest.mark.parametrize("limit", [10, 90])
@pytest.mark.parametrize("name", MADE_FROM_A_LENGTH)
def test_a_comparison_of_a_constants_length_is_kept(name, limit, g):
    count = length(g, MADE_FROM_A_LENGTH[name](g, length(g, "x", 1)), 0)
    factor = g("Where", g("Less", count, [limit]), [1], [2])
    path = g.save(g("Mul", "x", g("Cast", factor, to=1)), ["batch", "n"])
    frozen = inference.import_onnx(path)
    for n in (3, 9, 10, 39, 64, 89, 90, 120):
        x = normal(2, n)
        if (n < limit) == (limit > 64) or ("short" in name and limit > 40):
            np.testing.assert_array_equal(frozen(x), by_runtime(path, x))
        else:
            with pytest.raises(ValueError, match="the model was frozen for"):
                frozen(x)


def test_counted_positions_pick_along_any_axis(g):
    positions = g("Range", 0, g("Squeeze", length(g, "x", 2)), 1)
    path = g.save(g("Add", "x", g("Gather", normal(2, 500), positions, axis=1)), ["batch", 2, "n"])
    x = normal(3, 2, 7)
    np.testing.assert_array_equal(inference.import_onnx(path)(x), by_runtime(path, x))


@pytest.mark.parametrize("context", [8, 32, 64, 100])
def test_a_transformer_comes_back_with_its_dynamic_axis(context, tmp_path):
    model, ids = Transformer(11, 8, 1, 2, context=context), np.arange(2 * context).reshape(2, -1) % 11
    frozen = inference.freeze(model, ids[:, :5], dynamic=(1,))
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx")
    imported = inference.import_onnx(path)
    for n in (1, 7, context):
        np.testing.assert_allclose(imported(ids[:, :n]), frozen(ids[:, :n]), atol=1e-5)
    with pytest.raises(ValueError, match="x cannot have"):
        imported(np.zeros((1, context + 1), ids.dtype))


def test_rotary_positions_come_back_with_their_dynamic_axis(tmp_path):
    path = tmp_path / "model.onnx"
    inference.export_onnx(Sequential(F.rotary_embedding), normal(2, 3, 5, 4), path, dynamic=(2,))
    imported = inference.import_onnx(path)
    for x in (normal(1, 3, 1, 4), normal(2, 3, 200, 4)):
        np.testing.assert_allclose(imported(x), F.rotary_embedding(x).array, atol=1e-5)


def quantized_and_back(g, x, scale, zero, *clip):
    codes = g("QuantizeLinear", x, scale, zero)
    return g("DequantizeLinear", g("Clip", codes, *clip) if clip else codes, scale, zero)


@pytest.mark.parametrize("clip", [(), (np.uint8(90), np.uint8(105))])
def test_quantize_dequantize_runs_on_integers(clip, g):
    codes = np.random.default_rng(0).integers(-8, 8, W.shape, np.int8)
    weights = g("DequantizeLinear", codes, abs(normal(6)) / 8, np.zeros(6, np.int8), axis=0)
    bias = g("DequantizeLinear", np.int32([1, -2, 300, 4, 5, 6]), 0.01)
    h = g(
        "Conv",
        quantized_and_back(g, "x", 0.05, np.uint8(100), *clip),
        weights,
        bias,
        pads=[1] * 4,
        name="/stem/Conv",
    )
    h = g(
        "Flatten", g("MaxPool", quantized_and_back(g, g("Relu", h), 0.3, np.int8(-128)), kernel_shape=[2, 2])
    )
    path = g.save(g("MatMul", h, quantized_and_back(g, normal(180, 3), 0.03, np.uint8(111))), SIZE)
    frozen, x = inference.import_onnx(path), normal(3, *SIZE[1:])
    np.testing.assert_allclose(frozen(x), by_runtime(path, x), 1e-4, 1e-3)
    np.testing.assert_array_equal(frozen.tensors()["/stem_Conv/weight"], codes)
    assert [y.dtype for key, y in frozen.trace(x).items() if key.endswith("sums")] == [np.int64] * 2


def test_minilows_own_integers_go_to_int8_operators_and_back(tmp_path):
    frozen = inference.freeze(trained(network(Precision.integer(4, 6), F.relu), x := normal(6, 2, 8, 8)), x)
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx")
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    counts = [
        kinds.count(op)
        for op in ("QuantizeLinear", "ConvInteger", "MatMulInteger", "DequantizeLinear", "Conv")
    ]
    assert counts == [4, 2, 2, 4, 0]
    np.testing.assert_allclose(by_runtime(path, x), frozen(x), 1e-5, 1e-5)
    np.testing.assert_array_equal(inference.import_onnx(path)(x), frozen(x))


@pytest.mark.parametrize("domain", ["onnx.brevitas", "finn.custom_op.general", "qonnx.custom_op.general"])
def test_bipolar_layers_become_thresholds(domain, g):
    def bits(x, scale):
        return g("BipolarQuant", x, scale, domain=domain)

    A, B, scales = normal(9, 168), normal(3, 9), abs(normal(9, 1))
    h = g("Add", g("MatMul", bits(flattened(g, "x"), 0.5), g("Transpose", bits(A, scales))), 0.01)
    frozen = inference.import_onnx(g.save(g("Gemm", bits(h, 1.0), bits(B, 2.0), transB=1), SIZE, 9))
    x = normal(5, *SIZE[1:]) * (normal(5, *SIZE[1:]) < 1)  # with zeros, which count as positive
    hidden = np.where(x.reshape(5, -1) >= 0, 0.5, -0.5) @ (np.sign(A) * scales).T + 0.01
    np.testing.assert_array_equal(frozen(x), np.sign(hidden) @ (2 * np.sign(B.T)))
    assert [op for op in ops(frozen) if op != "Reshape"] == ["Pack", "BitLinear", "BitLinear"]


@pytest.mark.parametrize(
    ("signed", "narrow", "span"), [(1, 0, (-4, 3)), (1, 1, (-3, 3)), (0, 0, (0, 7)), (0, 1, (0, 6))]
)
@pytest.mark.parametrize(
    ("mode", "rounded", "scale", "zero"),
    [
        ("ROUND", np.rint, 0.25, 1.0),
        ("FLOOR", np.floor, 0.25, 0.0),
        ("CEIL", np.ceil, V.reshape(4, 1, 1), 0.0),
    ],
)
def test_quant_before_a_depthwise_layer(signed, narrow, span, mode, rounded, scale, zero, g):
    def quant(x, *levels, **settings):
        return g("Quant", x, *levels, domain="qonnx.custom_op.general", **settings)

    h = quant("x", scale, zero, 3.0, signed=signed, narrow=narrow, rounding_mode=mode)
    h = g("Conv", h, quant(np.float32([1, -2, 3, 9]).reshape(4, 1, 1, 1), 0.5, 0.0, 4.0), group=4)
    frozen, x = inference.import_onnx(g.save(h, SIZE)), np.rint(16 * normal(2, *SIZE[1:])) / 8
    expected = (rounded(x / scale + zero).clip(*span) - zero) * scale * np.reshape([1, -2, 3, 3.5], (4, 1, 1))
    np.testing.assert_allclose(frozen(x), expected, 1e-6)
    assert [y.dtype for key, y in frozen.trace(x).items() if key.endswith("sums")] == [np.int64]


def test_both_versions_of_trunc(g):
    old = g("Trunc", "x", 0.125, 0.0, 6.0, 4.0, domain="onnx.brevitas")
    new = g("Trunc", "x", 0.125, 0.0, 6.0, 0.5, 3.0, domain="qonnx.custom_op.general")
    frozen, x = inference.import_onnx(g.save(g("Concat", old, new, axis=1), [1, 50])), 2 * normal(2, 50)
    n = np.floor(np.rint(8 * x) / 4)
    np.testing.assert_array_equal(frozen(x), np.hstack([n / 8, n.clip(-4, 3) / 2]))


def test_a_warning_names_a_layer_that_stays_in_floats(g):
    weights = g("Quant", W, abs(W), 0.0, 4.0, domain="onnx.brevitas")
    with pytest.warns(UserWarning, match="Conv node 'odd': its weights have no one scale"):
        inference.import_onnx(g.save(g("Conv", "x", weights, name="odd"), SIZE))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda g: g("Det", g("Det", g("Relu", g("LRN", "x"), domain="my"))),
            r"supported: Det \(2×\), LRN \(1×\), my.Relu",
        ),
        (lambda g: g("Relu", "x", power=2), "Relu node 'Relu_0': unsupported attribute 'power'"),
        (lambda g: g("Add", "x", "nothing"), "it reads 'nothing'"),
        (lambda g: g("Conv", "x", W[:, :3], name="first"), "Conv node 'first'"),
        (lambda g: g("Quant", "x", 0.0, 0.0, 4.0), "scale must be positive"),
        (lambda g: g("Quant", "x", "x", 0.0, 4.0), "its input 'x' must be a constant"),
    ],
)
def test_faults_are_named(make, message, g):
    with pytest.raises(ValueError, match=f"cannot import .*model.onnx: .*{message}"):
        inference.import_onnx(g.save(make(g), SIZE))


def test_damaged_files(g):
    content = g.save(g("Conv", "x", W), SIZE).read_bytes()
    for damaged in (b"", b"text", content[:100], content[:-300]):
        g.path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot import"):
            inference.import_onnx(g.path)


def test_external_data_come_only_from_the_files_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    g, x = File(folder / "model.onnx"), normal(2, *SIZE[1:])
    path = g.save(g("Conv", "x", W), SIZE, save_as_external_data=True, location="data", size_threshold=0)
    np.testing.assert_allclose(inference.import_onnx(path)(x), by_runtime(path, x), 1e-4, 1e-4)
    (folder / "data").rename(tmp_path / "data")
    (folder / "link").symlink_to(tmp_path / "data")
    for place in ("data", "../data", str(tmp_path / "data"), "link"):
        model = onnx.load(path, load_external_data=False)
        next(
            entry for entry in model.graph.initializer[0].external_data if entry.key == "location"
        ).value = place
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="in the model's own folder"):
            inference.import_onnx(path)
