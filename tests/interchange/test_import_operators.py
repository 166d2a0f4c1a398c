"""Operators at the edges of their specifications, against ONNX Runtime, qonnx and ONNX's own node tests."""

import importlib
import time
import warnings

import numpy as np
import pytest

import minilow
import minilow.functions as F
from minilow import inference
from minilow.inference.graph.nodes import leaves
from tests.inference.models import normal, ops, reloaded
from tests.interchange import test_onnx_import
from tests.interchange.test_onnx_import import W, by_runtime, length, onnx, quantized_and_back
from tests.support.devices import missing

g = test_onnx_import.g
QONNX = {"domain": "qonnx.custom_op.general"}


def assert_as_runtime(path, *batches, tolerance=1e-5):
    model = minilow.import_model(path)
    frozen = reloaded(inference.import_onnx(path))
    for x in batches:
        expected = by_runtime(path, x, in_rows=False)
        for y in (model(x).array, frozen(x)):
            if tolerance and y.dtype.kind == "f":
                np.testing.assert_allclose(y, expected, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(y, expected, strict=True)
    return frozen


@pytest.mark.parametrize("zero", [np.uint8(127), np.uint8(128), np.int8(-128)])
@pytest.mark.parametrize("reader", ["none", "integers", "dense", "conv", "depthwise", "pooling"])
def test_the_zero_point_is_added_after_the_rounding(zero, reader, g, tmp_path):
    def ones(*shape):
        return g("DequantizeLinear", np.ones(shape, np.int8), 1.0)

    rounded = quantized_and_back(g, "x", 2.0, zero)
    y = {
        "none": lambda: rounded,
        "integers": lambda: g("QuantizeLinear", "x", 2.0, zero),
        "dense": lambda: g("MatMul", g("Flatten", rounded), ones(256, 2)),
        "conv": lambda: g("Conv", rounded, ones(2, 16, 3, 3), pads=[1] * 4),
        "depthwise": lambda: g("Conv", rounded, ones(16, 1, 3, 3), group=16),
        "pooling": lambda: g("AveragePool", rounded, kernel_shape=[2, 2]),
    }[reader]()
    x = np.float32(np.random.default_rng(0).integers(-300, 300, (3, 16, 4, 4)))  # half of them are ties
    x[0, 0, 0] = np.nextafter(np.float32(1), 2)  # which adding first would take to a tie
    frozen = assert_as_runtime(g.save(y, ["n", 16, 4, 4]), x, tolerance=0)
    for format in () if reader == "integers" else ("onnx", "qonnx", "qdq"):
        inference.export_onnx(frozen, None, path := tmp_path / "again.onnx", format=format)
        np.testing.assert_allclose(inference.import_onnx(path)(x), frozen(x), 1e-6)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("channels", [1, 3])
def test_pytorchs_squeeze_of_an_unknown_length(channels, opset, g):
    def branch(*nodes):
        result = onnx.helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph(nodes, "branch", [], [result])

    make = onnx.helper.make_node
    axes = make("Constant", [], ["axes"], value=onnx.numpy_helper.from_array(np.int64([1])))
    squeezing = [axes, make("Squeeze", ["x", "axes"], ["squeezed"])]
    if opset < 13:
        squeezing = [make("Squeeze", ["x"], ["squeezed"], axes=[1])]
    is_one = g("Equal", g("Gather", g("Shape", "x"), [1]), [1])
    y = g("If", is_one, then_branch=branch(*squeezing), else_branch=branch(make("Identity", ["x"], ["kept"])))
    frozen = reloaded(inference.import_onnx(g.save(y, ["n", channels, 4], opset)))
    for x in normal(1, channels, 4), normal(3, channels, 4):
        np.testing.assert_array_equal(frozen(x), x[:, 0] if channels == 1 else x, strict=True)


def test_a_squeeze_of_all_axes_freezes_for_the_files_own_batch(g):
    path = g.save(g("Reshape", g("Squeeze", "x"), [-1, 4]), [1, 4, 1])
    frozen = assert_as_runtime(path, normal(1, 4, 1))
    np.testing.assert_array_equal(frozen(x := normal(3, 4, 1)), x[..., 0])


def test_a_token_that_is_tiled_for_the_batch_freezes_for_one_sample(g):
    tokens = g("Tile", normal(1, 1, 4), g("Concat", length(g, "x", 0), [1, 1], axis=0))
    path = g.save(g("Concat", tokens, "x", axis=1), ["n", 3, 4])
    assert_as_runtime(path, normal(1, 3, 4), normal(5, 3, 4))


def test_picking_where_heads_have_joined_the_batch(g):
    heads = g("Reshape", "x", [-1, 3])
    path = g.save(g("GatherElements", heads, g("ArgMax", heads, axis=1), axis=1), ["n", 6])
    assert_as_runtime(path, normal(1, 6), normal(5, 6))


@pytest.mark.parametrize(
    ("equation", "others"),
    [
        ("btd,bsd->bts", ["x"]),
        ("...d,de->...e", [(4, 5)]),
        ("b t d, t e, e d -> b d", [(3, 2), (2, 4)]),
        ("btd,e->bed", [(2,)]),
        ("atd,dc", [(4, 2)]),
        ("btd->bd", []),
    ],
)
def test_einsum(equation, others, g):
    operands = [other if other == "x" else normal(*other) for other in others]
    path = g.save(g("Einsum", "x", *operands, equation=equation), ["n", 3, 4])
    assert_as_runtime(path, normal(1, 3, 4), normal(5, 3, 4))


RUNTIME = {"domain": "com.microsoft"}
OF_RUNTIME = {
    "conv": lambda g: g("FusedConv", "x", W, activation="Clip", activation_params=[0.0, 2.0], **RUNTIME),
    "shortcut": lambda g: g(
        "FusedConv", "x", normal(4, 4, 1, 1), normal(4), "x", activation="Relu", **RUNTIME
    ),
    "gemm": lambda g: g(
        "FusedGemm", g("Flatten", "x"), normal(80, 3), activation="LeakyRelu", activation_alpha=0.3, **RUNTIME
    ),
    "matmul": lambda g: g("FusedMatMul", "x", "x", transB=1, alpha=0.25, **RUNTIME),
    "gelu": lambda g: g("BiasGelu", "x", normal(4), **RUNTIME),
    "fast gelu": lambda g: g("FastGelu", "x", normal(4), **RUNTIME),
    "quick gelu": lambda g: g("QuickGelu", "x", **RUNTIME),
}


@pytest.mark.parametrize("name", OF_RUNTIME)
def test_what_onnx_runtimes_optimiser_writes(name, g):
    assert_as_runtime(g.save(OF_RUNTIME[name](g), ["n", 4, 5, 4]), normal(3, 4, 5, 4))


@pytest.mark.parametrize("steps", [(1,), (1, 12)])
def test_a_dynamically_quantised_lstm_keeps_its_weights(steps, g):
    Wx, Wh = (np.int8(20 * normal(1, size, 12)) for size in (4, 3))
    grid = 0.01 + abs(normal(*steps)) / 100, np.zeros(steps, np.int8)
    inputs = "x", Wx, Wh, normal(1, 24), "", "", "", "", *grid, *grid
    path, x = (
        g.save(g("DynamicQuantizeLSTM", *inputs, hidden_size=3, **RUNTIME), ["t", 2, 4]),
        normal(5, 2, 4),
    )
    with pytest.warns(UserWarning, match="runs in floats"):
        model = minilow.import_model(path)
    np.testing.assert_allclose(model(x).array, by_runtime(path, x, in_rows=False), atol=0.01)


def test_bytes_are_interpolated(g):
    y = g("Resize", "x", "", np.float32([1, 1, 1, 2]), mode="linear")
    frozen = inference.import_onnx(g.save(y, ["n", 1, 1, 2], dtype="u1"))
    np.testing.assert_array_equal(
        frozen(np.uint8([[[[0, 255]]]])), np.uint8([[[[0, 64, 191, 255]]]]), strict=True
    )


def test_a_logarithm_of_zero_that_is_not_picked_gives_no_warning(g):
    model = minilow.import_model(g.save(g("Where", g("Greater", "x", 0.0), g("Log", "x"), "x"), ["n", 2]))
    assert model(np.float32([[0, 1]])).array.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g("CumSum", "x", np.int64(1)),
        lambda g: g("Div", "x", np.int64(7)),
        lambda g: g("Mod", "x", np.int64(-7)),
        lambda g: g("Resize", g("Cast", "x", to=1), "", "", g("Concat", length(g, "x", 0), [9], axis=0)),
    ],
)
def test_what_goes_through_float64_is_exported_again(make, g, tmp_path):
    x = np.int64(100 * normal(3, 5))
    frozen = assert_as_runtime(g.save(make(g), ["n", 5], dtype="i8"), x)
    inference.export_onnx(frozen, None, path := tmp_path / "again.onnx")
    np.testing.assert_array_equal(by_runtime(path, x, in_rows=False), frozen(x), strict=True)


