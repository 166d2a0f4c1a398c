"""BFP and MXINT8 as integers: their codes, their matrices, and the layers that multiply them."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda, kernels
from minilow.kernels import IntMatrix
from minilow.kernels.matmul import table
from tests.support.families import FAMILIES, using

F32 = np.float32
TILES, MX = Q.BFP(7, "tile", 10), Q.MX("int8", 12)
ENCODED = [
    TILES,
    MX,
    Q.BFP(7, "tile", 8, "stochastic", eps=0),
    Q.BFP(1, "tile"),
    Q.BFP(7, eps=0),
    Q.BFP(3, rounding="stochastic"),
    Q.BFP(5, "tensor", rounding="stochastic"),
    Q.BFP(7, "tile", 0),
    Q.MX("int8"),
]


def normal(*shape):
    rng = np.random.default_rng(shape)
    return rng.standard_normal(shape, F32) * 2 ** rng.integers(-2, 3, shape).astype(F32)


def assert_encodes(quantizer, x, device=-1):
    minilow.random.seed(0)
    expected = quantizer.quantize(x)
    minilow.random.seed(0)
    codes = quantizer.encode(cuda.to_device(device, x))
    assert isinstance(codes, IntMatrix) and codes.codes.dtype == np.int8
    assert abs(cuda.to_cpu(codes.codes)).max(initial=0) <= codes.span[1] == 2 ** (quantizer.bits - 1) - 1
    np.testing.assert_array_equal(cuda.to_cpu(codes.unpack()), expected)


@pytest.mark.parametrize("quantizer", ENCODED, ids=repr)
def test_codes_give_the_quantised_values(device, quantizer):
    x = normal(29, 53)
    x[:10, :24] = 0
    for each in (x, np.asfortranarray(x), x[:1], x[:0], x.astype(np.float16)):
        assert_encodes(quantizer, each, device)
    x[3, 40], x[20, 0] = np.nan, -np.inf
    assert_encodes(quantizer, x, device)


@pytest.mark.parametrize("quantizer", ENCODED, ids=repr)
def test_codes_at_the_ends_of_the_floats(quantizer):
    x = normal(11, 35).clip(-4, 4)
    for exponent in (-149, -146, -140, -128, -121, 125):
        assert_encodes(quantizer, np.ldexp(x, exponent))
    for exponent in (-24, -22, -19, 13):
        assert_encodes(quantizer, np.ldexp(x, exponent).astype(np.float16))


def test_what_has_no_codes():
    x = normal(30, 30)
    for quantizer in (Q.BFP(8), Q.MX("e2m3"), Q.Float("e4m3"), Q.BFP(7, "tile", 3), Q.MX("int8", 2)):
        assert quantizer.encode(x) is None
    assert TILES.encode(x.reshape(3, 10, 30)) is None and TILES.encode(x.astype(np.float64)) is None


@pytest.mark.parametrize("quantizer", [TILES, MX], ids=repr)
def test_rearranged_blocks_keep_their_values(device, quantizer):
    x = quantizer.encode(cuda.to_device(device, normal(36, 25)))
    values, factors = cuda.to_cpu(x.unpack()), 2.0 ** np.arange(-18, 18)
    top = x.map_rows(lambda rows: rows[3:7])
    pairs = [
        (top, values[3:7]),
        (x.reshape_rows(4, 9), values.reshape(4, 9, 25)),
        (x.reshape_rows(4, 9).flattened(2, 2), values.reshape(2, 2, -1)),
        (x.joined([x]), np.concatenate([values, values])),
        (x.joined([top]), np.concatenate([values, values[3:7]])),
        (x.scaled(0.5), values / 2),
        (x.scaled(factors.tolist()), values * factors[:, None]),
    ]
    for matrix, expected in pairs:
        assert matrix.kind == "integers" and matrix.scale is None
        np.testing.assert_array_equal(cuda.to_cpu(matrix.unpack()), expected)
        transposed, scale = matrix.transposed()
        assert scale is None
        np.testing.assert_array_equal(cuda.to_cpu(transposed.unpack()), expected.mT)
    assert x.joined([x]).transposed()[0].kind == ("integers" if quantizer is TILES else "floats")
    other = Q.MX("int8", 9).encode(x.unpack())
    np.testing.assert_array_equal(cuda.to_cpu(x.joined([other]).unpack())[36:], cuda.to_cpu(other.unpack()))


def by_blocks(a, b, size):
    """a·bᵀ, with each block's sum exact, and the blocks added in float32."""
    total = np.zeros((len(a), len(b)), F32)
    for k in range(0, a.shape[1], size):
        total += (a[:, k : k + size].astype(np.float64) @ b[:, k : k + size].T).astype(F32)
    return total


@pytest.fixture
def used(monkeypatch):
    """The kernels of a layer's products, in order."""
    names, plan = [], table.look_up
    monkeypatch.setattr(table, "look_up", lambda *args: names.append((found := plan(*args)).kernel) or found)
    return names


def run(operation, arrays, device=-1, g=None, **options):
    inputs = [Variable(cuda.to_device(device, array)) for array in arrays]
    y = operation(*inputs, **options)
    y.grad = cuda.to_device(device, normal(*y.shape) if g is None else g)
    y.backward()
    return cuda.to_cpu([y.array, *(x.grad for x in inputs)])


