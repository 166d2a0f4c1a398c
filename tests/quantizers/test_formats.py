"""BFP, floating-point and MX formats: their edges, and the faults that other libraries have had."""

import numpy as np
import pytest

import minilow
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda
from tests.support.families import FAMILIES, using

pytestmark = pytest.mark.filterwarnings("error")
INF, NAN, TINY = np.inf, np.nan, 2.0**-149
TOP = float(np.finfo(np.float32).max)
E4M3 = Q.Float("e4m3")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def rounded(quantizer, x, device=-1, dtype=np.float32):
    y = cuda.to_cpu(quantizer(cuda.to_device(device, np.asarray(x, dtype))).array)
    assert y.dtype == dtype
    return y


KNOWN = {
    "ties and subnormals": (E4M3, [1.0625, 1.1875, 2**-9, 2**-10, 3 * 2**-10], [1, 1.25, 2**-9, 0, 2**-8]),
    "one rounding": (E4M3, [1.0625 + 2**-13], [1.125]),
    "sticky bits": (Q.Float("bfloat16"), [1 + 2**-8 + 2**-23, 3 * 2.0**-134], [1 + 2**-7, 2.0**-132]),
    "below the least normal": (Q.Float("e3m4"), [2**-3 + 2**-7, 0.6 * 2**-6], [2**-3, 2**-6]),
    "saturation": (E4M3, [NAN, INF, -INF, 500], [NAN, 448, -448, 448]),
    "e3m4 reaches 30": (Q.Float("e3m4"), [NAN, 29, 99], [NAN, 29, 30]),
    "e4m3_ieee above 15": (Q.Float("e4m3_ieee"), [15, 16, 100, 250], [15, 16, 96, 240]),
    "overflow": (Q.Float("e5m2"), [61439, 61440, -INF, NAN], [57344, INF, -INF, NAN]),
    "up": (
        Q.Float("e5m2", "up"),
        [1.01, -1.24, TINY, 1e5, -1e5, -INF],
        [1.25, -1, 2**-16, INF, -57344, -INF],
    ),
    "down": (Q.Float("e5m2", "down"), [1.24, -1.01, -TINY, 1e5, -1e5], [1, -1.25, -(2**-16), 57344, -INF]),
    "rtz": (Q.Float("e5m2", "rtz"), [1.24, -1e5, INF], [1, -57344, INF]),
    "rnaz": (Q.Float("e5m2", "rnaz"), [1.125, -1.125, 1.12], [1.25, -1.25, 1]),
    "rntz": (Q.Float("e5m2", "rntz"), [1.375, -1.375, 1.38], [1.25, -1.25, 1.5]),
    "daz": (Q.Float("e4m3", "up", daz=True), [0.99 * 2**-6, 2**-6], [0, 2**-6]),
    "any widths": (Q.Float((3, 1)), [12, 14, 0.13, 5], [12, INF, 0.125, 4]),
    "unusable scale": (Q.Float("e4m3", scaling="channel"), [[0, 0], [INF, 1.05]], [[0, 0], [448, 1]]),
    "MX e4m3": (Q.MX("e4m3"), [957, 1], [896, 1]),
    "MX e5m2": (Q.MX("e5m2"), [127.99999], [112]),
    "MX e3m2": (Q.MX("e3m2"), [31, 0.07], [28, 0.0625]),
    "MX e2m3": (Q.MX("e2m3"), [7.9, 0.13], [7.5, 0.125]),
    "MX e2m1": (Q.MX("e2m1"), [7, 5, 0.25, -0.3], [6, 4, 0, -0.5]),
    "MX int8": (Q.MX("int8"), [-127.9, 2.5, 0.4], [-127, 2, 0]),
    "MX's least scale": (Q.MX("e4m3"), [2.0**-136, 2.0**-138], [2.0**-136, 0]),
    "MX not finite": (Q.MX("e4m3", 2), [INF, 1, 1, NAN, 1], [NAN] * 4 + [1]),
    "BFP's clamp": (Q.BFP(3, eps=0), [[1, -1, 3 / 16, 5 / 16]], [[7 / 8, -7 / 8, 1 / 4, 1 / 4]]),
    "BFP's exact logarithm": (Q.BFP(3), [[1024 + 2**-13, 100]], [[1024, 0]]),
    "BFP of zeros with no eps": (Q.BFP(3, eps=0), [[0, 0]], [[0, 0]]),
    "BFP of subnormals": (Q.BFP(2, eps=0), [[15 * TINY, 7 * TINY]], [[12 * TINY, 8 * TINY]]),
    "BFP at the top": (Q.BFP(2), [[TOP]], [[3 * 2.0**126]]),
    "BFP not finite": (Q.BFP(3), [[INF, 1], [NAN, 1], [3, 1]], [[NAN, NAN], [NAN, NAN], [3, 1]]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", KNOWN)
def test_known_values(device, name, dtype):
    quantizer, x, expected = KNOWN[name]
    np.testing.assert_array_equal(rounded(quantizer, x, device, dtype), expected)


def test_known_values_on_every_family(family):
    for name, (quantizer, x, expected) in KNOWN.items():
        np.testing.assert_array_equal(rounded(quantizer, x), expected, name)


@pytest.mark.parametrize("rounding", ["rne", "up", "stochastic"])
@pytest.mark.parametrize("format", ["e5m2", "e4m3"])
def test_scaling_keeps_the_maximum(device, format, rounding):
    x = np.float32([1, 0.013, TOP, *abs(normal(40))])[:, None]
    y = rounded(Q.Float(format, rounding, "channel"), x, device)
    np.testing.assert_allclose(y, x, rtol=3e-7)


def test_float64_is_rounded_once(device):
    assert rounded(E4M3, [1.0625 + 2**-40], device, np.float64) == 1.125
    assert rounded(Q.BFP(2, eps=0), [[7e300]], device, np.float64) == 3 * 2.0**998


def test_float16_agrees_with_numpy_and_stays_finite(device):
    x = normal(500) * np.float32(2) ** np.arange(-30, 20).repeat(10).astype("f")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(rounded(Q.Float("float16"), x, device), x.astype(np.float16))
    for quantizer, top in [
        (Q.Float("bfloat16"), 65280),
        (Q.BFP(3), 57344),
        (Q.Float("e4m3", "up", "tensor"), 65504),
    ]:
        assert rounded(quantizer, [[65504, 0]], device, np.float16).tolist() == [[top, 0]]
    assert rounded(Q.BFP(2), [[2**-10]], device, np.float16) == 3 * 2**-12  # eps is lost in float16


QUANTIZERS = [
    Q.BFP(7),
    Q.BFP(3, "tile", 4, "stochastic"),
    Q.BFP(16, "tensor", eps=0),
    Q.Float("e4m3", scaling="tensor"),
    Q.Float("e5m2", "stochastic", "channel"),
    Q.Float("e3m4", "down"),
    Q.Float("bfloat16"),
    Q.Float((4, 0)),
    *(Q.MX(element, 5) for element in ("e5m2", "e4m3", "e3m2", "e2m3", "e2m1", "int8")),
]


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
class TestEveryFormat:
    def test_zeros_subnormals_and_odd_shapes(self, quantizer):
        for family in FAMILIES:
            with using(family):
                assert not rounded(quantizer, np.zeros((2, 3))).any()
                assert np.isfinite(rounded(quantizer, normal(2, 3) * 1e-42)).all()
                for shape in [(), (0,), (0, 3), (3, 0), (1, 1, 1)]:
                    assert rounded(quantizer, np.ones(shape)).shape == shape

    def test_views_equal_their_copies_and_the_gradient_passes(self, quantizer):
        x = normal(6, 5, 14)
        for view in (x.transpose(0, 2, 1), x[::-1, :, ::2], np.broadcast_to(x[0], x.shape)):
            minilow.random.seed(0)
            expected, variable = quantizer.quantize(view.copy()), Variable(view)
            minilow.random.seed(0)
            y = quantizer(variable)
            np.testing.assert_array_equal(y.array, expected)
            y.grad = expected
            y.backward()
            np.testing.assert_array_equal(variable.grad, expected)

    def test_codes_hold_the_evaluated_values(self, quantizer):
        for x in (normal(9, 2, 7), normal(11) * np.float32(1e-40), np.zeros((2, 3), "f"), normal(0, 2)):
            arrays = quantizer._to_codes(x)
            assert arrays["codes"].shape == x.shape and (arrays["codes"] < 2**quantizer.bits).all()
            with minilow.using_config("train", False):
                np.testing.assert_array_equal(
                    quantizer._from_codes(arrays), quantizer.quantize(x), strict=True
                )

    def test_inconsistent_codes_raise(self, quantizer):
        good = quantizer._to_codes(normal(9, 7))
        wrongs = [{}, good | {"extra": good["codes"]}, good | {"codes": good["codes"].astype(int)}]
        wrongs.append(good | {"codes": np.full((9, 7), 2**quantizer.bits, np.uint64)})
        for name in set(good) - {"codes"}:
            huge = np.full(good[name].shape, 999, np.int16) if name == "exponents" else -good[name]
            wrongs += [good | {name: bad} for bad in (good[name][1:], good[name].astype("d"), huge)]
        for arrays in wrongs:
            with pytest.raises(ValueError):
                quantizer._from_codes(arrays)
        with pytest.raises(ValueError, match="finite"):
            quantizer._to_codes(np.float32([NAN]))

    def test_settings_rebuild_it(self, quantizer):
        assert vars(type(quantizer)(**quantizer._settings())) == vars(quantizer)


def test_widths_and_the_layout_of_codes():
    assert [q.bits for q in QUANTIZERS] == [8, 4, 17, 8, 8, 8, 16, 5, 8, 8, 6, 6, 4, 8]
    x = normal(99) * np.float32(1e-3)
    np.testing.assert_array_equal(Q.Float("float16")._to_codes(x)["codes"], x.astype("e").view(np.uint16))


def test_mx_blocks_stay_in_their_row(device):
    x, quantizer = normal(2, 33) * np.float32([[1000], [0.001]]), Q.MX("e4m3")
    np.testing.assert_array_equal(rounded(quantizer, x, device), [rounded(quantizer, row) for row in x])


def test_stochastic_rounding_is_unbiased():
    x = np.float32([[1.03125], [-1.03125]]).repeat(10**6, 1)
    for quantizer in (Q.Float("e4m3", "stochastic"), Q.BFP(4, rounding="stochastic")):
        y = quantizer.quantize(x)
        assert set(np.unique(y)) == {-1.125, -1, 1, 1.125}
        assert abs(y.mean(axis=1, dtype=np.float64) - x[:, 0]).max() < 3e-4
        assert not np.array_equal(y, quantizer.quantize(x))


@pytest.mark.parametrize(
    "quantizer", [Q.BFP(3, "tile", rounding="stochastic"), Q.Float("e4m3", "stochastic", "tensor")], ids=repr
)
def test_a_seed_gives_the_same_bits_everywhere(gpu, quantizer):
    def draw(device=-1):
        minilow.random.seed(7)
        return rounded(quantizer, normal(70, 1100), device).tobytes()

    expected = draw(0)
    for family in FAMILIES:
        for threads in (1, 3):
            with using(family, threads):
                assert draw() == expected


def test_evaluation_rounds_to_nearest_and_draws_nothing():
    before = minilow.random.get_state()
    with minilow.using_config("train", False):
        np.testing.assert_array_equal(
            rounded(Q.Float("e4m3", "stochastic"), normal(99)), rounded(E4M3, normal(99))
        )
    np.testing.assert_array_equal(minilow.random.get_state(), before)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Q.BFP(0), "mant_bits"),
        (lambda: Q.BFP(7.5), "mant_bits"),
        (lambda: Q.BFP(7, "rows"), "blocks"),
        (lambda: Q.BFP(7, tile=8), "tile goes with"),
        (lambda: Q.BFP(7, "tile", -1), "tile"),
        (lambda: Q.BFP(7, rounding="rtz"), "rounding"),
        (lambda: Q.BFP(7, eps=-1), "eps"),
        (lambda: Q.Float("e9m9"), "format"),
        (lambda: Q.Float((9, 2)), "exponent bits"),
        (lambda: Q.Float("e4m3", scaling="row"), "scaling"),
        (lambda: Q.MX("e3m4"), "format"),
        (lambda: Q.MX("e4m3", 0), "block"),
        (lambda: E4M3.quantize(np.arange(3)), "x must be float"),
        (lambda: Precision.fp8("fp4"), "recipe"),
        (lambda: Precision.bfp(7, "rows"), "scheme"),
        (lambda: Precision.bfp(7, "per_sample", 24), "tile goes with"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
