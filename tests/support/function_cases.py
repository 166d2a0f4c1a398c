"""The table of cases. Every public function has at least one."""

import math
import operator

import numpy as np

from minilow import cuda, random
from minilow.functions import activations, arithmetic, losses, reductions, shapes
from minilow.functions.attention import attention
from minilow.functions.dropout import dropout
from minilow.functions.embedding import Take, embed_id
from minilow.functions.layer_normalization import layer_normalization
from minilow.functions.prelu import prelu
from minilow.functions.rotary import rotary_embedding
from minilow.kernels.ops import noise
from tests.support.cases import Case, floats


def case(function, make, answer, *args, variant="", smooth=True, dtype=None, **kwargs):
    """Return the Case of function(*inputs, *args, **kwargs), whose `answer` takes the same arguments."""
    return Case(
        function.__name__,
        make,
        lambda *xs: function(*xs, *args, **kwargs),
        lambda *xs: answer(*xs, *args, **kwargs),
        variant or ",".join([*map(str, args), *(f"{k}={v}" for k, v in kwargs.items())]).replace(" ", ""),
        smooth,
        dtype,
    )


def elementwise(function, answer, *args, low=-2.0):
    return [
        case(function, floats(shape, low=low), answer, *args, variant=f"{len(shape)}d")
        for shape in [(3, 4), ()]
    ]


def binary(name, function, answer, low=-2.0):
    pairs = {"same": [(3, 4), (3, 4)], "broadcast": [(3, 1), (2, 1, 4)], "0d": [(), ()], "mixed": [(), (3,)]}
    return [Case(name, floats(*pair, low=low), function, answer, key) for key, pair in pairs.items()]


def reduction(function, answer):
    return [
        case(function, CUBE, answer),
        case(function, CUBE, answer, axis=-1),
        case(function, CUBE, answer, axis=(2, 0), keepdims=True),
        case(function, floats(()), answer, variant="0d"),
    ]


def labelled(shape, label_shape, low, high):
    """Make scores, and shuffled labels that take each value from `low` to `high` - 1."""

    def make(rng):
        labels = rng.permutation(np.arange(int(np.prod(label_shape))) % (high - low) + low)
        return *floats(shape)(rng), labels.reshape(label_shape).astype(np.int32)

    return make


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate):
    odd = (
        np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
        if approximate
        else np.vectorize(math.erf)(x / 2**0.5)
    )
    return x * (1 + odd) / 2


def attended(q, k, v, causal=False, mask=0.0):
    if q.ndim == k.ndim == v.ndim == 4 and 1 < k.shape[1] < q.shape[1]:
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    """With all the scores at once."""
    (t, d), s = q.shape[-2:], k.shape[-2]
    powers = np.exp(q @ k.swapaxes(-1, -2) / d**0.5) * (
        mask if np.result_type(mask).kind == "b" else np.exp(mask)
    )
    powers = powers * np.tri(t, s, s - t) if causal else powers
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v


def masked(variant, make, causal):
    calls = (lambda q, k, v, mask, f=f: f(q, k, v, causal, mask) for f in (attention, attended))
    return Case("attention", make, *calls, variant)


def rotated(x, positions=None, base=10000.0, interleaved=False):
    """Each pair is a complex number."""
    tokens, features = x.shape[-2:]
    positions = np.arange(tokens) if positions is None else positions
    positions = (
        positions.reshape(len(positions), *[1] * (x.ndim - 3), -1) if positions.ndim == 2 else positions
    )
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    z = (a + 1j * b) * np.exp(1j * positions[..., None] / base ** (np.arange(0, features, 2) / features))
    return np.stack([z.real, z.imag], -1 if interleaved else -2).reshape(x.shape)