@pytest.mark.parametrize("family", FAMILIES)
def test_all_three_products_of_a_tiled_layer_add_exact_blocks_in_order(family, used):
    arrays = normal(37, 45), normal(53, 45)
    with using(family, threads=3):
        got = run(F.linear, arrays, precision=Precision(TILES, TILES, grad_output=TILES))
    x, W, g = map(TILES.quantize, (*arrays, normal(37, 53)))
    assert used == ["int8"] * 3
    for ours, (a, b) in zip(got, [(x, W), (g, W.T), (g.T, x.T)]):
        np.testing.assert_array_equal(ours, by_blocks(a, b, 10))


OPERATIONS = {
    "linear": (F.linear, {}, (1, 1, 1), (19, 30), (21, 30)),
    "tokens": (F.linear, {"n_batch_axes": 2}, (2, 1, 2), (3, 11, 30), (21, 30)),
    "matmul": (F.matmul, {}, (1, 0, 1), (19, 30), (30, 21)),
    "stacks": (F.matmul, {}, (2, 1, 2), (19, 30), (2, 30, 21)),
    "convolution": (F.convolution_2d, {"pad": 1, "stride": (1, 2)}, (1, 1, 1), (2, 29, 5, 6), (9, 29, 3, 2)),
    "padded": (F.convolution_2d, {"pad": 2, "pad_value": -1}, (1, 1, 1), (2, 24, 4, 3), (13, 24, 2, 3)),
    "groups": (F.convolution_2d, {"groups": 2, "dilate": 2}, (1, 1, 1), (2, 26, 5, 6), (8, 13, 2, 2)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("second", [None, Q.Integer(4, "channel"), Q.Sign("identity"), Q.BFP(5, "tile", 9)])
@pytest.mark.parametrize("quantizer", [TILES, MX, Q.BFP(7), Q.BFP(6, "tensor")], ids=repr)
def test_layers_multiply_the_values_of_quantize(quantizer, second, name, device=-1):
    operation, options, axes, *shapes = OPERATIONS[name]
    formats, arrays = (quantizer, second or quantizer, quantizer), [normal(*shape) for shape in shapes]
    precision = Precision(*formats[:2], grad_output=quantizer)
    got = run(operation, arrays, device, precision=precision, **options)
    *rounded, g = (
        q.quantize(x.swapaxes(min(axis, x.ndim - 1), -1)).swapaxes(min(axis, x.ndim - 1), -1)
        if q is MX
        else q.quantize(x)
        for q, x, axis in zip(formats, (*arrays, normal(*got[0].shape)), axes)
    )
    for ours, expected in zip(got, run(operation, rounded, g=g, **options)):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("name", ["linear", "convolution"])
@pytest.mark.parametrize("quantizer", [TILES, MX, Q.BFP(6, "tensor")], ids=repr)
def test_layers_on_the_gpu(gpu, quantizer, name):
    test_layers_multiply_the_values_of_quantize(quantizer, None, name, 0)


@pytest.mark.parametrize(
    "quantizer, name, integers",
    [
        (MX, "linear", True),
        (MX, "convolution", True),
        (MX, "groups", False),
        (TILES, "matmul", True),
        (TILES, "convolution", False),
        (TILES, "tokens", False),
        (Q.BFP(7), "convolution", True),
    ],
)
def test_the_kernel_says_where_the_scales_fit(quantizer, name, integers, used):
    operation, options, _, *shapes = OPERATIONS[name]
    operation(*(normal(*shape) for shape in shapes), precision=Precision(quantizer, quantizer), **options)
    assert (used[-1] == "int8") == integers


def test_a_lost_block_reaches_only_the_windows_that_read_it():
    x = normal(2, 20, 5, 5)
    x[1, 15, 0, 4] = np.inf
    lost = np.zeros((2, 3, 5, 5), bool)
    lost[1, :, :2, 3:] = True
    y = F.convolution_2d(x, normal(3, 20, 3, 3), pad=1, precision=Precision(MX, MX))
    np.testing.assert_array_equal(np.isnan(y.array), lost)


@pytest.mark.parametrize("exponents", [(123, -110), (-110, 123), (-140, 100), (100, -140), (-70, -70)])
@pytest.mark.parametrize("quantizer", [Q.BFP(7, "tile", 12, eps=0), MX, Q.BFP(7, eps=0)], ids=repr)
@pytest.mark.parametrize("family", FAMILIES)
def test_scales_at_the_ends_of_float32(family, quantizer, exponents):
    a, b = (np.ldexp(normal(rows, 30), exponent) for rows, exponent in zip((13, 35), exponents))
    with using(family):
        y = kernels.dot(quantizer.encode(a), quantizer.encode(b))
    size = 30 if getattr(quantizer, "blocks", None) == "sample" else 12
    np.testing.assert_array_equal(y, by_blocks(quantizer.quantize(a), quantizer.quantize(b), size))


@pytest.mark.parametrize("quantizer", [MX, Q.BFP(7, eps=0)], ids=repr)
def test_a_vast_scale_on_the_gpu(gpu, quantizer):
    arrays = np.ldexp(normal(13, 30), 123), np.ldexp(normal(35, 30), -110)
    here, there = (kernels.dot(*map(quantizer.encode, xs)) for xs in (arrays, cuda.to_gpu(arrays)))
    assert np.isfinite(here).all()
    np.testing.assert_array_equal(there.get(), here)
