import numpy as np
import pytest

from minilow import cuda
from minilow.kernels.gpu.launcher import Kernel

SOURCE = """
#include "line.h"
#include "line.h"
KERNEL void affine(const float* __restrict__ x, Strides step, OPTIONAL const float* extra, float* y, int n,
                   Line line) {  // y = line(x) + extra
    FOR_EACH(i, n) y[i] = line.slope * x[i * step.s0] + line.offset + line.count + (extra ? extra[i] : 0);
}
"""
LINE = (2, 0.5, 2**20)


@pytest.fixture
def affine(tmp_path):
    (tmp_path / "line.h").write_text(
        "struct Line {\n    u8 slope;  // small\n    float offset; i64 count;\n};\n"
    )
    (tmp_path / "affine.cu").write_text(SOURCE)
    return Kernel(tmp_path / "affine.cu", "affine")


def test_strides_optional_arrays_and_structs_arrive(gpu, affine):
    x, y = gpu.xp.arange(6, dtype=np.float32), gpu.xp.empty(3, np.float32)
    affine.over(3, x[::-2], None, y, 3, LINE)
    assert (y.get() - 2**20).tolist() == [10.5, 6.5, 2.5]
    affine.over(3, x, x, y, np.int64(3), LINE)
    assert (y.get() - 2**20).tolist() == [0.5, 3.5, 6.5]
    affine.over(0, x, None, y, 3, (0, 0, 0))  # CuPy would launch one block
    assert (y.get() - 2**20).tolist() == [0.5, 3.5, 6.5]


@pytest.mark.parametrize(
    "index, change, error, message",
    [
        (0, lambda x: x.get(), TypeError, "x must be a GPU array, got ndarray"),
        (0, lambda x: None, TypeError, "x must be a GPU array"),
        (0, lambda x: x.astype(np.float64), TypeError, "x must be float32, got float64"),
        (2, lambda y: y[::-1], ValueError, "y must be C-contiguous"),
        (3, lambda n: 3.0, TypeError, "n must be an integer"),
        (3, lambda n: 2**31, ValueError, "n must be from"),
        (3, lambda n: cuda.to_gpu(np.int32(3)), TypeError, "n must be an integer"),
        (4, lambda line: line[:2], TypeError, "line must be a sequence of slope, offset, count"),
        (4, lambda line: (-1, 0, 0), ValueError, "line.slope must be from 0 to 255"),
        (4, lambda line: (1, "0", 0), TypeError, "line.offset must be a number"),
    ],
)
def test_wrong_arguments_are_refused(gpu, affine, index, change, error, message):
    arguments = [gpu.xp.ones(3, np.float32), None, gpu.xp.ones(3, np.float32), 3, LINE]
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        affine.over(3, *arguments)


def test_wrong_launches_are_refused(gpu, affine):
    x = gpu.xp.ones(3, np.float32)
    with pytest.raises(TypeError, match="takes 5 arguments, got 4"):
        affine(1, 32, x, None, x, 3)
    for grid, block in [((1, 65536), 32), (-1, 32), (1, 0), (1, (64, 32))]:
        with pytest.raises(ValueError, match="grid must|block must"):
            affine(grid, block, x, None, x, 3, LINE)
    with pytest.raises(ValueError, match="no kernel named fine"):
        Kernel(affine.path, "fine")(1, 1)


def test_a_kernel_runs_on_the_device_of_its_arrays(emulated, affine):
    x, y = cuda.to_gpu([np.ones(3, np.float32)] * 2, 1)
    affine.over(3, x, None, y, 3, (2, 0, 0))
    assert y.get().tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match="GPU 0, GPU 1"):
        affine.over(3, cuda.to_gpu(x, 0), None, y, 3, LINE)
