"""Every public function on the GPU against the CPU. A Case in any tests/support/*_cases.py is run here."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from minilow import Precision, Variable, cuda, gradient_check, kernels
from minilow import functions as F
from minilow import quantizers as Q
from minilow.utils import conv
from tests.support.cases import DTYPES, Case, floats, output_gradients
from tests.support.devices import assert_same, upload

TABLES = sorted((Path(__file__).parents[1] / "support").glob("*_cases.py"))
CASES = [
    case
    for table in TABLES
    for case in getattr(importlib.import_module(f"tests.support.{table.stem}"), "CASES", ())
    if isinstance(case, Case)
]
IMAGES = (2, 3, 5, 6)
BINARY = {"precision": Precision.binary()}


def call(function, *shapes, variant="", low=-2.0, **options):
    """Return a Case whose answer is whatever the CPU gives."""
    return Case(
        function.__name__, floats(*shapes, low=low), lambda *xs: function(*xs, **options), None, variant
    )


CASES += [
    call(F.linear, (5, 37), (6, 37), (6,)),
    call(F.linear, (2, 3, 37), (6, 37), (6,), n_batch_axes=2, variant="binary", **BINARY),
    call(F.linear, (0, 37), (6, 37), variant="empty", **BINARY),
    call(F.matmul, (2, 5, 37), (2, 37, 3), variant="binary", **BINARY),
    call(F.matmul, (5, 37), (37, 3), variant="weights", precision=Precision(weight=Q.DoReFa())),
    call(F.addmm, (3,), (5, 37), (37, 3), alpha=2, beta=-1, **BINARY),
    call(F.bgemm, (2, 1, 5, 37), (3, 37, 4)),
    call(F.bgemm, (5, 37), (37, 40), op="and", variant="and"),
    call(F.convolution_2d, IMAGES, (4, 3, 2, 3), (4,), pad=1),
    call(F.convolution_2d, IMAGES, (4, 3, 2, 3), pad=1, pad_value=1, variant="binary", **BINARY),
    call(F.convolution_2d, (0, 3, 5, 6), (4, 3, 2, 3), pad=1, variant="empty", **BINARY),
    call(F.integer_convolution_2d, IMAGES, (4, 3, 2, 3), (4,), stride=2, cover_all=True),
    call(F.max_pooling_2d, IMAGES, ksize=3, stride=2, pad=1, return_indices=True),
    call(F.average_pooling_2d, IMAGES, ksize=3, stride=2, pad=1),
    call(F.batch_normalization, IMAGES, (3,), (3,)),
    call(F.fixed_batch_normalization, IMAGES, *[(3,)] * 4, low=0.5),
    call(F.binarize_activation, IMAGES, (1,), (1, 3, 1, 1), low=0.0),
]


def test_every_public_function_has_a_case():
    assert set(F.__all__) - {case.name for case in CASES} == set()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(gpu, case):
    for dtype in DTYPES:
        arrays = case.inputs(dtype)
        moved = cuda.to_gpu(arrays)
        for kind, got, expected in zip(("output", "gradient"), case.run(moved), case.run(arrays)):
            for index, pair in enumerate(zip(got, expected, strict=True)):
                assert_same(*pair, f"{np.dtype(dtype)} {kind} {index}")
        for after, before in zip(moved, arrays):
            np.testing.assert_array_equal(after.get(), before, err_msg="an input was changed")


# An index that is a list, a NumPy array or a mask must be uploaded or counted, so it has to wait.
@pytest.mark.parametrize("case", [case for case in CASES if case.name != "get_item"], ids=str)
def test_nothing_waits_for_the_gpu(emulated, case):
    xs = [Variable(x) for x in cuda.to_gpu(case.inputs(np.float32))]
    gradients = output_gradients(case.forward(*xs))  # the first call may upload tables
    with emulated.no_sync():
        for y, g in zip(case.forward(*xs), gradients):
            if y.requires_grad:
                y.grad = g
                y.backward()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero", [1, -1])
def test_signs_of_zeros_and_subnormals_in_every_dtype(gpu, dtype, zero):
    tiny = np.finfo(dtype).smallest_subnormal
    x, signs = cuda.to_gpu(np.array([[-1, -tiny, -0.0, 0, tiny, 1]], dtype)), [[-1, -1, zero, zero, 1, 1]]
    assert kernels.pack(x, zero=zero).unpack().get().tolist() == signs
    assert Q.Sign(zero=zero)(x).array.get().tolist() == signs


@pytest.mark.parametrize("packed", [(True, True), (True, False), (False, True)])
def test_dot_of_views_with_a_nan(gpu, packed):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 70, 45), np.float32)
    a[1, 3, 4] = np.nan

    def dot(move):
        views = move(a.swapaxes(1, 2)[:, ::-1]), move(np.broadcast_to(b[0].T, (2, 45, 70)))
        return kernels.dot(*(kernels.pack(x) if bits else x for x, bits in zip(views, packed)))

    assert_same(dot(upload), dot(np.asarray))


def test_im2col_and_col2im(gpu):
    (x,) = floats(IMAGES)(np.random.default_rng(0))
    columns = conv.im2col_cpu(x, 3, 2, 2, 1, 1, 0)
    assert_same(conv.im2col_gpu(cuda.to_gpu(x), 3, 2, 2, 1, 1, 0), columns)
    geometry = (2, 1, 1, 0, *IMAGES[2:])
    assert_same(conv.col2im_gpu(cuda.to_gpu(columns), *geometry), conv.col2im_cpu(columns, *geometry))


def test_gradient_check(gpu):
    x, g = cuda.to_gpu(floats((3, 4), (3, 4))(np.random.default_rng(0)))
    gradient_check.check_backward(F.tanh, x, g)
    with pytest.raises(AssertionError):
        gradient_check.check_backward(Q.Sign("identity"), x, g)


MASK = np.arange(12).reshape(3, 4) < 2
INDICES = [
    np.s_[[0, 99]],
    np.s_[[-4]],
    np.s_[[2, -3]],
    np.s_[np.uint8([[3]])],
    np.s_[Variable(np.int32([3]))],
    np.s_[:, [3]],
    np.s_[:, [4]],
    np.s_[..., [4]],
    np.s_[..., [5]],
    np.s_[None, ..., [4], :],
    np.s_[None, :, (3, 0)],
    np.s_[[0], 4],
    np.s_[np.array(3)],
    np.s_[MASK, [4]],
    np.s_[MASK, [5]],
    np.s_[[0], [0], [0], [0]],
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_an_index_from_the_host_is_checked_as_on_the_cpu(gpu, index):
    x = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    try:
        expected = Variable(x)[index].array
    except IndexError:
        with pytest.raises(IndexError):
            Variable(cuda.to_gpu(x))[index]
    else:
        assert_same(Variable(cuda.to_gpu(x))[index].array, expected)
