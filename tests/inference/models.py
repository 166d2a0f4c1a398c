"""Small models that between them use every operation of a frozen graph, and what their tests share."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def evaluate(model, *inputs):
    with minilow.using_config("train", False):
        y = model(*map(minilow.Variable, inputs))
    return tuple(part.array for part in y) if isinstance(y, tuple) else y.array


def saved(frozen):
    frozen.save(file := io.BytesIO())
    return file.getvalue()


def reloaded(frozen):
    return inference.load(io.BytesIO(saved(frozen)))


def ops(frozen):
    return [node.op for node in frozen._graph.nodes if node.inputs]


def trained(model, x):
    """Run `model` in training, then give its norms scales of both signs and zero, and many exact ties."""
    for _ in range(12):
        model(minilow.Variable(x))
    rng = np.random.default_rng(0)
    for link in model.links():
        if isinstance(link, L.BatchNormalization):
            size = link.gamma.size
            link.gamma.array[...] = rng.choice([-1.3, -0.7, 0, 0.6, 1.1, 2], size).reshape(link.gamma.shape)
            link.beta.array[...] = (rng.normal(0, 0.3, size) * (rng.random(size) < 0.5)).reshape(
                link.beta.shape
            )
            link.avg_mean[...] = np.rint(link.avg_mean)
        if isinstance(link, L.ActivationBinarizer) and link.enabled:
            link.rho.array[...], link.tau.array[...] = -0.4, rng.normal(-1, 1, link.tau.shape)
    return model


def pool(*arguments, **options):
    return lambda x: F.max_pooling_2d(x, *arguments, **options)


def conv(channels, precision=None, ksize=3, **options):
    precision = precision or Precision.binary()
    return L.Convolution2D(
        None, channels, ksize, initial_bias=normal(channels), precision=precision, **options
    )


def dense(size, precision=None):
    return L.Linear(None, size, initial_bias=normal(size), precision=precision or Precision.binary())


def norm():
    return L.BatchNormalization()


def cnn(*middle, precision=None, **options):
    first = L.BinaryConvolution2D(None, 6, 3, pad=1, binarize_input=False)
    return Sequential(
        first, norm(), conv(34, precision, **options), *middle, conv(10, precision, pad=1), norm(), dense(5)
    )


def mlp(*middle, precision=None):
    first = L.BinaryLinear(None, 40, binarize_input=False)
    return Sequential(first, norm(), dense(33, precision), *middle, dense(5, precision), norm())


class Lambda(minilow.Chain):
    def __init__(self, function, **links):
        super().__init__(**links)
        self.function = function

    def forward(self, *inputs):
        return self.function(self, *inputs)


def residual():
    return Lambda(lambda m, x: x + m.b(m.a(x)), a=conv(6, pad=1), b=norm())


def attention(m, x):
    batch, tokens, width = x.shape
    x = F.concat([F.broadcast_to(m.token.W, (batch, 1, width)), x])
    q, k, v = F.separate(m.qkv(x).reshape(batch, tokens + 1, 3, 2, 4).transpose(2, 0, 3, 1, 4))
    mixed = F.bgemm(F.bgemm(q, F.swapaxes(k, 2, 3)), v, "attention")
    return m.norm(mixed.reshape(batch * 2, tokens + 1, 4))[:, 0].reshape(batch, 8)


def elementwise(x):
    y = F.leaky_relu(x, 0.1) + F.elu(x) * F.softplus(x, 2) - F.sin(x) / (2 + F.cos(x)) + abs(-x) ** 1.5
    y = (
        F.maximum(F.sqrt(F.exp(x)), F.log(1 + F.square(y)))
        + F.minimum(F.tanh(x), F.sigmoid(x))
        + F.clip(x, None, 1)
    )
    return (
        F.where(np.arange(x.shape[-1]) % 2 == 0, F.identity(y), F.relu(x))
        + F.softmax(y)
        + F.log_softmax(x, -1)
    )


def masked(x):
    inside, large = (x > -1) & ~(x >= 0.5), (x.max(axis=1, keepdims=True) <= 1) | (x == 0)
    counts = (inside ^ large).sum(axis=2, keepdims=True) + (x < x.mean(axis=2, keepdims=True)).any(
        2, keepdims=True
    )
    return F.where(inside, x, -x) * (x != 0) / (counts + 1) + (1 - large) * x.std(axis=1, keepdims=True)


def rearranged(x):
    a, b = F.split_axis(F.pad(x, [(0, 0), (1, 0), (0, 2), (1, 1)], "constant", constant_values=2), [1], 1)
    pooled = F.average_pooling_2d(b, 3, 2, 1)[:, [2, 0], ::-1, 1:] + a[..., None, -1, 1:5]
    parts = [f(pooled, axis=(2, 3)) for f in (F.sum, F.mean, F.max, F.min, F.logsumexp)]
    y = F.stack(parts, 2) @ normal(5, 3) + np.zeros((len(x), 2, 3), np.float32)
    return y, F.argmax(y, 2), F.cast(F.argmax(y, 1), np.float32).T


def steps(zero=0):
    return Precision(input=Q.Step(zero=zero), weight=Q.Step())


IMAGE, VECTOR = (3, 9, 8), (45,)
SIGNS = Precision(weight=Q.Sign())
W = normal(45, 30)

# name: (model, the shape of a sample). Between the binary layers of these, nothing but bits is left.
FOLDED = {
    "mlp": (lambda: mlp(norm()), VECTOR),
    "no norm": (mlp, VECTOR),
    "two norms": (lambda: mlp(norm(), F.relu, norm(), lambda x: 0.5 - x / -3), VECTOR),
    "activations": (lambda: mlp(norm(), F.leaky_relu, F.tanh, lambda x: F.clip(-x, -1, 1), Q.Sign()), VECTOR),
    "zero is negative": (lambda: mlp(norm(), precision=Precision(Q.Sign(zero=-1), Q.Sign(zero=-1))), VECTOR),
    "steps": (lambda: mlp(norm(), precision=steps()), VECTOR),
    "xnor": (lambda: mlp(norm(), precision=Precision.xnor()), VECTOR),
    "scaled layers": (
        lambda: Sequential(L.BNNLinear(None, 40, False), norm(), L.BGEMMLinear(None, 9, False), dense(5)),
        VECTOR,
    ),
    "pool, norm": (lambda: cnn(pool(2), norm(), pad=1), IMAGE),
    "norm, pool": (lambda: cnn(norm(), pool(3, 2, 1)), IMAGE),
    "pools on both sides": (lambda: cnn(pool(2, 1), norm(), pool(2), norm(), pad=1, pad_value=-1), IMAGE),
    "geometry": (
        lambda: cnn(norm(), stride=(2, 1), pad=(1, 2), dilate=2, cover_all=True, pad_value=1),
        IMAGE,
    ),
    "groups": (lambda: cnn(norm(), groups=2, pad=1), IMAGE),
    "convolved steps": (lambda: cnn(pool(2), norm(), precision=steps(1), pad=1, pad_value=-1), IMAGE),
    "convolved xnor": (lambda: cnn(pool(2), norm(), precision=Precision.xnor(), pad=1), IMAGE),
    "convolved dorefa": (lambda: cnn(norm(), precision=Precision.dorefa(), pad=1, groups=2), IMAGE),
    "separate signs": (
        lambda: Sequential(
            conv(8), norm(), Q.Sign(), pool(2), conv(8, SIGNS), norm(), Q.Step(), dense(4, SIGNS)
        ),
        IMAGE,
    ),
}
OTHERS = {
    "residual": (lambda: Sequential(conv(6), norm(), residual(), residual(), dense(5)), IMAGE),
    "ReAct": (lambda: cnn(L.RPReLU(), precision=Precision(L.RSign(), Q.XNOR())), IMAGE),
    "not monotone": (lambda: mlp(norm(), abs, lambda x: F.leaky_relu(x - 0.5, -1) - 0.3), VECTOR),
    "reciprocal": (lambda: mlp(lambda x: 1 / (x + 0.01) - 0.2), VECTOR),
    "per pixel": (lambda: cnn(lambda x: x + 4 * normal(7, 6)), IMAGE),
    "norm after flattening": (
        lambda: Sequential(conv(5), lambda x: x.reshape(len(x), -1), norm(), dense(4)),
        IMAGE,
    ),
    "window of padding": (lambda: cnn(norm(), pool(2, 3, 1)), IMAGE),
    "scaled padding": (lambda: cnn(norm(), precision=Precision.xnor(), pad=1, pad_value=1), IMAGE),
    "real inputs": (
        lambda: Sequential(
            *(conv(32, Precision(weight=Q.XNOR()), pad=1), norm(), conv(32, pad=1)),
            *(
                conv(9, Precision(weight=Q.XNOR()), pad=1),
                norm(),
                conv(4),
                conv(8, SIGNS, pad=1, pad_value=1),
            ),
            *(
                dense(30),
                dense(30, Precision(weight=Q.XNOR())),
                dense(30),
                dense(7, Precision(weight=Q.DoReFa())),
            ),
            dense(3),
        ),
        IMAGE,
    ),
    "binarizer as a layer": (lambda: cnn(norm(), L.ActivationBinarizer(), conv(8, SIGNS, 1)), IMAGE),
    "binarize_activation": (
        lambda: mlp(norm(), lambda x: F.binarize_activation(x, np.float32(2), normal(33)) - 1),
        VECTOR,
    ),
    "binarized output": (
        lambda: Sequential(conv(6), lambda x: F.binarize_activation(x, np.float32(2), normal(6))),
        IMAGE,
    ),
    "float": (lambda: cnn(norm(), F.relu, pool(2), precision=Precision(), groups=2), IMAGE),
    "float weights": (lambda: mlp(norm(), precision=Precision(Q.Sign())), VECTOR),
    "ternary": (lambda: mlp(norm(), precision=Precision(Q.Sign(zero=0), Q.Ternary())), VECTOR),
    "dorefa bits": (lambda: cnn(norm(), precision=Precision(Q.DoReFaActivation(2), Q.DoReFa(3))), IMAGE),
    "two-bit inputs": (lambda: mlp(norm(), precision=Precision(Q.DoReFaActivation(2), Q.Sign())), VECTOR),
    "elastic": (
        lambda: Sequential(L.ElasticLinear(None, 9), L.ElasticLinear(None, 4, keep_zero=True)),
        (3, 45),
    ),
    "matmul": (
        lambda: Sequential(
            lambda x: F.addmm(normal(30, dtype=x.dtype), x, W, 0.5, precision=Precision.binary()),
            lambda x: F.matmul(x, W, transb=True, precision=Precision(weight=Q.XNOR())),
            lambda x: F.matmul(x, W, precision=Precision(weight=Q.XNOR())),
        ),
        (3, 45),
    ),
    "attention": (
        lambda: Lambda(
            attention,
            token=L.Linear(7, 1),
            qkv=L.BiRealLinear(7, 24),
            norm=L.BatchNormalization(4, axis=(0, 1)),
        ),
        (5, 7),
    ),
    "layer norm": (lambda: Sequential(dense(12), L.LayerNormalization(), F.dropout, L.Linear(3)), VECTOR),
    "masks": (lambda: Sequential(masked), (4, 5)),
    "elementwise": (lambda: Sequential(elementwise), (4, 5)),
    "rearranged": (lambda: Sequential(rearranged), IMAGE),
}


def learned(bits, scaling="tensor", **options):
    return Q.LearnedInteger(bits, scaling, **options)


def narrow(input, weight, *accumulator):
    return Precision(input, weight, accumulate=Q.Accumulator(*accumulator))


def convolved(precision, **options):
    return Sequential(
        conv(6, precision, **options), norm(), F.relu, conv(4, precision, 2), dense(5, precision)
    )


def layers(precision):
    return Sequential(dense(33, precision), norm(), F.relu, dense(5, precision))


def products(precision):
    """Second operands that are constant, stacked and variable."""
    return Sequential(
        lambda x: F.addmm(normal(30, dtype=x.dtype), x, W / 4, 0.125, precision=precision),
        lambda x: F.matmul(x[:, None], normal(2, 9, 30) / 4, transb=True, precision=precision),
        lambda x: F.matmul(x, x, transb=True, precision=precision),
    )


PIXELS, ASYMMETRIC = Precision(Q.Fixed(8, 6), Q.Sign()), {"asymmetric": True}
# The result for a sample never depends on its batch.
STATIC = {
    "pixels": (lambda: Sequential(dense(40, PIXELS), norm(), dense(33), norm(), dense(5)), VECTOR),
    "convolved pixels": (lambda: Sequential(conv(8, PIXELS, pad=1), pool(2), norm(), dense(5)), IMAGE),
    "int8": (lambda: convolved(Precision.integer(), pad=1, groups=3, stride=(2, 1)), IMAGE),
    "zero points": (
        lambda: convolved(
            Precision(learned(4, signed=False, **ASYMMETRIC), learned(3, "channel", **ASYMMETRIC)), pad=1
        ),
        IMAGE,
    ),
    "padded integers": (lambda: convolved(Precision.integer(4, 4), pad=1, pad_value=1), IMAGE),
    "bitnet": (lambda: layers(Precision.bitnet()), VECTOR),
    "tokens": (lambda: convolved(Precision(Q.Integer(8, "token"), Q.Integer(4, "token")), pad=1), IMAGE),
    "samples": (lambda: convolved(Precision(Q.Integer(6, "channel"), Q.XNOR()), pad=1), IMAGE),
    "bits by integers": (
        lambda: cnn(norm(), precision=Precision(Q.Sign(), Q.Ternary()), pad=1, pad_value=-1),
        IMAGE,
    ),
    "wrapping": (lambda: convolved(narrow(Q.Fixed(4, 2), Q.DoReFa(3), 7), pad=1, pad_value=1), IMAGE),
    "wrapping bits": (lambda: mlp(norm(), precision=narrow(Q.Sign(), Q.XNOR(), 4)), VECTOR),
    "wrapping levels": (lambda: mlp(norm(), Q.Fixed(3, 1, rounding="rnaz", overflow="wrap")), VECTOR),
    "integer products": (lambda: products(Precision(Q.Fixed(8, 4), Q.Fixed(6, 3))), (3, 45)),
    "wrapping products": (lambda: products(narrow(Q.Integer(8, "token"), Q.Fixed(6, 3), 10)), (3, 45)),
}
INTEGERS = STATIC | {
    "integer": (
        lambda: mlp(norm(), precision=Precision(Q.Integer(8), Q.Integer(3, "channel"), Q.Integer(6))),
        VECTOR,
    ),
    "integer weights": (lambda: convolved(Precision(weight=learned(4, "channel")), pad=1), IMAGE),
    "block weights": (lambda: layers(Precision(Q.Fixed(8, 4), Q.BFP(5, "tile", 8))), VECTOR),
    "wide levels": (lambda: layers(Precision(learned(12), Q.Fixed(12, 10), learned(6))), VECTOR),
}
# These quantise their activations, or add up, in ways that ONNX lacks.
FORMATS = {
    "saturating": (lambda: convolved(narrow(learned(4), learned(4, "channel"), 6, "saturate"), pad=1), IMAGE),
    "tiles": (lambda: layers(Precision.bfp(7)), VECTOR),
    "mxint8": (lambda: convolved(Precision(*[Q.MX("int8", 8)] * 2), pad=1), (20, 6, 5)),
    "scaled signs": (lambda: mlp(norm(), precision=Precision(Q.XNOR(), Q.XNOR())), VECTOR),
    "bfp": (lambda: cnn(norm(), precision=Precision.bfp(5, tile=4)), IMAGE),
    "fp8": (
        lambda: mlp(
            norm(), precision=Precision(Q.Float("e4m3", "stochastic"), Q.Float((3, 2), scaling="channel"))
        ),
        VECTOR,
    ),
    "mx": (lambda: cnn(norm(), precision=Precision(*[Q.MX("e2m1", 4)] * 3)), IMAGE),
    "ordered": (
        lambda: mlp(norm(), precision=Precision(Q.Float("e5m2"), Q.Sign(), accumulate="ordered")),
        VECTOR,
    ),
}


def lines(precision):
    """1-D layers, with a pooling and a norm between them."""
    return Sequential(
        L.Convolution1D(None, 34, 3, pad=1, precision=precision),
        lambda x: F.max_pooling_1d(x, 2),
        norm(),
        F.hard_sigmoid,
        lambda x: x - 0.5,
        L.Convolution1D(None, 6, 2, 2, dilate=3, groups=2, precision=precision),
        lambda x: F.average_pooling_1d(x, 3, 1, 1, None),
    )


def decoder(precision):
    return Sequential(
        L.Deconvolution2D(None, 6, 3, 2, 1, outsize=(8, 4), initial_bias=normal(6), precision=precision),
        norm(),
        L.DepthwiseConvolution2D(None, 2, 3, 2, 1, precision=precision),
        norm(),
        L.Deconvolution2D(None, 4, 2, (3, 1), dilate=(1, 2), groups=2, initial_bias=0.5, precision=precision),
    )


def rotated(x):
    places = np.arange(len(x[0, 0])) * 1000
    return F.rotary_embedding(F.mish(F.rotary_embedding(x)), places, 500000.0, interleaved=True)


def resampled(m, x):
    y = F.unpooling_2d(F.clipped_relu(m.norm(x), 1), 3, 2, 1) + F.resize_images(x, (6, 4), mode="nearest")
    y = F.resize_images(F.resize_images(y, (9, 3)), (4, 7), align_corners=False)
    rows = F.tile(F.repeat(F.repeat(F.sign(x[:, :, 0, 0]), (2, 0, 1, 3), 1), 2, 1), 2) * x[:, 0, 1, :1]
    return y, F.select_item(rows, F.argmax(x[:, 1, 1], 1)), F.tile(F.repeat(rows, 2, 0), (3, 1))


SMALL = (4, 4, 3)
LAYERS = {
    "binary lines": (lambda: lines(Precision.binary()), (5, 13)),
    "integer lines": (lambda: lines(Precision.integer()), (5, 13)),
    "float decoder": (lambda: decoder(None), SMALL),
    "xnor decoder": (lambda: decoder(Precision.xnor()), SMALL),
    "integer decoder": (lambda: decoder(Precision.integer()), SMALL),
    "wrapping decoder": (lambda: decoder(narrow(Q.Fixed(4, 2), Q.Integer(4, "channel"), 6)), SMALL),
    "attended": (
        lambda: Sequential(L.RMSNormalization(3), lambda x: F.attention(F.silu(x), x, F.gelu(x))),
        SMALL,
    ),
    "rotated": (lambda: Sequential(rotated), (3, 5, 4)),
    "resampled": (lambda: Lambda(resampled, norm=L.GroupNormalization(2, initial_gamma=normal(4))), SMALL),
}
OTHERS |= LAYERS


def joined(m, x):
    a, b = F.max_pooling_2d(m.a(x), 2), F.relu(F.max_pooling_2d(m.norm(m.b(x)), 2))
    return m.out(F.max_pooling_2d(F.relu(m.c(F.relu(F.concat([a, b])))), 2))


def branches(precision):
    """Between its layers stand only ReLU, pooling, concatenation and flattening."""
    links = {name: conv(width, precision, pad=1) for name, width in zip("abc", (5, 18, 7))}
    return Lambda(joined, **links, norm=norm(), out=dense(4, precision))


INTEGERS |= {
    "joined": (lambda: branches(Precision.integer()), IMAGE),
    "packed": (lambda: branches(Precision.integer(2, 4)), IMAGE),
}


def recurrent(*arguments, **options):
    rnn = L.RNN(None, 6, *arguments, batch_first=True, **options)
    return Lambda(lambda m, x: (m.out((y := m.rnn(x))[0]), y[1][-1]), rnn=rnn, out=L.Linear(3))


RECURRENT = {
    "lstm": (lambda: recurrent(2, bidirectional=True, precision=Precision.bfp(5, tile=4)), (4, 5)),
    "binary gru": (
        lambda: recurrent(1, "gru", precision=Precision(L.ActivationBinarizer(), Q.Sign())),
        (4, 5),
    ),
    "integer lstm": (lambda: recurrent(2, precision=Precision.integer(4, 8)), (4, 5)),
    "tiled lstm": (lambda: recurrent(1, precision=Precision.bfp(7, tile=8)), (4, 20)),
    "narrow gru": (
        lambda: recurrent(1, "gru", precision=narrow(Q.Fixed(6, 4), Q.Sign(), 5, "saturate")),
        (4, 5),
    ),
    "plain rnn": (lambda: recurrent(1, "relu", nobias=True), (4, 5)),
}
MODELS = FOLDED | OTHERS | INTEGERS | FORMATS | RECURRENT


def build(name, batch=7):
    """Return a model of the table, as if trained, and a batch for it that holds exact zeros."""
    make, shape = MODELS[name]
    x = normal(batch, *shape)
    x[abs(x) < 0.1] = 0
    return trained(make(), x), x


def pyramid(m, x):
    """It reads its sizes in every way that a dynamic axis allows, and that ONNX can follow."""
    batch, _, height, width = x.shape
    coarse = m.b(m.norm(m.a(x)))
    y = F.resize_images(coarse, (height, width)) + F.resize_images(coarse, x.shape[2:], mode="nearest")
    y = (
        y
        + m.up(coarse)[:, :, :height, :width]
        + F.unpooling_2d(coarse, 2, cover_all=False)[..., :height, :width]
    )
    pooled = F.average_pooling_2d(coarse, coarse.shape[2:]) + F.max_pooling_2d(y, y.shape[2:])
    rows = y.reshape(batch, 2, 2, height, width)[:, 0, :, height - 1] + np.arange(width, dtype=np.float32)
    return F.average_pooling_2d(y, 2, cover_all=True), pooled.reshape(batch, -1), rows


def stream(m, x, lengths, *states):
    states = [F.swapaxes(state, 0, 1) for state in states]
    y, last = m.rnn(x, tuple(states) if states[1:] else states[0], lengths)
    return y, *(F.swapaxes(state, 0, 1) for state in (last if states[1:] else [last]))


def streaming(cell, precision=None, directions=1):
    rnn = L.RNN(3, 5, 2, cell, directions == 2, batch_first=True, precision=precision)

    def inputs(batch, n):
        states = [normal(batch, 2 * directions, 5) * (i + 1) for i in range(1 + (cell == "lstm"))]
        return normal(batch, n, 3), (n - np.arange(batch)) % (n + 1), *states

    return Lambda(stream, rnn=rnn), inputs, [(1,)] + [()] * (len(inputs(1, 1)) - 1)


def images(batch, n):
    return (normal(batch, 3, n + 3, 2 * n),)


def tokens(batch, n):
    return (np.random.default_rng(n).integers(11, size=(batch, n), dtype=np.int32),)


def with_cache(batch, n):
    return *tokens(batch, 1 + n % 3), normal(batch, 2, 3, n - 1, 4), -normal(batch, 2, 3, n - 1, 4)


def upward():
    links = {
        "a": conv(6, Precision(), stride=2, pad=1),
        "b": conv(4, pad=1),
        "up": L.Deconvolution2D(4, 4, 2, 2),
    }
    return Lambda(pyramid, norm=norm(), **links)


def language_model():
    return minilow.models.Transformer(11, 12, 2, 3, context=14, precision=Precision.bitnet())


def masked_mean(m, ids, mask):
    h = m.embed(ids) + m.position(np.arange(ids.shape[1], dtype=np.int32)[None])
    return F.sum(h * mask[:, :, None], axis=1) / ids.shape[1]


INT8 = Precision.integer()
# name: () -> (model, its inputs from a batch size and a length, the dynamic axes)
DYNAMIC = {
    "bireal": lambda: (minilow.models.BiRealNet(20, 4, react=True), images, (2, 3)),
    "pooled bits": lambda: (
        Sequential(conv(6, pad=1), norm(), pool(3, 2, 1), conv(5, pad=1)),
        images,
        (-2, -1),
    ),
    "integers": lambda: (
        Sequential(conv(6, INT8, pad=1), F.relu, pool(3, 2), conv(5, INT8, pad=1)),
        images,
        (2, 3),
    ),
    "pyramid": lambda: (upward(), images, (2, 3)),
    "lines": lambda: (lines(Precision.binary()), lambda batch, n: (normal(batch, 5, 9 + n),), (2,)),
    "transformer": lambda: (language_model(), tokens, (1,)),
    "cache": lambda: (language_model(), with_cache, [(1,), (3,), (3,)]),
    "masked": lambda: (
        Lambda(masked_mean, embed=L.EmbedID(11, 4), position=L.EmbedID(14, 4)),
        lambda batch, n: (*tokens(batch, n), normal(batch, n)),
        (1,),
    ),
    "streaming lstm": lambda: streaming("lstm"),
    "both ways": lambda: streaming("gru", directions=2),
    "integer rnn": lambda: streaming("tanh", Precision(Q.Integer(8, "token"), Q.Ternary(), Q.Fixed(8, 5))),
    "binary rnn": lambda: streaming("relu", Precision(Q.Sign(), Q.XNOR())),
}


def frozen_at_any_size(name):
    """Return a model of that table as if it were saved and loaded; the model; and what makes its inputs."""
    model, inputs, dynamic = DYNAMIC[name]()
    model(*map(minilow.Variable, inputs(4, 6)))
    return reloaded(inference.freeze(model, inputs(2, 5), dynamic)), model, inputs


# Some of these models make such mistakes on purpose, to be frozen all the same.
on_purpose = pytest.mark.filterwarnings(
    "ignore:.*(depends on the rest of its batch|gets float64|no input is negative)"
)
