"""Each CUDA kernel against the reference."""

import inspect

import numpy as np
import pytest

from minilow import cuda
from minilow.kernels import gpu as kernels
from minilow.kernels import reference
from minilow.kernels.gpu import bits, launcher
from minilow.kernels.window import Window
from tests.support import kernel_cases
from tests.support.devices import upload
from tests.support.emulator.arrays import Device
from tests.support.kernel_cases import junk, normal, words

NAMES = sorted(kernel_cases.REFERENCES - kernel_cases.CPU_ONLY)


@pytest.fixture(params=["mma", "popc"])
def gemm(request, gpu, monkeypatch):
    """Force one of the two binary GEMMs."""
    if request.param == "mma" and int(gpu.xp.cuda.Device().compute_capability) < 80:
        pytest.skip("this card lacks the instruction")
    monkeypatch.setattr(bits, "gemm_kernel", lambda: request.param)


def check_seeds(name, seeds):
    for seed in seeds:
        arrays = kernel_cases.run(kernels, name, seed, upload)
        kernel_cases.assert_matches_reference(name, seed, cuda.to_cpu(arrays))


def check(name, *arguments, move=upload, tolerance=0):
    """Compare every array after a call on each device."""
    moved = [move(x) if isinstance(x, np.ndarray) else x for x in arguments]
    getattr(kernels, name)(*moved)
    getattr(reference, name)(*arguments)
    for got, expected in zip(moved, arguments):
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(got.get(), expected, rtol=tolerance, atol=tolerance)


def misaligned(x):
    return cuda.to_gpu(np.concatenate([x.ravel()[:1], x.ravel()]))[1:].reshape(x.shape)


def product(a, b, length, out):
    ones = [np.ones(x.shape[:2], np.float32) for x in (a, b)]
    return a, b, length, True, True, *ones, None, None, None, out


def test_gemm_matches_the_reference(gemm):
    check_seeds("dot_bits", range(24))


@pytest.mark.parametrize("length, move", [(2176, upload), (2100, upload), (512, misaligned), (0, upload)])
def test_gemm_of_whole_tiles_and_many_slices(gemm, length, move):
    rng = np.random.default_rng(0)
    a, b = words(rng, 1, 129, length), words(rng, 1, 194, length)
    check("dot_bits", *product(a, b, length, junk(1, 129, 194)), move=move if length else cuda.to_gpu)


def test_gemm_of_whole_tiles_with_factors_and_bias(gemm):
    rng = np.random.default_rng(0)
    operands = words(rng, 2, 128, 40), words(rng, 2, 128, 40), 40, False, True
    a_factor, b_factor, bias = normal(rng, 3, 2, 128)
    check("dot_bits", *operands, a_factor, b_factor, None, None, bias, junk(2, 128, 128))


def test_gemm_counts_do_not_overflow(gemm):
    a = np.zeros((1, 2, 2100), np.uint32)
    a[0, 0] = 2**32 - 1
    arguments = [upload(x) if isinstance(x, np.ndarray) else x for x in product(a, a, 67200, junk(1, 2, 2))]
    kernels.dot_bits(*arguments)
    assert arguments[-1].get().tolist() == [[[67200, -67200], [-67200, 67200]]]


@pytest.mark.parametrize(
    "name, sound, faulty",
    [
        ("popc", "__syncthreads();\n        const int depth", "const int depth"),
        ("popc", "__syncthreads();\n    }", "}"),
        ("mma", "__syncthreads();  // the slice", "//"),
        ("mma", "__syncthreads();  // the ring", "//"),
        ("mma", '"n"(STAGES - 2)', '"n"(STAGES - 1)'),
        ("mma", "{%4, %5, %6, %7}", "{%4, %6, %5, %7}"),
    ],
    ids=[
        "first barrier",
        "second barrier",
        "ring barrier",
        "staging barrier",
        "early read",
        "swapped operands",
    ],
)
def test_a_fault_planted_in_a_gemm_is_caught(emulated, monkeypatch, tmp_path, name, sound, faulty):
    gemm = bits._GEMMS[name]
    source = gemm.kernel.path.read_text().replace('"gemm.h"', f'"{launcher.FOLDER / "gemm.h"}"')
    assert source.count(sound) == 1
    (tmp_path / "faulty.cu").write_text(source.replace(sound, faulty))
    kernel = launcher.Kernel(tmp_path / "faulty.cu", gemm.kernel.name)
    monkeypatch.setitem(bits._GEMMS, "mma", gemm._replace(kernel=kernel))
    a = np.random.default_rng(0).integers(2**32, size=(1, 70, 64), dtype=np.uint32)
    with pytest.raises(AssertionError, match="order of threads|Mismatched elements"):
        check("dot_bits", *product(a, a, 2048, junk(1, 70, 70)))


