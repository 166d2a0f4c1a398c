"""A convolution Function written as one would for Chainer, on `utils.conv` and `utils.type_check`."""

import numpy as np
import pytest

import minilow
from minilow import cuda
from minilow.utils import conv, type_check
from tests.support import naive


class SignConvolution(minilow.Function):
    def __init__(self, stride, pad, cover_all):
        self.geometry, self.cover_all = (*stride, *pad), cover_all

    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 2)
        x_type, w_type = in_types
        type_check.expect(x_type.dtype.kind == "f", x_type.ndim == 4, x_type.shape[1] == w_type.shape[1])

    def forward(self, inputs):
        x, W = inputs
        xp = cuda.get_array_module(x)
        im2col = conv.im2col_cpu if xp is np else conv.im2col_gpu
        self.col = im2col(x, *W.shape[2:], *self.geometry, cover_all=self.cover_all)
        self.signs = xp.where(W >= 0, 1, -1).astype(W.dtype)
        return (xp.tensordot(self.col, self.signs, ((1, 2, 3), (1, 2, 3))).transpose(0, 3, 1, 2),)

    def backward(self, inputs, grad_outputs):
        (x, _), (g,) = inputs, grad_outputs
        xp = cuda.get_array_module(x)
        col2im = conv.col2im_cpu if xp is np else conv.col2im_gpu
        gcol = xp.tensordot(self.signs, g, (0, 1)).transpose(3, 0, 1, 2, 4, 5)
        return col2im(gcol, *self.geometry, *x.shape[2:]), xp.tensordot(g, self.col, ((0, 2, 3), (0, 4, 5)))


@pytest.mark.parametrize(
    "geometry", [((1, 1), (0, 0), False), ((2, 3), (1, 2), True), ((3, 3), (0, 0), False)]
)
def test_it_agrees_with_the_definition(device, geometry):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((2, 3, 8, 7)), rng.standard_normal((4, 3, 3, 2))
    x, W = map(minilow.Variable, cuda.to_device(device, arrays))
    y = SignConvolution(*geometry)(x, W)
    g = rng.standard_normal(y.shape)
    y.grad = cuda.to_device(device, g)
    y.backward()
    operands = arrays[0], naive.sign(arrays[1]), None, *geometry
    expected = naive.convolution(*operands), *naive.convolution(*operands, g=g)
    for got, wanted in zip((y.array, x.grad, W.grad), expected):
        naive.assert_close(cuda.to_cpu(got), wanted, 1e-12)


def test_pad_value_dilation_and_output_size():
    image = np.arange(9).reshape(1, 1, 3, 3)
    col = conv.im2col_cpu(image, 2, 2, 1, 1, 1, 1, pval=-1, dy=2, dx=2)
    assert col[0, 0, :, :, 0, 0].tolist() == [[-1, -1], [-1, 4]]
    assert conv.col2im_cpu(np.ones_like(col), 1, 1, 1, 1, 3, 3, dy=2, dx=2)[0, 0].tolist() == [
        [1, 2, 1],
        [2, 4, 2],
        [1, 2, 1],
    ]
    assert [conv.get_conv_outsize(8, 3, 2, 0, cover_all) for cover_all in (False, True)] == [3, 4]
    with pytest.raises(ValueError, match="at least as large"):
        conv.im2col_cpu(image, 4, 4, 1, 1, 0, 0)
