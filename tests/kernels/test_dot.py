"""The public `pack` and `dot`, on every kernel family."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minilow import kernels
from minilow.kernels import BitMatrix, dot, pack
from tests.support.families import FAMILIES, NATIVE, using
from tests.support.naive import assert_close, sign

needs_native = pytest.mark.skipif(not NATIVE, reason="the native kernels are not built")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ">f4"])
def test_sign_of_zero_and_of_tiny_values(family, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    x = np.array([[-1, -0.0, 0, 1, -tiny, tiny, -np.inf]], dtype)
    assert pack(x).unpack().tolist() == [[-1, 1, 1, 1, -1, 1, -1]]
    assert pack(x, zero=-1).unpack().tolist() == [[-1, -1, -1, 1, -1, 1, -1]]
    assert pack(x, zero=0, signed=False).unpack().tolist() == [[0, 0, 0, 1, 0, 1, 0]]


@pytest.mark.parametrize("length", [0, 1, 31, 33, 63, 65, 784, 70_001, 300_000])
def test_every_bit_agreeing_or_opposed(family, length):
    ones = np.ones((2, length), np.float32) * np.array([[1], [-1]], np.float32)
    for a, b in ((pack(ones), pack(ones)), (ones, pack(ones.repeat(21, axis=0))), (pack(ones), ones)):
        y = dot(a, b)
        assert y[:, [0, -1]].tolist() == [[length, -length], [-length, length]]


@pytest.mark.parametrize("shapes", [((0, 5), (30, 5)), ((3, 40), (0, 40)), ((2, 1, 9, 70), (3, 43, 70))])
def test_every_kind_of_operand(family, shapes):
    a, b = (normal(*shape) for shape in shapes)
    forms = [
        lambda x: (x, x),
        lambda x: (pack(x), sign(x)),
        lambda x: (pack(x, zero=0, signed=False).scaled(x[..., 0]), (x > 0) * x[..., :1]),
    ]
    for left, left_values in (form(a) for form in forms):
        for right, right_values in (form(b) for form in forms):
            assert_close(dot(left, right), left_values @ right_values.swapaxes(-1, -2))


def test_views_equal_their_copies(family):
    base = normal(80, 80)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1).reshape(80, 80)
    bits = pack(base[:50, :40])
    for view in (base.T, base[::-1, ::-1], base[::2, ::2], np.broadcast_to(base[0], (80, 80)), unaligned):
        view = view[:, :40]
        np.testing.assert_array_equal(pack(view).words, pack(view.copy()).words)
        assert_close(dot(view, bits), dot(view.copy(), bits), 1e-6)
        assert_close(dot(bits, view), dot(bits, view.copy()), 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_floats_keep_their_dtype(dtype):
    x = normal(3, 40).astype(dtype)
    y = dot(x, pack(normal(30, 40)))
    assert y.dtype == dtype
    assert_close(y, x.astype(float) @ sign(normal(30, 40)).T, 1e-3 if dtype is np.float16 else 1e-14)


def test_bits_can_be_given_as_words():
    bits = BitMatrix(np.array([[0b101]], np.uint32), 3)
    assert bits.unpack().tolist() == [[1, -1, 1]]
    with pytest.raises(ValueError, match="beyond length=2"):
        BitMatrix(bits.words, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack([[1.0]]), TypeError, "x must be a float array, got list"),
        (lambda: pack(np.ones((2, 2), int)), TypeError, "got int64"),
        (lambda: pack(normal(3)), ValueError, r"got \(3,\)"),
        (lambda: pack(normal(3, 3), zero=0), ValueError, "zero must be 1 or -1"),
        (lambda: pack(normal(3, 3)).scaled(normal(2)), ValueError, "scale must broadcast"),
        (lambda: dot(pack(normal(2, 33)), pack(normal(2, 34))), ValueError, r"\(2, 33\) and \(2, 34\)"),
        (lambda: dot(normal(2, 3), None), TypeError, "b must be a BitMatrix or a float array"),
        (lambda: kernels.set_num_threads(0), ValueError, "n must be at least 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def heavy_products():
    x = normal(200, 900)
    return dot(pack(x), pack(x)), dot(x, pack(x))


@needs_native
def test_several_python_threads():
    with using(NATIVE[0], threads=3), ThreadPoolExecutor(4) as pool:
        expected = heavy_products()
        for got in pool.map(lambda _: heavy_products(), range(24)):
            np.testing.assert_array_equal(got, expected)


@needs_native
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_fork():
    with using(NATIVE[0], threads=3), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, which is the point
        expected = heavy_products()
        if not (child := os.fork()):
            os._exit(0 if np.array_equal(heavy_products(), expected) else 1)
        assert os.waitpid(child, 0)[1] == 0


def python(code, **variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("MINILOW_", "OMP_"))}
    return subprocess.run([sys.executable, "-c", code], env=clean | variables, capture_output=True, text=True)


SHOW = "import minilow; print(*map(minilow.kernels.info().get, ('isa', 'threads')))"


def test_the_environment_sets_family_and_threads():
    assert python(SHOW, MINILOW_ISA="reference", OMP_NUM_THREADS="3,1").stdout == "reference 3\n"
    assert python(SHOW, MINILOW_NUM_THREADS="5", OMP_NUM_THREADS="3").stdout == f"{FAMILIES[0]} 5\n"
    assert "MINILOW_ISA must be one of" in python(SHOW, MINILOW_ISA="z80").stderr
    assert "MINILOW_NUM_THREADS must be a positive" in python(SHOW, MINILOW_NUM_THREADS="many").stderr


def test_without_native_kernels_it_warns_once():
    block = (
        "import sys, warnings; warnings.simplefilter('always'); sys.modules['minilow.kernels._native'] = None"
    )
    result = python(f"{block}\n{SHOW}\n{SHOW}", MINILOW_NUM_THREADS="1")
    assert result.stdout == "reference 1\n" * 2
    assert result.stderr.count("slow NumPy") == 1


def test_on_windows_the_advice_is_not_to_install_a_compiler():
    block = (
        "import sys; sys.modules['minilow.kernels._native'] = None; import minilow; sys.platform = 'win32'"
    )
    advice = python(f"{block}\n{SHOW}").stderr
    assert "WSL 2" in advice and "MINILOW_ISA=reference" in advice and "GCC" not in advice
    assert python(f"{block}\n{SHOW}", MINILOW_ISA="reference").stderr == ""


def test_ranks_on_one_host_share_its_cores():
    alone = int(python(SHOW).stdout.split()[1])
    assert int(python(SHOW, MPI_LOCALNRANKS="2").stdout.split()[1]) == max(1, alone // 2)
