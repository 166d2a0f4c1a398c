"""The float convolution and its adjoints, by cuDNN or im2col. Any other kind of operand is unpacked."""

from __future__ import annotations

from minilow.cuda import Array, get_array_module
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.tiles import Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import Engine, FloatMatrix, Operand, Plan


def convolution(
    x: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    """cuDNN, or else the product of the unfolded windows with the weights."""
    if not conv.cudnn:
        return conv.finished(_unfolded(w, conv, engine), w, bias)

    def run(x: Operand) -> Array:
        y = conv.cudnn.forward(_nchw(x), _nchw(w), conv.window, conv.groups)
        return _unfolded(w, conv, engine).run(x) if y is None else channels_last(y)

    return conv.finished(Plan("cudnn", run), w, bias)


def _unfolded(w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    window, like, outputs = conv.window, w.like, w.shape[0]
    matrix = conv.weight_matrix(w)
    kernel, multiply = table.plan("product", FloatMatrix(like), matrix, engine)
    tiles = Tiles(window, conv.groups * matrix.shape[2] + outputs, like)

    def run(x: Operand) -> Array:
        y = memory.empty((x.shape[0], *window.out_size, outputs), like.dtype, like)
        for windows, pixels, part in tiles.of(len(y)):
            multiply(FloatMatrix(conv.im2col(conv.images(x, pixels), part)), conv.grouped(y[windows]))
        return y

    return Plan(kernel, run)


def input_gradient(g: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """cuDNN, or else each window's product with the weights, folded back into the image."""
    window, groups, depth = conv.window, conv.groups, w.shape[3]

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        if conv.cudnn:
            shape = (len(g), groups * depth, *window.size)
            if (
                gx := conv.cudnn.backward_data(channels_first(g), _nchw(w), shape, window, groups)
            ) is not None:
                return channels_last(gx)
        gx = memory.zeros((len(g), *window.size, groups * depth), g.dtype, g)
        matrix = conv.weight_matrix(w)
        for windows, pixels, part in Tiles(window, window.tap_count * groups * depth, g).of(len(g)):
            columns = dense(products.matmul(conv.grouped(dense(g[windows])), matrix, engine))
            target = conv.by_group(gx[pixels])
            images = target.reshape(-1, *part.size, depth)
            backend(g).col2im(columns.reshape(-1, part.out_pixels, part.tap_count, depth), part.axes, images)
            if groups > 1:  # `images` may be a copy
                target[...] = images.reshape(target.shape)
        return gx

    return Plan("cudnn" if conv.cudnn else "col2im", run)


def weight_gradient(g: Operand, x: Operand, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """cuDNN, or else the product of g with the unfolded windows."""
    window, groups, depth = conv.window, conv.groups, x.shape[3] // conv.groups

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        if conv.cudnn:
            shape = (g.shape[3], depth, *window.ksize)
            if (
                gw := conv.cudnn.backward_filter(channels_first(g), _nchw(x), shape, window, groups)
            ) is not None:
                return channels_last(gw)
        gw = get_array_module(g).zeros((g.shape[3], *window.ksize, depth), g.dtype)
        for windows, pixels, part in Tiles(window, window.tap_count * groups * depth, g).of(len(g)):
            rows = conv.grouped(dense(g[windows])).swapaxes(1, 2)
            columns = FloatMatrix(conv.im2col(conv.images(x, pixels), part))
            gw += products.matmul(rows, columns, engine).reshape(gw.shape)
        return gw

    return Plan("cudnn" if conv.cudnn else "im2col", run)


def _nchw(operand: Operand) -> Array:
    return channels_first(operand.unpack())
