"""The outputs of the original implementations, on every backend."""

import numpy as np

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda
from tests.support.vectors import each_vector

ORDERED = Precision(accumulate="ordered")


def gradients(**variables):
    return {f"g{name}": None if v is None else v.grad for name, v in variables.items()}


@each_vector("integer_conv2d")
def test_integer_convolution(device, vector):
    x, W, b = vector.variables(device, "x", "W", "b")
    y = F.integer_convolution_2d(x, W, b, **{k: vector.options[k] for k in ("stride", "pad", "cover_all")})
    vector.backward(y)
    vector.check(y=y.array, **gradients(x=x, W=W, b=b))


@each_vector("bgemm_products")
def test_bgemm(device, vector):
    A, B = vector.variables(device, "A", "B")
    y = F.bgemm(A, B, vector.options["op"])
    vector.backward(y)
    vector.check(y=y.array, **gradients(A=A, B=B))


@each_vector("bgemm_layers")
def test_scaled_layers(device, vector):
    options = {name: vector.options[name] for name in ("surrogate", "clip") if name in vector.options}
    variant = vector.options["variant"]
    if variant == "nn_elastic":
        options = {"keep_zero": True, "surrogate": "gaussian", **options}
    kind = {"bnn": L.BNNLinear, "bgemm": L.BGEMMLinear, "bireal": L.BiRealLinear}.get(
        variant, L.ElasticLinear
    )
    if kind is L.ElasticLinear:
        options["chain_rule"] = False  # the original's estimator
    link = kind(*vector["W"].shape[::-1], nobias="b" not in vector, **options)
    link.W.array[...] = vector["W"]
    if "b" in vector:
        link.b.array[...] = vector["b"]
    link.to_device(device)(vector.on(device, "x_init"))
    x = Variable(vector.on(device, "x"))
    y = link(x)
    vector.backward(y)
    vector.check(y=y.array, sa=link.sa.array, sw=link.sw.array)
    vector.check(**gradients(x=x, W=link.W, b=link.b, sa=link.sa, sw=link.sw))
    if "za" in vector:
        vector.check(za=link.za, zw=link.zw)


@each_vector("nncf_binarize", op=("xnor", "dorefa"))
def test_weight_binarizers(device, vector):
    (W,) = vector.variables(device, "W")
    y = (Q.XNOR() if vector.options["op"] == "xnor" else Q.DoReFa())(W)
    vector.backward(y)
    vector.check(y=y.array, gW=W.grad)


@each_vector("nncf_binarize", op=("activation",))
def test_binarize_activation(device, vector):
    x, s, t = vector.variables(device, "x", "s", "t")
    y = F.binarize_activation(x, s, t)
    vector.backward(y)
    vector.check(y=y.array, **gradients(x=x, s=s, t=t))


@each_vector("nncf_binarize", op=("activation_layer",))
def test_activation_binarizer(device, vector):
    link = L.ActivationBinarizer().to_device(device)
    link(vector.on(device, "x_init"))
    link.tau.array[...] = vector.on(device, "tau").ravel()
    (x,) = vector.variables(device, "x")
    y = link(x)
    vector.backward(y)
    vector.check(rho=link.rho.array, y=y.array, gx=x.grad, grho=link.rho.grad)
    vector.check(gtau=link.tau.grad.reshape(vector["tau"].shape))


def check_float_op(vector, device, precision):
    options = vector.options
    if options["op"] == "conv2d":
        inputs = dict(zip("xWb", vector.variables(device, *"xWb")))
        y = F.convolution_2d(*inputs.values(), options["stride"], options["pad"], precision=precision)
    else:
        inputs = dict(zip("CAB", vector.variables(device, *"CAB")))
        if options["op"] == "addmm":
            y = F.addmm(*inputs.values(), options["alpha"], options["beta"], precision=precision)
        else:
            y = F.matmul(inputs["A"], inputs["B"], precision=precision)
    vector.backward(y)
    vector.check(exact=options["ordered_exact"] if precision else (), y=y.array, **gradients(**inputs))
    assert y.dtype == np.float32


@each_vector("float_ops")
def test_float_ops(device, vector):
    check_float_op(vector, device, None)


@each_vector("float_ops")
def test_ordered_engine(device, vector):
    check_float_op(vector, device, ORDERED)


@each_vector("float_ops")
def test_ordered_engine_on_every_family(family, vector):
    check_float_op(vector, -1, ORDERED)


def test_the_ordered_engine_also_orders_the_sums_of_broadcast_gradients(device):
    rng = np.random.default_rng(0)
    a, b, c, g = (rng.standard_normal(s).astype(np.float32) for s in ((300, 2), (2, 3), (3,), (300, 3)))
    for function in (lambda c, a, b, **options: F.linear(a, b.T, c, **options), F.addmm):
        inputs = [Variable(x) for x in cuda.to_device(device, (c, a, b))]
        y = function(*inputs, precision=ORDERED)
        y.grad = cuda.to_device(device, g)
        y.backward()
        np.testing.assert_array_equal(cuda.to_cpu(inputs[0].grad), np.cumsum(g, axis=0)[-1])
