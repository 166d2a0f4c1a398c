"""The definition of every kernel, in plain array code.

A kernel writes into output arrays that its caller made. The native module and the GPU backend offer the same
names with the same arguments for float32; these versions take any float dtype, on NumPy or CuPy. Bits are
packed along the last axis into uint32 words, element k in bit k % 32 of word k // 32, and unused bits are 0.
"""

# ruff: noqa: F401

from minilow.kernels.reference.activations import relu, relu_gradient, self_gate
from minilow.kernels.reference.attention import attend, attend_gradient, attend_to_cache
from minilow.kernels.reference.binarizers import abs_sums, binarize, surrogate, threshold_gradient
from minilow.kernels.reference.bits import (
    arrange,
    convolve_bits,
    dot_bits,
    dot_real,
    mask_gradient,
    pack,
    scatter_real,
    transpose_bits,
    unpack,
)
from minilow.kernels.reference.cells import cell_backward, cell_forward
from minilow.kernels.reference.convolution import (
    convolve,
    convolve_sums,
    depthwise,
    depthwise_code_sums,
    depthwise_codes,
    depthwise_sums,
)
from minilow.kernels.reference.epilogues import epilogue, max_pool_codes
from minilow.kernels.reference.formats import encode_blocks, round_blocks, scale_codes
from minilow.kernels.reference.integers import (
    arrange_codes,
    convolve_code_sums,
    dequantize,
    dot_codes,
    dot_codes_by_bits,
    dot_saturating,
    widen_bits,
)
from minilow.kernels.reference.normalization import (
    affine,
    column_sums,
    mask_by_norm,
    normalize_columns,
    normalize_columns_gradient,
    step_gradient,
    step_gradient_by_norm,
)
from minilow.kernels.reference.ordered import dot_ordered
from minilow.kernels.reference.packed_codes import dot_packed, look_up_packed, widen_codes
from minilow.kernels.reference.passes import (
    adam,
    add,
    divide,
    gather,
    multiply,
    prelu,
    prelu_gradient,
    uniform,
)
from minilow.kernels.reference.rounding import levels_gradient, round_product, round_to_levels, row_absmax
from minilow.kernels.reference.rows import (
    look_up_rows,
    normalize_rows,
    normalize_rows_gradient,
    rotary_angles,
    rotate_pairs,
    softmax,
    softmax_gradient,
)
from minilow.kernels.reference.windows import (
    col2im,
    im2col,
    im2col_bits,
    max_pool,
    pool_bits,
    sum_pool,
    unpool,
)
