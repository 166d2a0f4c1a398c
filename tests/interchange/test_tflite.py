"""Imported .tflite files against LiteRT's reference kernels."""

import subprocess
import sys

import numpy as np
import pytest

import minilow
import minilow.functions as F
from minilow import cli, inference
from tests.inference.models import evaluate, normal, ops

pytest.importorskip("tflite")
pytest.importorskip("ai_edge_litert")
from tests.support.tflite_files import File, packed, results, schema

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
IMAGES = normal(3, 7, 6, 4)
AXIS_1, AXIS_3 = np.array(1, np.int32), np.array(3, np.int32)


def window(stride=(1, 1), padding=SAME, activation=0):
    return {
        "strideH": stride[0],
        "strideW": stride[1],
        "padding": padding,
        "fusedActivationFunction": activation,
    }


def conv(f, x, shape, *geometry, **options):
    return f.add(
        "CONV_2D", x, normal(*shape) / 3, normal(shape[0]), table="Conv2D", **window(*geometry), **options
    )


def depthwise(f, x, channels, multiplier, *geometry):
    W, b = normal(1, 3, 3, channels * multiplier), normal(channels * multiplier)
    return f.add(
        "DEPTHWISE_CONV_2D", x, W, b, table="DepthwiseConv2D", depthMultiplier=multiplier, **window(*geometry)
    )


def dense(f, x, shape, **options):
    return f.add(
        "FULLY_CONNECTED", x, normal(*shape) / 4, normal(shape[0]), table="FullyConnected", **options
    )


def pool(f, x, kind, size, *geometry):
    return f.add(
        f"{kind}_POOL_2D", x, table="Pool2D", filterHeight=size[0], filterWidth=size[1], **window(*geometry)
    )


def transposed(size, ksize, *geometry):
    W, b = normal(5, *ksize, 4), normal(5)
    return lambda f, x: f.add(
        "TRANSPOSE_CONV", [1, *size, 5], W, x, b, table="TransposeConv", **window(*geometry)
    )


def simple(kind, *others, **options):
    return lambda f, x: f.add(kind, x, *others, **options)


def resize(kind, size, **options):
    return simple(f"RESIZE_{kind}", size, table=f"Resize{kind.title().replace('_', '')}", **options)


def strided(*bounds, **masks):
    return simple("STRIDED_SLICE", *bounds, table="StridedSlice", **masks)


def flatten_as_keras_does(f, x):
    shape = f.add("SHAPE", x, dtype="int32", table="Shape", outType=schema.TensorType.INT32)
    batch = f.add(
        "STRIDED_SLICE", shape, [0], [1], [1], dtype="int32", table="StridedSlice", shrinkAxisMask=1
    )
    lengths = f.add("PACK", batch, np.array(168, np.int32), dtype="int32", table="Pack", valuesCount=2)
    return f.add("RESHAPE", x, lengths)


def row_of_least(f, x):
    rows = f.add("RESHAPE", x, [-1, 168])
    return f.add("ARG_MIN", rows, AXIS_1, dtype="int32", table="ArgMin", outputType=schema.TensorType.INT32)


PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
# Each of these is tested in floats and in int8.
CASES = {
    "uneven padding": lambda f, x: conv(f, x, (5, 4, 3, 4), (2, 2), SAME, RELU),
    "dilated groups": lambda f, x: conv(f, x, (6, 2, 3, 2), (1, 1), VALID, RELU6, dilationHFactor=3),
    "depth multiplier": lambda f, x: depthwise(f, x, 4, 2, (2, 2), SAME, RELU_N1_TO_1),
    "transposed": transposed((14, 12), (3, 4), (2, 2), SAME, RELU),
    "transposed to odd sizes": transposed((13, 16), (3, 2), (2, 3), SAME),
    "transposed, valid": transposed((16, 18), (3, 2), (2, 3), VALID),
    "dense on images": lambda f, x: dense(f, x, (5, 168), fusedActivationFunction=RELU),
    "dense on pixels": lambda f, x: dense(f, x, (5, 4), keepNumDims=True),
    "flattened": lambda f, x: dense(f, f.add("RESHAPE", x, [1, 168]), (5, 168)),
    "computed shape": flatten_as_keras_does,
    "shape as an option": simple("RESHAPE", table="Reshape", newShape=[1, 4, 42]),
    "average": lambda f, x: pool(f, x, "AVERAGE", (3, 2), (2, 1), SAME),
    "maximum": lambda f, x: pool(f, x, "MAX", (2, 3), (2, 2), SAME, RELU),
    "sum with a vector": simple("ADD", normal(4), table="Add", fusedActivationFunction=RELU),
    "difference": simple("SUB", normal(6, 1)),
    "gate": lambda f, x: f.add("MUL", x, pool(f, x, "MAX", (7, 6), (1, 1), VALID)),
    "squared difference": simple("SQUARED_DIFFERENCE", normal(4)),
    "prelu": simple("PRELU", normal(1, 1, 4)),
    "leaky": simple("LEAKY_RELU", table="LeakyRelu", alpha=0.2),
    **{kind: simple(kind) for kind in ("LOGISTIC", "TANH", "HARD_SWISH", "RELU6", "LOG_SOFTMAX")},
    "softmax": simple("SOFTMAX", table="Softmax", beta=0.5),
    "unit length": simple("L2_NORMALIZATION"),
    "mean of pixels": simple("MEAN", [1, 2], table="Reducer"),
    "mean of rows": simple("MEAN", [-2], table="Reducer"),
    "greatest of columns": simple("REDUCE_MAX", [1], table="Reducer", keepDims=True),
    "pad": simple("PAD", [[0, 0], [1, 2], [0, 1], [3, 0]]),
    "pad with a value": simple("PADV2", PADS, np.ones(1, np.float32)),
    "reflect": simple("MIRROR_PAD", PADS, table="MirrorPad"),
    "concatenation": lambda f, x: f.add("CONCATENATION", x, x, table="Concatenation", axis=-1),
    "to channels first": simple("TRANSPOSE", [0, 3, 1, 2]),
    "to channels last": simple("TRANSPOSE", [0, 2, 3, 1]),
    "transpose": simple("TRANSPOSE", [0, 2, 1, 3]),
    "slice": simple("SLICE", [0, 1, 0, 2], [1, 3, -1, 2]),
    "strides": strided([0, 1, 0, 0], [1, -1, 0, 3], [1, 2, -1, 1], beginMask=4, endMask=4),
    "index": strided([0, -1, 0, 1], [0, 0, 0, 2], [1, 1, 1, 1], endMask=5, shrinkAxisMask=10),
    "split": lambda f, x: f.add("SPLIT", AXIS_3, x, count=2, table="Split", numSplits=2),
    "uneven split": simple("SPLIT_V", [2, -1, 1], AXIS_1, count=3, table="SplitV", numSplits=3),
    "unpack": simple("UNPACK", count=4, table="Unpack", num=4, axis=3),
    "gather": simple("GATHER", [3, 0], table="Gather", axis=2),
    "squeeze": lambda f, x: f.add(
        "SQUEEZE", f.add("EXPAND_DIMS", x, AXIS_1), table="Squeeze", squeezeDims=[1]
    ),
    "tile": simple("TILE", [1, 2, 1, 3]),
    "depth to space": simple("DEPTH_TO_SPACE", table="DepthToSpace", blockSize=2),
    "bilinear": resize("BILINEAR", [10, 9]),
    "bilinear, centred": resize("BILINEAR", [14, 4], halfPixelCenters=True),
    "bilinear, aligned": resize("BILINEAR", [10, 9], alignCorners=True),
    "nearest": resize("NEAREST_NEIGHBOR", [10, 4]),
    "nearest, doubled": resize("NEAREST_NEIGHBOR", [14, 12], halfPixelCenters=True),
    "nearest, centred": resize("NEAREST_NEIGHBOR", [10, 5], halfPixelCenters=True),
    "nearest, aligned": resize("NEAREST_NEIGHBOR", [13, 4], alignCorners=True),
    "label": simple("ARG_MAX", AXIS_3, dtype="int32", table="ArgMax", outputType=schema.TensorType.INT32),
}
FLOAT_CASES = {
    **{
        kind: simple(kind) for kind in ("ELU", "EXP", "NEG", "SIN", "FLOOR", "ROUND", "SQUARE", "RELU_0_TO_1")
    },
    **{kind: simple(kind, normal(6, 4)) for kind in ("DIV", "MAXIMUM", "MINIMUM")},
    "gelu": simple("GELU", table="Gelu", approximate=True),
    "sum": simple("SUM", [3], table="Reducer"),
    "least": simple("REDUCE_MIN", [3, 2], table="Reducer"),
    "several terms": lambda f, x: f.add("ADD_N", x, x, f.add("CEIL", x)),
    "broadcast": lambda f, x: f.add("BROADCAST_TO", f.add("SLICE", x, [0] * 4, [1, 1, 6, 4]), [1, 5, 6, 4]),
    "table": lambda f, x: f.add("EMBEDDING_LOOKUP", row_of_least(f, x), normal(168, 3)),
    "root": lambda f, x: f.add("RSQRT", f.add("ABS", x)),
    "choice": lambda f, x: f.add("SELECT_V2", f.add("LESS", x, normal(4), dtype="bool"), x, normal(6, 1)),
    "cast": simple("CAST", dtype="int32"),
    "products": lambda f, x: f.add("BATCH_MATMUL", x, x, table="BatchMatMul", adjY=True),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "model.tflite").write_bytes(content)
        return path

    return save