@pytest.mark.parametrize(
    "name", sorted(set(NAMES) & set(dir(kernels)) - {"arrange", "arrange_codes", "dot_bits"})
)
def test_kernel_matches_the_reference(gpu, name):
    check_seeds(name, range(12))


def test_integer_products_of_many_kinds(gpu):
    check_seeds("dot_codes", range(12, 60))


@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_exists_with_the_signature_of_the_reference(name):
    assert inspect.signature(getattr(kernels, name)) == inspect.signature(getattr(reference, name))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("strict, expected", [(False, 0b0111100), (True, 0b0110000)])
def test_signs_of_zeros_and_subnormals(gpu, rows, strict, expected):
    row = np.float32([-1, -1e-45, -0.0, 0, 1e-45, np.inf, np.nan])
    x = upload(np.asfortranarray(np.tile(row, (1, rows, 1))))
    out, nan_flags = gpu.xp.empty((1, rows, 1), np.uint32), gpu.xp.empty((1, rows), np.float32)
    kernels.pack(x, None, strict, out, nan_flags, None)
    assert (out.get() == expected).all() and np.isnan(nan_flags.get()).all()


def test_pooling_tells_subnormals_apart(gpu):
    x = np.float32([0, 2e-45, 4e-45, -1e-45, -1e-45, 0]).reshape(1, 1, 6, 1)
    check(
        "max_pool",
        x,
        Window.make((1, 6), (1, 4), 4, 0, 1, True).axes,
        junk(1, 2, 1),
        junk(1, 1, 2, 1, dtype=np.uint8),
    )


@pytest.mark.parametrize("shape", [(9000, 64), (20000, 1), (9000, 3), (0, 4), (4, 0)])
def test_column_sums_of_many_slices(gpu, shape):
    rng = np.random.default_rng(0)
    out = junk(2, shape[1], dtype="f8")
    check("column_sums", normal(rng, *shape), normal(rng, shape[1]), None, out, tolerance=1e-10)


def test_threshold_gradient_of_many_slices(gpu):
    x, g = normal(np.random.default_rng(0), 2, 3, 2, 6001)
    outputs = junk(*x.shape), junk(2, 2, dtype="f8")
    check("threshold_gradient", x, g, np.float32([0.2, 0.4]), np.float32([1.5]), *outputs, tolerance=1e-10)


@pytest.mark.parametrize("move", [upload, misaligned])
def test_passes_of_four_elements_stride_over_the_grid(gpu, move):
    rng = np.random.default_rng(0)
    x, g, m, v = normal(rng, 4, 17003)
    vectors = normal(rng, 3, 7)
    check("affine", x.reshape(-1, 7), *vectors, None, None, junk(2429, 7), move=move)
    check("binarize", x.reshape(7, 7, -1), vectors[0], False, *vectors[1:], junk(7, 7, 347), move=move)
    check("surrogate", x[:, None], g[:, None], None, 1, 1.0, 0.5, junk(x.size, 1), None, move=move)
    check("adam", x, g, m, v * v, 0.01, 0.1, 0.001, 1e-8, 0.0, -1.0, 1.0, move=move)


@pytest.mark.parametrize("capability, name", [("75", "popc"), ("80", "mma"), ("90", "mma"), ("120", "popc")])
def test_the_gemm_is_chosen_by_the_card(emulated, monkeypatch, capability, name):
    monkeypatch.setattr(Device, "compute_capability", capability)
    monkeypatch.setattr(bits, "_compute_capability", bits._compute_capability.__wrapped__)
    assert kernels.gemm_kernel() == name
    assert kernels.describe().startswith(f"emulated GPU, binary GEMM by {name},")
