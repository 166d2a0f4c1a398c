"""Each path of the GPU's convolution against the CPU."""

import numpy as np
import pytest

import minilow
from minilow import Precision, Variable, cuda
from minilow import functions as F
from minilow import quantizers as Q
from minilow.kernels.gpu import bits, cudnn
from tests.support.cases import output_gradients
from tests.support.devices import CudnnShim, assert_same
from tests.support.families import use_tiles_of

GEOMETRIES = {
    "same": {"pad": 1},
    "strided": {"stride": (2, 1), "pad": (0, 2), "dilate": (1, 2), "groups": 2},
    "cover_all": {"stride": 2, "pad": 1, "cover_all": True},
}
PRECISIONS = {
    "float": lambda: None,
    "weights": lambda: Precision(weight=Q.Sign()),
    "binary": Precision.binary,
    "scaled": lambda: Precision(input=Q.Step(), weight=Q.XNOR()),
}
OPERATIONS = ["Forward", "BackwardData", "BackwardFilter"]


@pytest.fixture
def used(monkeypatch):
    """The names of what ran: cuDNN's operations, and 'bits' for the binary GEMM."""
    names = []

    def convolve(operation, *arguments, original=cudnn._convolve):
        result = original(operation, *arguments)
        names.extend([] if result is None else [operation])
        return result

    def gemm_kernel(original=bits.gemm_kernel):
        names.append("bits")
        return original()

    monkeypatch.setattr(cudnn, "_convolve", convolve)
    monkeypatch.setattr(bits, "gemm_kernel", gemm_kernel)
    return names


def convolved(device, function, groups=1, dtype=np.float32, **options):
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal(shape).astype(dtype) for shape in [(2, 34, 6, 7), (6, 34 // groups, 3, 3), 6]
    ]
    inputs = [Variable(x) for x in cuda.to_device(device, arrays)]
    y = function(*inputs, **options, **({} if groups == 1 else {"groups": groups}))
    (y.grad,) = output_gradients([y])
    y.backward()
    return [y.array, *(x.grad for x in inputs)]


def compare(function=F.convolution_2d, **options):
    results = (convolved(device, function, **options) for device in (0, -1))
    for name, got, expected in zip(("y", "gx", "gW", "gb"), *results):
        assert_same(got, expected, name)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_without_cudnn(gpu, used, precision, geometry):
    with minilow.using_config("use_cudnn", "never"):
        compare(precision=PRECISIONS[precision](), **GEOMETRIES[geometry])
    assert set(used) == ({"bits"} if precision in ("binary", "scaled") else set())


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_in_tiles_within_an_image(gpu, monkeypatch, precision, geometry):
    use_tiles_of(monkeypatch, 1000 if precision in ("binary", "scaled") else 7000)
    with minilow.using_config("use_cudnn", "never"):
        compare(precision=PRECISIONS[precision](), **GEOMETRIES[geometry])


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_with_cudnn(gpu_with_cudnn, used, precision, geometry):
    compare(precision=PRECISIONS[precision](), **GEOMETRIES[geometry])
    forward = "bits" if precision in ("binary", "scaled") else "Forward"
    expected = {forward, *OPERATIONS[1:]}
    assert set(used) == (expected - set(OPERATIONS) if geometry == "cover_all" else expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("use_cudnn", ["auto", "never"])
@pytest.mark.parametrize("precision", ["float", "binary"])
def test_other_dtypes(gpu_with_cudnn, precision, use_cudnn, dtype):
    with minilow.using_config("use_cudnn", use_cudnn):
        compare(pad=1, dtype=dtype, precision=PRECISIONS[precision]())


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_integer_convolution(gpu_with_cudnn, used, use_cudnn):
    compare(F.integer_convolution_2d, pad=1, use_cudnn=use_cudnn)
    assert sorted(used) == (sorted(OPERATIONS) if use_cudnn else [])


@pytest.mark.parametrize("installed", [False, True])
def test_im2col_takes_over_when_cudnn_is_absent_or_has_no_algorithm(emulated, monkeypatch, used, installed):
    if installed:
        CudnnShim(monkeypatch)["refused_algorithms"] = 0b11
    compare(pad=1)
    assert used == []
