"""The CUDA kernels, for float32, under the names and signatures of `reference`. CuPy is not imported."""

# ruff: noqa: F401

from minilow import cuda
from minilow.kernels.gpu import cudnn
from minilow.kernels.gpu.binarizers import abs_sums, binarize, surrogate, threshold_gradient
from minilow.kernels.gpu.bits import (
    arrange,
    dot_bits,
    gemm_kernel,
    mask_gradient,
    pack,
    transpose_bits,
    unpack,
)
from minilow.kernels.gpu.cells import cell_backward, cell_forward
from minilow.kernels.gpu.convolution import depthwise, depthwise_sums
from minilow.kernels.gpu.formats import encode_blocks, round_blocks, scale_codes
from minilow.kernels.gpu.integers import arrange_codes, dot_codes, dot_saturating, widen_bits
from minilow.kernels.gpu.ordered import dot_ordered
from minilow.kernels.gpu.passes import adam, affine, column_sums, prelu, prelu_gradient, uniform
from minilow.kernels.gpu.rounding import levels_gradient, round_to_levels, row_absmax
from minilow.kernels.gpu.rows import (
    normalize_rows,
    normalize_rows_gradient,
    relu,
    relu_gradient,
    rotate_pairs,
    self_gate,
    softmax,
    softmax_gradient,
)
from minilow.kernels.gpu.windows import col2im, im2col, im2col_bits, max_pool, sum_pool, unpool


def describe() -> str:
    """Return one line about the current GPU, or raise as `cuda.gpu_number` does if there is none."""
    number = cuda.gpu_number()
    name = cuda.load_cupy().cuda.runtime.getDeviceProperties(number)["name"].decode()
    convolution = "cuDNN" if cudnn.available() else "im2col (no cuDNN 9)"
    return f"{name}, binary GEMM by {gemm_kernel()}, float convolution by {convolution}"