def check(model, content, x, steps=1):
    """LiteRT runs each sample alone, since the files state a batch of 1."""
    outputs = evaluate(model, x) if isinstance(model, minilow.Link) else model(x)
    expected = [np.concatenate(parts) for parts in zip(*(results(content, sample[None]) for sample in x))]
    for y, theirs in zip(outputs if isinstance(outputs, tuple) else [outputs], expected, strict=True):
        assert (y.dtype, y.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(y.astype(float), theirs, 1e-5, steps if y.itemsize == 1 else 1e-5)


@pytest.mark.parametrize("name", CASES | FLOAT_CASES)
def test_an_operator_in_floats_and_within_one_step(name, saved):
    """A pooling of one pixel changes nothing, but leaves the channels first for the operator."""
    for is_pooled, is_quantized in (False, False), (True, name in CASES):
        f = File(IMAGES)
        (CASES | FLOAT_CASES)[name](f, pool(f, 0, "MAX", (1, 1)) if is_pooled else 0)
        content, x = f.quantize() if is_quantized else (f.content(), IMAGES)
        model = minilow.import_model(saved(content))
        assert model.fixed_batch is None
        check(model, content, x)


def network(x=IMAGES):
    f = File(x)
    h = conv(f, 0, (8, 3, 3, x.shape[3]), (2, 2), SAME, RELU)
    branch = conv(f, depthwise(f, h, 8, 1, (1, 1), SAME, RELU6), (8, 1, 1, 8))
    h = f.add("ADD", h, branch, table="Add", fusedActivationFunction=RELU)
    dense(f, f.add("RESHAPE", pool(f, h, "AVERAGE", (2, 2), (1, 1), VALID), [-1, 48]), (5, 48))
    return f


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_network_runs_on_integers_with_the_files_steps(dtype, saved):
    content, x = (f := network()).quantize(dtype)
    model = minilow.import_model(saved(content))
    check(frozen := model.freeze(), content, x, steps=2)
    assert (frozen.input_shapes, frozen.input_dtypes) == (((7, 6, 4),), (dtype,))
    assert ops(frozen).count("Transpose") == 1
    layers = model.conv_2d_0, model.depthwise_conv_2d_1, model.conv_2d_2, model.fully_connected_6
    for layer, number in zip(layers, (0, 1, 2, 6)):
        for quantizer, tensor in zip(
            (layer.input_quantizer, layer.weight_quantizer), f.graph.operators[number].inputs
        ):
            np.testing.assert_array_equal(quantizer.step.ravel(), f.graph.tensors[tensor].quantization.scale)
    assert sum(name.endswith("/sums") for name in frozen.trace(x)) == 4


@pytest.mark.parametrize("from_pytorch", [False, True])
def test_padding_and_transposes_around_a_convolution_cost_nothing(from_pytorch, saved):
    f = File(IMAGES.transpose(0, 3, 1, 2) if from_pytorch else IMAGES)
    h = f.add(
        "PAD", 0, [[0, 0], [0, 0], [1, 1], [1, 1]] if from_pytorch else [[0, 0], [1, 1], [1, 1], [0, 0]]
    )
    h = conv(f, f.add("TRANSPOSE", h, [0, 2, 3, 1]) if from_pytorch else h, (5, 3, 3, 4), (1, 1), VALID)
    f.add("TRANSPOSE", h, [0, 3, 1, 2])
    content, x = f.quantize()
    check(frozen := inference.import_onnx(saved(content)), content, x)
    assert "Pad" not in ops(frozen) and ops(frozen).count("Transpose") == (not from_pytorch)


def test_a_float_network_freezes_and_trains(saved):
    model = minilow.import_model(saved(content := network().content()))
    check(model.freeze(), content, IMAGES)
    optimizer, labels = minilow.optimizers.SGD(1e-3).setup(model), np.arange(3, dtype=np.int32)
    before = F.softmax_cross_entropy(model(IMAGES), labels).item()
    optimizer.update(lambda: F.softmax_cross_entropy(model(IMAGES), labels))
    assert F.softmax_cross_entropy(model(IMAGES), labels).item() < before


def test_float_ends_and_requantising(saved):
    f = File(IMAGES)
    f.add("DEQUANTIZE", f.add("QUANTIZE", f.add("QUANTIZE", 0, dtype="uint8"), dtype="int8"))
    for number, step, zero in (1, 0.02, 131), (2, 0.0317, -7):
        f.graph.tensors[number].quantization = schema.QuantizationParametersT(scale=[step], zeroPoint=[zero])
    check(minilow.import_model(saved(content := f.content())), content, IMAGES)


def test_float16_weights(saved):
    f = File(IMAGES)
    W, b = (f.add("DEQUANTIZE", normal(*shape, dtype=np.float16)) for shape in ((5, 3, 3, 4), (5,)))
    f.add("CONV_2D", 0, W, b, table="Conv2D", **window())
    model = minilow.import_model(saved(content := f.content()))
    check(model, content, IMAGES)
    assert model.conv_2d_2.W.dtype == np.float32


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_weights_with_float_inputs(bits, saved):
    """LiteRT also rounds the inputs, so the exact result is that of the same weights as floats."""
    f, top = File(x := normal(3, 6)), 2 ** (bits - 1) - 1
    codes = np.random.default_rng(0).integers(-top, top + 1, (5, 6), np.int8)
    f.add("FULLY_CONNECTED", 0, codes / np.float32(top), -1, table="FullyConnected")
    f.graph.tensors[1].quantization = schema.QuantizationParametersT(scale=[1 / top], zeroPoint=[0])
    floats = f.content()
    f.store(1, codes if bits == 8 else codes.ravel()[::2] & 15 | codes.ravel()[1::2] << 4)
    f.graph.tensors[1].type = getattr(schema.TensorType, f"INT{bits}")
    model = minilow.import_model(saved(content := packed(f.model)))
    check(model, floats, x)
    np.testing.assert_allclose(evaluate(model, x[:1]), results(content, x[:1])[0], atol=0.05)
    assert model.fully_connected_0.weight_quantizer.bits == bits


def test_open_axes(saved):
    f = File(IMAGES)
    pool(f, conv(f, 0, (5, 3, 3, 4), (2, 2)), "AVERAGE", (3, 3), (2, 2))
    f.content()
    for tensor in (tensor for tensor in f.graph.tensors if not tensor.buffer):
        tensor.shapeSignature = [-1, -1, -1, tensor.shape[3]]
    frozen = inference.import_onnx(saved(content := packed(f.model)))
    for size in (7, 6), (12, 17):
        check(frozen, content, normal(2, *size, 4))


def test_data_that_follow_the_flatbuffer(saved):
    content = (f := network()).content()
    buffer = f.model.buffers[1]
    data, buffer.data, buffer.offset = buffer.data.tobytes(), None, 2 * len(content)
    buffer.size = len(data)
    check(minilow.import_model(saved(packed(f.model).ljust(buffer.offset, b"\0") + data)), content, IMAGES)


def test_errors_name_the_operator(saved):
    f = File(IMAGES)
    f.add("CUSTOM", f.add("SVDF", f.add("SVDF", 0)))
    f.model.operatorCodes[2].customCode = "edgetpu-custom-op"
    with pytest.raises(ValueError, match=r"SVDF \(2×\), the custom 'edgetpu-custom-op' \(1×\). Convert"):
        minilow.import_model(saved(packed(f.model)))
    f = File(IMAGES)
    f.add("MIRROR_PAD", 0, PADS, table="MirrorPad", mode=1)
    with pytest.raises(ValueError, match="operator 0, MIRROR_PAD: symmetric padding .* use reflection"):
        minilow.import_model(saved(f.content()))


def test_oversized_files_are_refused(saved):
    with open(path := saved(network().content()), "ab") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="2 GiB"):
        minilow.import_model(path)
    for number, message in (0, "passes the limit"), (1, "its data must have"):
        (f := network()).content()
        f.graph.tensors[number].shape = [1, 2**20, 2**20, 4]
        with pytest.raises(ValueError, match=message):
            minilow.import_model(saved(packed(f.model)))


def test_damage_gives_a_value_error_or_a_model(saved):
    content, rng, refused = network().quantize()[0], np.random.default_rng(0), 0
    for length in 0, 7, 30, len(content) // 2:
        with pytest.raises(ValueError, match="no TFLite file|truncated"):
            minilow.import_model(saved(content[:length]))
    for _ in range(60):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(8, len(content), 6)] = rng.integers(256, size=6)
        try:
            minilow.import_model(saved(damaged.tobytes()))
        except ValueError as error:
            refused += "cannot import" in str(error)
    assert refused > 30


def test_the_command_line_needs_no_onnx(saved, tmp_path):
    content, x = network().quantize()
    arguments = ["convert", str(saved(content)), str(tmp_path / "model.npz")]
    program = f"import sys; sys.modules['onnx'] = None; from minilow import cli; cli.main({arguments})"
    subprocess.run([sys.executable, "-c", program], check=True)
    check(inference.load(tmp_path / "model.npz"), content, x, steps=2)
    np.save(tmp_path / "x.npy", x)
    cli.main(["run", arguments[1], str(tmp_path / "x.npy"), "--out", str(tmp_path / "y.npy")])
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), inference.load(tmp_path / "model.npz")(x))