def test_qonnx_adds_its_zero_point_first(g):
    frozen = inference.import_onnx(g.save(g("Quant", "x", 2.0, 127.0, 8.0, signed=0, **QONNX), ["n", 4]))
    assert frozen(np.float32([[1, 3, 5, -1]])).tolist() == [[2, 2, 6, -2]]


@pytest.mark.parametrize("factor", [0.5, 0.3, 2.0])
@pytest.mark.parametrize(
    ("mode", "grid", "nearest"),
    [
        *(
            ("linear", grid, "floor")
            for grid in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        ),
        *(("cubic", grid, "floor") for grid in ("half_pixel", "align_corners", "asymmetric")),
        ("nearest", "half_pixel", "round_prefer_floor"),
        ("nearest", "tf_half_pixel_for_nn", "floor"),
        ("nearest", "asymmetric", "ceil"),
    ],
)
def test_resize_follows_an_open_axis(mode, grid, nearest, factor, g):
    settings = {"mode": mode, "coordinate_transformation_mode": grid, "nearest_mode": nearest}
    y = g("Resize", "x", np.float32([]), np.float32([1, 1, 1, factor]), **settings)
    assert_as_runtime(g.save(y, ["n", 1, 2, "w"], 11), *(normal(2, 1, 2, n) for n in (4, 7, 16)))