def softmax(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def log_softmax(x, axis=1):
    return np.log(softmax(x, axis))


def logsumexp(x, axis=None):
    return np.log(np.exp(x).sum(axis))


def reduced(terms, used, normalize, reduce):
    terms = terms * used
    return terms if reduce == "no" else terms.sum() / (used.sum() if normalize else len(terms))


def softmax_cross_entropy(
    x, t, weight=None, normalize=True, cache_score=True, ignore_label=-1, reduce="mean"
):
    terms = -np.take_along_axis(log_softmax(x), t[:, None], 1)[:, 0]
    return reduced(terms if weight is None else terms * weight[t], t != ignore_label, normalize, reduce)


def sigmoid_cross_entropy(x, t, normalize=True, reduce="mean"):
    return reduced(-np.log(np.where(t == 1, sigmoid(x), 1 - sigmoid(x))), t != -1, normalize, reduce)


def accuracy(y, t, ignore_label=None):
    return (y.argmax(1) == t)[t != ignore_label].mean()


def normalized(x, gamma, beta, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gamma + beta


def dropped(x, ratio):
    return x * (noise.uniform(x, random.next_key()) >= ratio) / (1 - ratio)


def take(x, *indices, axis):
    return Take(axis)(x, *indices)


def taken(x, *indices, axis):
    return x[(*[slice(None)] * axis, *indices)]


def embedded(x, W, ignore_label=None):
    return W[x] * (x != ignore_label)[..., None]


def ids_and_table(shape, low):
    return lambda rng: labelled((4, 3), shape, low, 4)(rng)[::-1]


MATRIX, CUBE, THIN = floats((3, 4)), floats((2, 3, 4)), floats((1, 3, 1, 2))
SCORES, MAPS = labelled((7, 3), (7,), 0, 3), labelled((2, 3, 2, 4), (2, 2, 4), -1, 3)
BITS = labelled((3, 4), (3, 4), -1, 2)

ARITHMETIC = [
    *binary("add", arithmetic.add, np.add),
    Case("add", floats((3,), (2, 3), ()), arithmetic.add, lambda a, b, c: a + b + c, "three"),
    *binary("maximum", arithmetic.maximum, np.maximum),
    *binary("minimum", arithmetic.minimum, np.minimum),
    *elementwise(arithmetic.absolute, np.abs),
    *elementwise(arithmetic.exp, np.exp),
    *elementwise(arithmetic.log, np.log, low=0.2),
    *elementwise(arithmetic.sqrt, np.sqrt, low=0.2),
    *elementwise(arithmetic.square, np.square),
    *elementwise(arithmetic.sin, np.sin),
    *elementwise(arithmetic.cos, np.cos),
    *elementwise(arithmetic.clip, np.clip, -1, 1),
    case(arithmetic.clip, MATRIX, np.clip, None, 1),
    case(arithmetic.where, lambda rng: (np.eye(3, 4) > 0, *floats((3, 4), (4,))(rng)), np.where),
    case(arithmetic.cast, MATRIX, np.asarray, "float64", dtype=np.float64),
    case(arithmetic.cast, MATRIX, np.asarray, "int32", dtype=np.int32, smooth=False),
    case(arithmetic.identity, floats((3,), ()), lambda *xs: xs),
]

# A Variable's operators go by their names in the operator module.
OPERATORS = [
    *binary("sub", operator.sub, np.subtract),
    *binary("mul", operator.mul, np.multiply),
    *binary("truediv", operator.truediv, np.divide, low=0.5),
    *binary("pow", operator.pow, np.power, low=0.5),
    *elementwise(operator.neg, np.negative),
    *(
        Case("matmul", floats(a, b), operator.matmul, np.matmul, f"operator-{len(a)}d-{len(b)}d")
        for a, b in [
            ((2, 3), (3, 4)),
            ((3,), (3,)),
            ((3,), (2, 3, 4)),
            ((2, 4, 3), (3,)),
            ((2, 1, 3), (3, 2)),
        ]
    ),
]

ACTIVATIONS = [
    case(prelu, floats((3, 4), ()), lambda x, W: np.where(x > 0, x, W * x), variant="one"),
    case(prelu, floats((2, 3, 4), (3,)), lambda x, W: np.where(x > 0, x, W[:, None] * x), variant="channels"),
    *elementwise(activations.relu, lambda x: x * (x > 0)),
    *elementwise(activations.leaky_relu, lambda x, slope: np.where(x > 0, x, slope * x), 0.3),
    *elementwise(activations.elu, lambda x, alpha: np.where(x > 0, x, alpha * (np.exp(x) - 1)), 1.5),
    *elementwise(activations.softplus, lambda x, beta: np.log(1 + np.exp(beta * x)) / beta, 2),
    *elementwise(activations.sigmoid, sigmoid),
    *elementwise(activations.tanh, np.tanh),
    *elementwise(activations.silu, lambda x: x * sigmoid(x)),
    *elementwise(activations.mish, lambda x: x * np.tanh(np.log(1 + np.exp(x)))),
    *elementwise(activations.gelu, gelu, False),
    case(activations.gelu, MATRIX, gelu, approximate=True),
    case(activations.softmax, CUBE, softmax),
    case(activations.softmax, CUBE, softmax, axis=-1),
    case(activations.log_softmax, CUBE, log_softmax),
    case(activations.log_softmax, CUBE, log_softmax, axis=2),
    case(activations.log_softmax, CUBE, log_softmax, axis=0),
]

REDUCTIONS = [
    *reduction(reductions.sum, np.sum),
    *reduction(reductions.mean, np.mean),
    *reduction(reductions.max, np.max),
    *reduction(reductions.min, np.min),
    Case(
        "mean",
        floats((2, 3, 4), (3,), low=0.5),
        lambda x, w: reductions.mean(x, -2, w),
        lambda x, w: np.average(x, -2, w),
        "weights",
    ),
    case(reductions.logsumexp, CUBE, logsumexp),
    case(reductions.logsumexp, CUBE, logsumexp, axis=1),
    case(reductions.logsumexp, floats(()), logsumexp, variant="0d"),
    case(reductions.argmax, CUBE, np.argmax, dtype=np.int32, smooth=False),
    case(reductions.argmax, CUBE, np.argmax, axis=-2, dtype=np.int32, smooth=False),
]

SHAPES = [
    case(shapes.reshape, CUBE, np.reshape, (4, -1)),
    case(shapes.flatten, CUBE, np.ravel),
    case(shapes.transpose, CUBE, np.transpose),
    case(shapes.transpose, CUBE, np.transpose, (1, -1, 0)),
    case(shapes.swapaxes, CUBE, np.swapaxes, 0, -2),
    *elementwise(shapes.expand_dims, np.expand_dims, -1),
    case(shapes.expand_dims, MATRIX, np.expand_dims, 0),
    case(shapes.squeeze, THIN, np.squeeze),
    case(shapes.squeeze, THIN, np.squeeze, -2),
    *elementwise(shapes.broadcast_to, np.broadcast_to, (2, 3, 4)),
    Case("concat", floats((2, 1), (2, 0), (2, 3)), lambda *xs: shapes.concat(xs), lambda *xs: np.hstack(xs)),
    Case(
        "concat", floats((1, 2), (3, 2)), lambda *xs: shapes.concat(xs, 0), lambda *xs: np.vstack(xs), "rows"
    ),
    *binary("stack", lambda a, b: shapes.stack([a, b], -1), lambda a, b: np.stack([a, b], -1))[::2],
    case(shapes.split_axis, CUBE, np.split, 2, -1),
    case(shapes.split_axis, CUBE, np.split, [1, 1, -1], 2),
    case(shapes.separate, CUBE, lambda x, axis: list(np.moveaxis(x, axis, 0)), 1),
    case(shapes.separate, floats((3,)), list),
    case(shapes.pad, MATRIX, np.pad, 1, "constant"),
    case(shapes.pad, MATRIX, np.pad, [(0, 2), (1, 0)], "constant", constant_values=-1),
    case(shapes.get_item, CUBE, operator.getitem, np.s_[1, None, ..., ::-2], variant="slices"),
    case(shapes.get_item, CUBE, operator.getitem, (1, 2, 3)),
    case(shapes.get_item, labelled((3, 2), (5,), -1, 3), operator.getitem, variant="repeats"),
]

LOSSES = [
    case(losses.softmax_cross_entropy, SCORES, softmax_cross_entropy),
    case(losses.softmax_cross_entropy, SCORES, softmax_cross_entropy, ignore_label=2, cache_score=False),
    case(losses.softmax_cross_entropy, MAPS, softmax_cross_entropy, variant="maps"),
    case(losses.softmax_cross_entropy, MAPS, softmax_cross_entropy, normalize=False),
    case(losses.softmax_cross_entropy, MAPS, softmax_cross_entropy, reduce="no"),
    Case(
        "softmax_cross_entropy",
        labelled((7, 3), (7,), -1, 3),
        lambda x, t: losses.softmax_cross_entropy(x, t, class_weight=weights_beside(x.array)),
        lambda x, t: softmax_cross_entropy(x, t, np.arange(1, 4)),
        "class_weight",
    ),
    case(losses.sigmoid_cross_entropy, BITS, sigmoid_cross_entropy),
    case(losses.sigmoid_cross_entropy, BITS, sigmoid_cross_entropy, normalize=False),
    case(losses.sigmoid_cross_entropy, BITS, sigmoid_cross_entropy, reduce="no"),
    case(losses.sigmoid_cross_entropy, labelled((), (), 1, 2), sigmoid_cross_entropy, variant="0d"),
    *binary("mean_squared_error", losses.mean_squared_error, lambda a, b: np.mean((a - b) ** 2))[::2],
    *binary("mean_absolute_error", losses.mean_absolute_error, lambda a, b: np.mean(abs(a - b)))[::2],
    case(losses.accuracy, SCORES, accuracy, smooth=False),
    case(losses.accuracy, MAPS, accuracy, ignore_label=-1, smooth=False),
]

LAYERS = [
    case(embed_id, ids_and_table((2, 3), 0), embedded),
    case(embed_id, ids_and_table((7,), -1), embedded, ignore_label=-1),
    case(embed_id, ids_and_table((), 2), embedded, variant="0d"),
    case(take, lambda rng: (*floats((2, 3, 2))(rng), np.array([[2, -1], [0, 0]])), taken, axis=1),
    case(take, lambda rng: (*floats((2, 3, 2))(rng), np.array([[1], [0]]), np.array([2, -3])), taken, axis=0),
    case(layer_normalization, floats((3, 5), (5,), (5,)), normalized),
    case(layer_normalization, floats((2, 3, 4), (4,), (4,)), normalized, eps=0.1),
    case(rotary_embedding, floats((3, 6)), rotated),
    case(rotary_embedding, floats((2, 3, 5, 4)), rotated, base=50.0, interleaved=True),
    case(
        rotary_embedding,
        lambda rng: (*floats((2, 3, 2, 4))(rng), np.array([[7, 8], [0, 3]])),
        rotated,
        variant="placed",
    ),
    case(attention, floats((3, 4), (5, 4), (5, 2)), attended),
    case(attention, floats((2, 2, 3, 4), (2, 1, 5, 4), (5, 3)), attended, causal=True),
    case(
        attention, floats((2, 6, 3, 4), (2, 2, 5, 4), (1, 2, 5, 3)), attended, causal=True, variant="groups"
    ),
    case(attention, floats((2, 5, 2), (3, 2), (2, 3, 2)), attended, causal=True, variant="few-keys"),
    masked("additive", floats((2, 2, 1, 3, 2), (2, 4, 2), (4, 3), (2, 1, 1, 4)), causal=True),
    masked(
        "boolean", lambda rng: (*floats((2, 3, 2), (4, 2), (4, 3))(rng), np.tri(3, 4, -1) > 0), causal=False
    ),
    *elementwise(dropout, dropped, 0.25),
]


@cuda.on_device_of_arguments
def weights_beside(x):
    return cuda.get_array_module(x).arange(1, 4)


CASES = [*ARITHMETIC, *OPERATORS, *ACTIVATIONS, *REDUCTIONS, *SHAPES, *LOSSES, *LAYERS]
