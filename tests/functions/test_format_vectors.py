"""The outputs of the original BFP and FP8 implementations, on every backend."""

import numpy as np

import minilow.functions as F
import minilow.quantizers as Q
from minilow import Link, Parameter, Precision, optimizers
from tests.support.vectors import each_vector


def bfp_precision(options):
    tile = options["tile"] if options["scheme"] == "tiled" else None
    assert options["eps"] == 1e-8
    return Precision.bfp(options["mant_bits"], options["scheme"], tile, "rne")


@each_vector("bfp_quantize")
def test_bfp_quantizer(device, vector):
    options = vector.options
    tile = options["tile"] if options["blocks"] == "tile" else None
    quantizer = Q.BFP(options["mant_bits"], options["blocks"], tile, eps=options["eps"])
    vector.check(y=quantizer(vector.on(device, "x")).array)


@each_vector("fp8_cast")
def test_casts(device, vector):
    options = vector.options
    scaling = None if options["scaling"] == "none" else options["scaling"]
    quantizer = Q.Float(options["format"], options["rounding"], scaling, options["daz"])
    vector.check(y=quantizer(vector.on(device, "x")).array)


@each_vector("bfp_linear_conv")
def test_bfp_layers(device, vector):
    options, precision = vector.options, bfp_precision(vector.options)
    x, W, b = vector.variables(device, "x", "W", "b")
    if options["op"] == "linear":
        y = F.linear(x, W, b, x.ndim - 1, precision=precision)
    else:
        geometry = {"dilate": options["dilation"], "groups": options["groups"]}
        y = F.convolution_2d(x, W, b, options["stride"], options["pad"], **geometry, precision=precision)
    vector.backward(y)
    vector.check(y=y.array, gx=x.grad, gW=W.grad, gb=None if b is None else b.grad)


@each_vector("bfp_optimizer")
def test_bfp_optimizer(device, vector):
    options, model = vector.options, Link()
    model.p = Parameter(vector["p0"].copy())
    inner = optimizers.MomentumSGD(options["lr"], options["momentum"])
    settings = options["mant_bits"], options["wide_bits"], options["tile"], "rne"
    optimizer = optimizers.BFPOptimizer(inner, *settings).setup(model.to_device(device))
    narrow, wide = [], []
    for grad in vector.on(device, "grads"):
        model.p.grad = grad
        optimizer.update()
        narrow.append(model.p.array.copy())
        wide.append(model.p.update_rule.state["wide"].copy())
    vector.check(narrow=model.xp.stack(narrow), wide=model.xp.stack(wide))
    assert not np.array_equal(vector["narrow"], vector["wide"])