@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_a_table_of_positions_is_resized_cubically(exclude_outside, g):
    settings = {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": exclude_outside}
    table = g("Resize", normal(1, 2, 5, 5), "", "", [1, 2, 3, 8], **settings)
    assert_as_runtime(g.save(g("Add", "x", table), ["n", 2, 3, 8]), normal(2, 2, 3, 8))


def test_an_example_is_long_enough_to_leave_several_frames(g):
    frames = g("Conv", "x", normal(2, 1, 400), strides=[320])
    positions = g("Range", np.int64(0), g("Squeeze", length(g, frames, 2)), np.int64(1))
    y = g("Add", frames, g("Cast", positions, to=1))
    assert_as_runtime(g.save(y, ["n", 1, "samples"]), normal(2, 1, 4000), normal(1, 1, 900))


def test_a_mask_with_the_batch_as_its_channels_is_resized(g):
    mask = g("Resize", g("Unsqueeze", "x", [0]), "", np.float32([1, 1, 2, 2]))
    assert_as_runtime(g.save(g("Squeeze", mask, [0]), ["n", 4, 4]), normal(3, 4, 4), normal(1, 4, 4))


def test_slices_are_assigned_along_an_open_axis(g):
    rows = g("Transpose", "x", perm=[1, 0, 2])
    places = g("Range", np.int64(1), g("Squeeze", length(g, "x", 1)), np.int64(2))
    assigned = g("ScatterND", rows, g("Unsqueeze", places, [1]), g("Neg", g("Gather", rows, places)))
    path = g.save(g("Transpose", assigned, perm=[1, 0, 2]), ["n", "tokens", 3])
    assert_as_runtime(path, normal(2, 5, 3), normal(3, 8, 3))


def test_elements_are_assigned_from_either_end(g):
    table = g("ScatterND", normal(3, 4), [[[0, -1]], [[-2, 1]]], np.float32([[7], [9]]))
    assert_as_runtime(g.save(g("Add", "x", table), ["n", 3, 4]), normal(2, 3, 4))


def test_resize_to_one_pixel(g):
    y = g(
        "Resize",
        "x",
        "",
        "",
        [1, 1, 1, 1],
        mode="linear",
        coordinate_transformation_mode="pytorch_half_pixel",
    )
    assert inference.import_onnx(g.save(y, [1, 1, 1, 4]))(np.float32([[[[10, 20, 30, 40]]]])).item() == 10


INT64_MAX = 2**63 - 1
EDGES = {
    "opset 10's resize": (10, lambda g: g("Resize", "x", np.float32([1, 0.6, 1.5]))),
    "bare squeeze": (18, lambda g: g("Softmax", g("Squeeze", "x"), axis=1)),
    "slice from the end": (
        18,
        lambda g: g("Concat", g("Slice", "x", [INT64_MAX], [INT64_MAX], [2]), "x", axis=2),
    ),
    "slice back from the end": (18, lambda g: g("Slice", "x", [INT64_MAX], [-INT64_MAX], [2], [-2])),
    "slice back from before the start": (18, lambda g: g("Slice", "x", [-9], [-INT64_MAX], [2], [-1])),
    "empty result": (18, lambda g: g("Relu", g("Slice", "x", [2], [2], [2]))),
    "empty constant": (18, lambda g: g("Concat", np.zeros((1, 4, 0), "f4"), "x", axis=2)),
    "exponent of more axes": (18, lambda g: g("Pow", "x", np.full((1, 1, 1, 1), 2, "f4"))),
    "negative indices": (18, lambda g: g("Gather", "x", [[-1, 0], [2, -5]], axis=2)),
    "negative ids": (18, lambda g: g("Gather", normal(9, 2), g("Cast", "x", to=7))),
    "computed indices": (18, lambda g: g("Gather", "x", g("Cast", g("Reshape", "x", [-1]), to=6), axis=2)),
    "no bounds": (18, lambda g: g("Clip", "x")),
    "crossed bounds": (18, lambda g: g("Clip", "x", 0.5, -0.5)),
    "output_dtype": (21, lambda g: g("QuantizeLinear", "x", 0.01, output_dtype=3)),
    "constant output": (18, lambda g: g("Neg", normal(3, 2))),
    "shape as output": (18, lambda g: g("Shape", "x")),
    "mean of the batch": (18, lambda g: g("ReduceMean", "x", [0], keepdims=0)),
    "time first": (18, lambda g: g("Reshape", g("Transpose", "x", perm=[1, 0, 2]), [1, -1])),
    "dynamic bytes": (18, lambda g: g("DequantizeLinear", *g("DynamicQuantizeLinear", "x", outputs=3))),
    "activations": (18, lambda g: g("Tile", g("Trilu", g("Selu", g("Mish", "x")), np.int64(1)), [1, 2, 3])),
    "rounding of large doubles": (18, lambda g: g("Floor", g("Mul", g("Cast", "x", to=11), np.float64(1e9)))),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name, g):
    opset, make = EDGES[name]
    assert_as_runtime(g.save(make(g), [1, 4, 5], opset), normal(1, 4, 5))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_is_exact(op, dtype, g):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(limits.min + 1, limits.max, (200, 8), dtype)
    divisors = np.array(
        [1, 2, 7, 60, limits.max, limits.max // 3, limits.min + 3, -7 if limits.min else 9], dtype
    )
    assert_as_runtime(g.save(g(op, "x", divisors), ["n", 8], dtype=dtype), x, x // 5)


def test_integer_sums_are_exact(g):
    weights = np.full((301, 2), 255, np.uint8)
    path = g.save(g("MatMulInteger", "x", weights), ["n", 301], dtype="u1")
    y = inference.import_onnx(path)(np.full((1, 301), 255, np.uint8))
    np.testing.assert_array_equal(y, np.int32([[19572525] * 2]), strict=True)


def test_four_bits_saturate(g):
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    frozen = inference.import_onnx(g.save(quantized_and_back(g, "x", 1.0, g("Identity", zero)), ["n", 2], 21))
    assert frozen(np.float32([[100, -100]])).tolist() == [[7, -8]]


@pytest.mark.parametrize("size", [7, "h"])
@pytest.mark.parametrize("padding", ["node", "even", "uneven"])
def test_padding_keeps_the_integer_kernel(padding, size, g):
    h = quantized_and_back(g, "x", 0.05, np.uint8(101))
    pads = [1, 0, 2, 1] if padding == "uneven" else [1] * 4
    h = g("Pad", h, [0, 0, 1, 0, 0, 0, 0, 2]) if padding == "node" else h
    y = g("Conv", h, quantized_and_back(g, W, 0.03, np.int8(0)), pads=pads, strides=[2, 2])
    frozen = assert_as_runtime(g.save(y, ["n", 4, size, 6]), x := normal(2, 4, 7, 6))
    assert [y.dtype for key, y in frozen.trace(x).items() if key.endswith("sums")] == [np.int64]


@pytest.mark.filterwarnings("ignore:.*0 is none of its input's levels")
@pytest.mark.parametrize("pads", [[0, 0, 1, 1], [2, 0, 0, 1]])
@pytest.mark.parametrize("zero", [None, 0.5, 9.0])
def test_padding_is_zero_where_that_is_no_level(zero, pads, g):
    x, weights = normal(2, 4, 6, 6), np.sign(W)
    if zero is None:
        h, rounded = g("BipolarQuant", "x", 1.0, **QONNX), np.sign(x)
    else:
        h, rounded = g("Quant", "x", 1.0, zero, 3.0, signed=0, **QONNX), np.rint(x + zero).clip(0, 7) - zero
    y = g("Conv", h, g("BipolarQuant", W, 1.0, **QONNX), pads=pads, strides=[2, 2])
    padded = np.pad(rounded, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no integer form")
        frozen = inference.import_onnx(g.save(y, ["n", 4, 6, 6]))
    np.testing.assert_allclose(frozen(x), F.convolution_2d(padded, weights, stride=2).array)


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g(
            "Conv",
            g("Conv", "x", W[:4], auto_pad="SAME_UPPER", strides=[2, 2]),
            W,
            auto_pad="SAME_LOWER",
            strides=[2, 3],
        ),
        lambda g: g("Conv", "x", W[..., :2, :1], auto_pad="SAME_UPPER", strides=[3, 2]),
        lambda g: g("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
        lambda g: g("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
        lambda g: g("MaxPool", "x", kernel_shape=[3, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        lambda g: g("MaxPool", "x", kernel_shape=[3, 3], strides=[3, 2], pads=[0, 1, 2, 0], ceil_mode=1),
        lambda g: g("ConvTranspose", "x", W[:4], strides=[2, 2], pads=[1, 0, 1, 0], output_padding=[1, 1]),
        lambda g: g("Pad", "x", [0, 0, 2, 1, 0, 0, 1, 0], mode="reflect"),
    ],
)
def test_windows_follow_open_axes(make, g):
    path = g.save(make(g), ["n", 4, "h", "w"], 22)
    assert_as_runtime(path, *(normal(1, 4, n, 15 - n) for n in range(4, 11)), tolerance=1e-4)


@pytest.mark.parametrize(
    ("make", "shape", "sizes", "dynamic"),
    [
        (lambda g: g("MatMul", "x", normal(37, 2)), ["n", "t", "k"], [(5, 37), (90, 37)], [1]),
        (lambda g: g("MatMul", "x", normal(64, 2)), ["n", "k"], [(64,)], []),
        (lambda g: g("Conv", "x", W[:, :3]), ["n", "c", "h", "w"], [(3, 5, 9)], [2, 3]),
        (lambda g: g("Reshape", "x", [0, -1, 7]), ["n", "t"], [(7,), (70,)], [1]),
        (lambda g: g("MatMul", g("Flatten", "x"), normal(784, 2)), ["n", "h", "w"], [(28, 28)], []),
    ],
)
def test_open_axes_that_cannot_be_64_long(make, shape, sizes, dynamic, g):
    path = g.save(make(g), shape)
    assert_as_runtime(path, *(normal(2, *size) for size in sizes), tolerance=1e-4)
    assert minilow.import_model(path).dynamic == [dynamic]


def test_an_example_gives_lengths_that_no_trial_finds(g):
    y = g("MatMul", g("Flatten", g("MaxPool", "x", kernel_shape=[5], strides=[5])), normal(23, 2))
    path, x = g.save(y, ["n", 1, "t"]), normal(2, 1, 115)
    with pytest.raises(ValueError, match="MatMul node.*pass an example"):
        minilow.import_model(path)
    np.testing.assert_allclose(minilow.import_model(path, x).freeze()(x), by_runtime(path, x), 1e-5)


def test_positions_and_masks_as_transformers_make_them(g):
    batch, tokens = (g("Squeeze", length(g, "x", axis)) for axis in (0, 1))
    positions = g("Slice", np.arange(100)[None], [0], length(g, "x", 1), [1])
    h = g("Add", "x", g("Gather", normal(100, 2), positions))
    rows = g("Mul", g("Unsqueeze", g("Range", 0, batch, 1), [1]), tokens)
    places = g("Add", rows, g("Range", 0, tokens, 1))
    path = g.save(g("Add", h, g("Gather", g("Reshape", h, [-1, 2]), places)), ["n", "t", 2])
    frozen = assert_as_runtime(path, normal(1, 1, 2), normal(5, 7, 2), normal(2, 100, 2))
    inference.export_onnx(frozen, None, path)
    np.testing.assert_allclose(by_runtime(path, x := normal(4, 3, 2), in_rows=False), frozen(x), 1e-6)


def test_a_built_in_batch_size_refuses_its_multiples_since_it_may_be_time(g):
    path = g.save(g("Softmax", g("Add", "x", normal(3, 4)), axis=0), [3, 4])
    model, x = minilow.import_model(path), normal(6, 4)
    expected = by_runtime(path, x[:3], in_rows=False)
    assert model.fixed_batch == 3
    for run in (model, reloaded(model.freeze())):
        np.testing.assert_allclose(getattr(run(x[:3]), "array", run(x[:3])), expected, 1e-6)
        for other in (x, x[:2]):
            with pytest.raises(ValueError, match="built in"):
                run(other)


def test_a_stated_batch_size_costs_nothing(g):
    path = g.save(g("Relu", g("Reshape", "x", [789_444, 10_000])), [789_444, 100, 100])
    assert inference.import_onnx(path)(normal(3, 100, 100)).shape == (3, 10_000)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda g: g("Relu", "x"), [1, 10**5, 10**5], "input of shape"),
        (lambda g: g("Add", "x", g("ConstantOfShape", [10**6, 10**6])), [1, 1], "ConstantOfShape.*limit"),
        (lambda g: g("Add", "x", g("Range", 0.0, 1e12, 1.0)), [1, 1], "Range.*steps"),
        (lambda g: g("Tile", "x", [10**6, 10**6]), [1, 1], "Tile.*limit"),
        (lambda g: g("Pad", "x", [10**6] * 4), [1, 1], "Pad.*limit"),
        (lambda g: g("Add", "x", g("Transpose", "x")), [1, 10**5], "Add.*limit"),
        (lambda g: g("Conv", "x", W, pads=[10**5] * 4), [1, 4, 3, 3], "Conv.*limit"),
        (lambda g: g("ConvTranspose", "x", W[:4], strides=[10**5] * 2), [1, 4, 3, 3], "ConvTranspose.*limit"),
        (lambda g: g("Resize", "x", "", np.float32([1, 1, 1e5, 1e5])), [1, 1, 3, 3], "Resize.*limit"),
        (
            lambda g: g("BatchNormalization", "x", *np.ones((4, 2), "f4"), outputs=5)[0],
            [1, 2],
            "evaluation mode",
        ),
    ],
)
def test_refusals_are_quick(make, shape, message, g):
    path, start = g.save(make(g), shape), time.process_time()
    with pytest.raises(ValueError, match=message):
        minilow.import_model(path)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [("RNN", 1, {}), ("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1}), ("GRU", 3, {})],
)
def test_recurrent_layers(op, gates, settings, direction, g):
    count = 1 + (direction == "bidirectional")
    weights = (normal(count, 3 * gates, 4), normal(count, 3 * gates, 3), normal(count, 6 * gates))
    y, h = g(
        op,
        g("Transpose", "x", perm=[1, 0, 2]),
        *weights,
        hidden_size=3,
        direction=direction,
        outputs=2,
        **settings,
    )
    is_loop = op == "GRU" and not settings
    path = g.save(g("Transpose", g("Add", y, h), perm=[2, 0, 1, 3]), ["n", 5 if is_loop else "t", 4])
    assert_as_runtime(path, normal(2, 5, 4), normal(3, 5 if is_loop else 9, 4))


def by_qonnx(name):
    try:
        return importlib.import_module(f"qonnx.custom_op.general.{name}")
    except ImportError:
        missing("qonnx")


@pytest.mark.parametrize("format", [(4, 3, 7, 448), (5, 2, 15, 57344), (2, 1, 1, 6), (3, 2, 5, 100)])
def test_float_quant(format, g):
    frozen = inference.import_onnx(g.save(g("FloatQuant", "x", 0.5, *map(float, format), **QONNX), ["n", 50]))
    x = normal(20, 50) * 2 ** np.arange(-20, 20, 2, np.float32)[:, None]
    expected = by_qonnx("floatquant").float_quant(x, 0.5, *format[:3], max_val=format[3])
    np.testing.assert_array_equal(frozen(x), expected)


@pytest.mark.parametrize(("count", "scale", "bias"), [(1, 2.0, -1.0), (3, 1.0, 0.0), (6, 1.0, -3.0)])
def test_multi_threshold_leads_to_exact_sums(count, scale, bias, g):
    thresholds, weights = np.sort(np.rint(2 * normal(4, count))), np.sign(W)
    h = g("MultiThreshold", "x", thresholds, out_scale=scale, out_bias=bias, out_dtype="INT4", **QONNX)
    frozen, x = (
        inference.import_onnx(g.save(g("Conv", h, weights), ["n", 4, 5, 5])),
        np.rint(normal(2, 4, 5, 5)),
    )
    levels = by_qonnx("multithreshold").multithreshold(x, thresholds, scale, bias)
    np.testing.assert_array_equal(frozen(x), F.convolution_2d(levels, weights).array)
    assert [y.dtype for key, y in frozen.trace(x).items() if key.endswith("sums")] == [np.int64]
    assert ("BitConvolution" in ops(frozen)) == (count == 1)


NODE_TESTS = (
    *(
        "and_",
        "argmin",
        "castlike",
        "clip",
        "concat",
        "conv",
        "convinteger",
        "convtranspose",
        "div",
        "expand",
    ),
    *(
        "dequantizelinear",
        "dynamicquantizelinear",
        "quantizelinear",
        "qlinearconv",
        "qlinearmatmul",
        "gather",
    ),
    *("gatherelements", "gru", "lstm", "matmulinteger", "mod", "pad", "pow", "reshape", "resize", "slice"),
    *("rmsnormalization", "softmax", "split", "squeeze", "tile", "trilu", "reduce_log_sum_exp"),
)


def test_onnxs_own_node_tests(tmp_path):
    """A case's first input is the model's, and its others are constants. It is right, or refused by name."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name in NODE_TESTS:
            importlib.import_module(f"{node.__name__}.{name}")
    right = 0
    for case in node._NodeTestCases:
        inputs, expected = (
            [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                for x in part
            ]
            for part in case.data_sets[0]
        )
        graph = case.model.graph
        if len(graph.node) > 1:
            continue
        graph.initializer.extend(
            onnx.numpy_helper.from_array(x, info.name) for x, info in zip(inputs[1:], graph.input[1:])
        )
        onnx.save(case.model, path := tmp_path / "case.onnx")
        try:
            outputs = inference.import_onnx(path)(inputs[0])
        except ValueError as error:
            assert any(words in str(error) for words in (" node '", "the input '", "empty axis")), case.name
            continue
        for y, wanted in zip(leaves(outputs), expected, strict=True):
            tolerance = 0 if y.dtype.kind != "f" else case.rtol * (4 if wanted.itemsize == 2 else 1)
            assert y.dtype == wanted.dtype or wanted.dtype.kind == "V", case.name
            np.testing.assert_allclose(
                y, wanted.astype(y.dtype), tolerance, 2e-6, err_msg=case.name, strict=True
            )
        right += 1
    assert right >= 200
