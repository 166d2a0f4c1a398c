"""Seeded, ragged arguments for every kernel, shared by the CPU and the GPU tests.

`KERNEL_CASES[name](rng)` returns the positional arguments of one call. Outputs start as junk. `run` calls a
backend on its own copies and returns every array afterwards; `TOLERANCE` lists the kernels that may round
differently from the reference, and the rest must equal it.
"""

import numpy as np

from minilow.kernels import reference
from minilow.kernels.reference import epilogues as stages
from minilow.kernels.reference import formats, packed_codes, rounding
from minilow.kernels.window import Window

F32, U32 = np.float32, np.uint32
SIZES = (1, 2, 3, 7, 9, 16, 31, 32, 33, 63, 65, 70, 130)
EDGES = np.array([0.0, -0.0, 1.0, -1.0, 1e-42, -1e-42, 1.5, -1.5], F32)

KERNEL_CASES = {}
TOLERANCE = dict.fromkeys(
    ("dot_real", "scatter_real", "column_sums", "abs_sums", "surrogate", "threshold_gradient"), 1e-5
)
TOLERANCE |= dict.fromkeys(("levels_gradient", "prelu_gradient"), 1e-5)
TOLERANCE |= dict.fromkeys(("convolve_sums", "depthwise_sums"), 1e-5)
TOLERANCE |= dict.fromkeys(("cell_forward", "cell_backward"), 1e-6)
TOLERANCE |= dict.fromkeys(("self_gate", "softmax", "softmax_gradient", "normalize_rows"), 1e-6)
TOLERANCE |= dict.fromkeys(("normalize_rows_gradient", "attend", "attend_gradient", "attend_to_cache"), 1e-5)
TOLERANCE |= dict.fromkeys(("normalize_columns", "normalize_columns_gradient"), 1e-5)
TOLERANCE |= dict.fromkeys(("step_gradient", "step_gradient_by_norm"), 1e-5)
REFERENCES = {name for name, value in vars(reference).items() if callable(value)}
CPU_ONLY = {"attend", "attend_gradient", "dot_codes_by_bits", "dot_real", "pool_bits", "scatter_real"}
CPU_ONLY |= {"convolve", "convolve_sums", "normalize_columns", "normalize_columns_gradient"}
CPU_ONLY |= {"add", "convolve_bits", "convolve_code_sums", "divide", "gather", "multiply", "round_product"}
CPU_ONLY |= {"dot_packed", "epilogue", "max_pool_codes", "widen_codes", "dequantize"}
CPU_ONLY |= {"attend_to_cache", "look_up_packed", "look_up_rows", "rotary_angles"}
CPU_ONLY |= {
    "depthwise_codes",
    "depthwise_code_sums",
    "mask_by_norm",
    "step_gradient",
    "step_gradient_by_norm",
}


def case(make):
    KERNEL_CASES[make.__name__] = make
    return make


def size(rng, *more):
    return int(rng.choice(SIZES + more))


def flag(rng):
    return bool(rng.integers(2))


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(F32)


def edgy(rng, *shape, nan=False):
    """Normal values mixed with zeros of both signs, subnormals and ±1."""
    x = np.where(rng.random(shape) < 0.3, rng.choice(EDGES, shape), normal(rng, *shape))
    if nan:
        x.flat[rng.integers(x.size)] = np.nan
    return x


def junk(*shape, dtype=F32):
    return np.full(shape, 77, dtype)


def any_strides(rng, x):
    """The same values in C order, transposed, or with gaps and reversed."""
    style = rng.integers(3)
    if style == 1:
        return np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    if style == 2:
        return np.repeat(x[..., ::-1, :], 2, axis=-1)[..., ::-1, ::2]
    return x


def word_count(length):
    return -(-length // 32)


def words(rng, batch, rows, length):
    out = junk(batch, rows, word_count(length), dtype=U32)
    x = normal(rng, batch, rows, length) + rng.choice([0, 0, 3, -3])
    reference.pack(x, None, False, out, junk(batch, rows), None)
    return out


def window(rng):
    """A window over whole images, some of them wide, or over the part of one that a tile takes."""
    ksize, stride, dilate = (tuple(map(int, rng.integers(1, high, 2))) for high in (5, 4, 3))
    image = int(rng.integers(7, 10)), int(rng.choice([7, 8, 9, 9, 70]))
    w = Window.make(image, ksize, stride, tuple(map(int, rng.integers(0, 4, 2))), dilate, flag(rng))
    if rng.random() < 0.3:
        return Window(*(a.cropped(slice(a.count // 3, a.count))[1] for a in (w.vertical, w.horizontal)))
    return w


def inset(rng, x):
    """The same images, perhaps as a view into larger ones."""
    return np.pad(x, [(0, 0), (1, 0), (2, 1), *[(0, 0)] * (x.ndim - 3)])[:, 1:, 2:-1] if flag(rng) else x


def bit_images(rng, w):
    b, k = rng.integers(1, 3), size(rng, 256, 300)
    nan_flags = np.where(rng.random((b, *w.size)) < rng.choice([0, 0.05]), np.nan, 1).astype(F32)
    return words(rng, b, w.pixels, k).reshape(b, *w.size, -1), inset(rng, nan_flags)


@case
def pack(rng):
    b, r, k = rng.integers(1, 3), size(rng), size(rng, 300)
    out = junk(b, r, word_count(k), dtype=U32)
    x = any_strides(rng, edgy(rng, b, r, k, nan=flag(rng)))
    return x, edgy(rng, k) if flag(rng) else None, flag(rng), out, junk(b, r), out + 1 if flag(rng) else None


@case
def unpack(rng):
    r, k = size(rng), size(rng)
    return words(rng, 1, r, k)[0], flag(rng), normal(rng, r), junk(r, k)


@case
def mask_gradient(rng):
    r, k = size(rng), size(rng)
    return words(rng, 1, r, k)[0], normal(rng, r, k)


@case
def transpose_bits(rng):
    b, r, k = rng.integers(1, 3), size(rng), size(rng, 300, 600)
    return words(rng, b, r, k), junk(b, word_count(r), 32 * word_count(k), dtype=U32)


@case
def dot_bits(rng):
    """`prepared` passes the second argument through the backend's `arrange`."""
    b, m, n, k = rng.integers(1, 3), size(rng), size(rng), size(rng, 252, 256, 257, 784, 1100)
    operands = words(rng, b, m, k), words(rng, b, n, k), k, flag(rng), flag(rng)
    factors = normal(rng, b, m), normal(rng, b, n)
    offset = rng.integers(-9, 9, (b, 3, n), np.int32), rng.integers(0, 3, 5, np.int32)
    return (
        *operands,
        *factors,
        *(offset if flag(rng) else (None, None)),
        normal(rng, b, n) if flag(rng) else None,
        junk(b, m, n + 2)[:, :, :n],
    )


@case
def widen_bits(rng):
    r, k = size(rng), size(rng)
    return words(rng, 1, r, k)[0], flag(rng), junk(r, k, dtype=np.uint8)


SPANS = (
    (-128, 127),
    (-128, 127),
    (0, 255),
    (-127, 127),
    (-8, 7),
    (0, 15),
    (-1, 1),
    (0, 1),
    (-64, 63),
    (-63, 63),
    (-21, 21),
)


def codes(rng, span, *shape):
    """Bytes from the whole span, or from its two ends alone, which overflow soonest."""
    values = rng.integers(span[0], span[1] + 1, shape) if flag(rng) else rng.choice(span, shape, p=(0.8, 0.2))
    return (sum(span) - values if flag(rng) else values).astype(np.uint8)


@case
def dequantize(rng):
    span, n = SPANS[rng.integers(len(SPANS))], size(rng, 70001)
    return (
        codes(rng, span, n),
        span,
        int(rng.integers(span[0], span[1] + 1)),
        float(F32(rng.random())),
        junk(n),
    )


@case
def dot_codes(rng):
    """`prepared` passes the sixth argument through the backend's `arrange_codes`."""
    groups, transposed, n = int(rng.integers(1, 3)), flag(rng), size(rng)
    a_span, b_span = (SPANS[i] for i in rng.integers(len(SPANS), size=2))
    if flag(rng):
        w, images, channels = window(rng), int(rng.integers(1, 3)), size(rng, 6, 14, 14, 22, 30, 46) // 2 + 1
    else:
        rows, length = size(rng) or 1, size(rng, 300, 1100, 4097)
        lines, channels = (length or 1, rows) if transposed else (rows, length)
        w, images = Window.make((1, lines), 1, 1, 0), 1
    if (form := rng.random()) < 0.25:  # as Winograd's method takes them
        w = Window.make(tuple(rng.integers(5, 16, 2).tolist()), 3, 1, int(rng.integers(3)))
        transposed, channels, n = False, 64, n + 30
    elif form < 0.4:  # a dense matrix of whole quads, in several tiles
        w, channels, groups = (
            Window.make((int(rng.integers(1, 40)), 7), 1, 1, 0),
            4 * int(rng.integers(1, 9)),
            1,
        )
    a = codes(rng, a_span, images, *w.size, groups, channels).transpose(3, 0, 1, 2, 4)
    m, k = (images * w.out_pixels, w.tap_count * channels)[:: -1 if transposed else 1]
    b = codes(rng, b_span, groups, n, k) if flag(rng) else codes(rng, b_span, groups, k, n).swapaxes(1, 2)
    if rng.random() < 0.25:
        b_span, b[...] = (-1, 1), rng.choice(np.uint8([1, 255]), b.shape)
    zeros, blocks, fill = [None, None], [None] * 3, int(rng.integers(max(a_span[0], -1), 2))
    if rng.random() < 0.3 and b_span[1] < 128:
        edges = np.unique(np.r_[np.arange(0, k, rng.choice([3, 24, 32, 700])), rng.integers(k + 1), k])
        count = len(edges) - 1
        blocks = edges, any_strides(rng, normal(rng, groups, m, count)), normal(rng, 1, count, n)
        if flag(rng):  # as in BFP: powers of two, for runs of rows, and at times near the ends of float32
            reach = rng.choice([4, 4, 70, 124])
            of_a, of_b = (2 ** rng.integers(-reach, reach, (1, count, x)).astype(F32) for x in (m, n))
            blocks = edges, of_a.repeat(24, axis=2)[..., :m].swapaxes(1, 2), of_b * (rng.random(n) < 0.9)
    elif rng.random() < 0.4:
        if flag(rng):
            halves = 1 if w.reads_padding else 2
            zeros[0], fill = (rng.integers(halves * a_span[0], halves * a_span[1], 1) / halves).astype(F32), 0
        zeros[1] = (
            (rng.integers(2 * b_span[0], 2 * b_span[1], (groups, n)) / 2).astype(F32) if flag(rng) else None
        )
    factors = (normal(rng, *((groups, count) if flag(rng) else (1, 1))) for count in (m, n))
    bias, out = normal(rng, groups, n) if flag(rng) else None, junk(groups, m, n + 2)[:, :, :n]
    factors = np.ones((2, 1, 1), F32) if rng.random() < 0.2 else factors
    wrap = int(rng.choice([0, 0, 0, 1, 8, 16, 32])) if blocks[0] is None else 0
    return a, w.axes, transposed, fill, a_span, b, b_span, *zeros, wrap, *blocks, *factors, bias, out


@case
def convolve_code_sums(rng):
    w = window(rng) if rng.random() < 0.8 else Window.make((9, 130), 3, 1, 1)
    b, c, o = int(rng.choice([1, 4, 6, 11])), int(rng.choice([1, 3, 16, 21])), size(rng)
    spans = SPANS[rng.integers(len(SPANS))], [(-127, 127), (-128, 127), (-7, 7), (0, 15)][rng.integers(4)]
    x, g = codes(rng, spans[0], b, *w.size, c), codes(rng, spans[1], b, *w.out_size, o)
    return x, spans[0], g, spans[1], w.axes, 0.3, -1.7, junk(o, w.tap_count, c)


@case
def dot_codes_by_bits(rng):
    b, m, n, k = int(rng.integers(1, 3)), size(rng), size(rng), size(rng, 256, 257, 600) or 1
    span = SPANS[rng.integers(len(SPANS))]
    x = codes(rng, span, b, m, k) if flag(rng) else codes(rng, span, b, k, m).swapaxes(1, 2)
    if rng.random() < 0.2:
        x[...] = np.int16(span[rng.integers(2)]).astype(np.uint8)
    columns, factor = (
        words(rng, b, n, k).swapaxes(1, 2).copy(),
        normal(rng, *((b, m) if flag(rng) else (1, 1))),
    )
    offset = normal(rng, b, m, 3 if n % 3 == 0 else n or 1) if flag(rng) else None
    return x, span, columns, flag(rng), offset, factor, normal(rng, b, n), junk(b, m, n + 2)[:, :, :n]


@case
def dot_saturating(rng):
    groups, n, span = int(rng.integers(1, 3)), size(rng), SPANS[rng.integers(len(SPANS))]
    bits = int(rng.choice([2, 8, 12, 16, 24, 25, 32]))
    if flag(rng) and bits < 24:
        w, images, channels = window(rng), int(rng.integers(1, 3)), size(rng) // 8 + 1
    else:
        w, images = Window.make((1, size(rng) // 4 + 1), 1, 1, 0), 1
        channels = size(rng) if bits < 24 else 2100
    a = codes(rng, span, images, *w.size, groups, channels).transpose(3, 0, 1, 2, 4)
    m, k = images * w.out_pixels, w.tap_count * channels
    b = rng.choice([255, 255, 254, 3, 0, -1, -128], (groups, k, -(-n // 32) * 32 + 1)).astype(F32)[:, :, 1:]
    zero = rng.integers(*span, 1).astype(F32) if flag(rng) else None
    factors = (normal(rng, *((groups, count) if flag(rng) else (1, 1))) for count in (m, n))
    bias, out = normal(rng, groups, n) if flag(rng) else None, junk(groups, m, n + 2)[:, :, :n]
    return a, w.axes, int(rng.integers(-1, 2)), span, zero, b, bits, *factors, bias, out


@case
def dot_real(rng):
    b, m, n, k = rng.integers(1, 3), size(rng), size(rng, 2600), size(rng)
    columns = words(rng, b, n, k).swapaxes(1, 2).copy()
    x, out = any_strides(rng, normal(rng, b, m, k)), any_strides(rng, junk(b, m, n))
    return x, columns, flag(rng), normal(rng, b, n), out


@case
def scatter_real(rng):
    w, b, c, k = window(rng), rng.integers(1, 4), size(rng, 400), size(rng)
    columns = words(rng, w.tap_count, c, k).transpose(2, 0, 1).copy()
    w, accumulate = w.transposed if flag(rng) else w, flag(rng)
    out = inset(rng, normal(rng, b, *w.size, c)) if accumulate else junk(b, *w.size, c)
    return normal(rng, b, w.out_pixels, k), columns, flag(rng), w.axes, accumulate, out


@case
def dot_ordered(rng):
    b, m, n, k = rng.integers(1, 3), size(rng), size(rng), size(rng, 300)
    a, other = (any_strides(rng, normal(rng, b, rows, k)) for rows in (m, n))
    tiny = F32(2.0**-70 if rng.random() < 0.2 else 1)  # makes the sums subnormal
    a *= tiny
    other *= tiny
    return a, other, flag(rng), (normal(rng, b, m, n + 1) * tiny * tiny)[:, :, :n]


def convolution_sizes(rng):
    """A window, and the images, groups, outputs and channels: at times with many patches or blocks."""
    w = window(rng)
    if rng.random() < 0.2:
        image = [(2, 2), (40, 30), (2, 700)][rng.integers(3)]
        return Window.make(image, (3, 2), 1, 1), 2 + 60 * (image == (2, 2)), 1, size(rng) // 4 + 1, 3
    if rng.random() < 0.2:
        return Window.make((3, 4), 1, int(rng.integers(1, 3)), 0), 2, 1, size(rng, 270), size(rng, 270) or 1
    return w, int(rng.integers(1, 3)), int(rng.integers(1, 3)), size(rng) // 3 + 1, size(rng) // 3 + 1


@case
def convolve(rng):
    w, b, groups, n, c = convolution_sizes(rng)
    w = Window(w.vertical.mirrored(), w.horizontal.mirrored()) if flag(rng) else w
    order = [(0, 1, 2, 3, 4), (0, 2, 1, 3, 4), (0, 1, 3, 4, 2), (4, 3, 2, 1, 0)][rng.integers(4)]
    filters = normal(rng, groups, n, c, *w.ksize).transpose(order).copy().transpose(np.argsort(order))
    x, bias = any_strides(rng, normal(rng, b, *w.size, groups * c)), normal(rng, groups * n)
    return x, filters, w.axes, bias if flag(rng) else None, inset(rng, junk(b, *w.out_size, groups * n))


@case
def convolve_sums(rng):
    w, b, groups, n, c = convolution_sizes(rng)
    x, g = normal(rng, b, *w.size, groups * c), normal(rng, b, *w.out_size, groups * n)
    return any_strides(rng, x), any_strides(rng, g), w.axes, junk(groups, n, c, w.tap_count)


def depthwise_sizes(rng):
    """A window, the images and the channels: at times those that slide in registers."""
    if rng.random() < 0.3:
        image, pad = (5, int(rng.choice([3, 9, 17, 140]))), int(rng.integers(4))
        channels = int(rng.choice([3, 16, 21, 48, 128]))
        return Window.make(image, 3, (int(rng.integers(1, 3)), 1), pad), 2, channels
    return window(rng), rng.integers(1, 3), size(rng)


@case
def depthwise(rng):
    w, b, c = depthwise_sizes(rng)
    w = Window(w.vertical.transposed(), w.horizontal.transposed()) if flag(rng) else w
    start, bias = (normal(rng, c) if flag(rng) else None for _ in range(2))
    large = F32(rng.choice([1, 2.0**125]))
    scales = (normal(rng, b) * large, (2 + rng.random(c, F32)) / large) if flag(rng) else (None, None)
    x, taps = normal(rng, b, *w.size, c), normal(rng, w.tap_count, c)
    return x, taps, w.axes, start, *scales, bias, junk(b, *w.out_size, c)


@case
def depthwise_sums(rng):
    w, b, c = depthwise_sizes(rng)
    if rng.random() < 0.15:
        w, c = Window.make((8, 300), (1, 2), 1, 0), c // 8 + 1
    return (
        normal(rng, b, *w.size, c),
        normal(rng, b, *w.out_size, c),
        w.axes,
        junk(w.tap_count, c, dtype="f8"),
    )


def depthwise_bytes(rng):
    """Return a window, which is often one that slides, images of bytes, their span and a zero point."""
    w, b, c = depthwise_sizes(rng)
    if flag(rng):
        sides = (
            (int(rng.integers(3, 9)), 300) if rng.random() < 0.1 else tuple(rng.integers(3, 20, 2).tolist())
        )
        w = Window.make(sides, 3, tuple(rng.integers(1, 3, 2).tolist()), int(rng.integers(3)))
    elif rng.random() < 0.15:  # several bands
        w, b, c = Window.make((23, 70), 5, int(rng.integers(1, 3)), 2), 1, 130
    span = SPANS[rng.integers(len(SPANS))]
    zero = int(rng.integers(span[0], span[1] + 1)) if flag(rng) else 0
    return w, lambda size: codes(rng, span, b, *size, c).copy(), span, zero


@case
def depthwise_codes(rng):
    w, images, span, zero = depthwise_bytes(rng)
    w = Window(w.vertical.transposed(), w.horizontal.transposed()) if rng.random() < 0.3 else w
    x = images(w.size)
    b, c = len(x), x.shape[3]
    taps, start = rng.integers(-127, 128, (w.tap_count, c)).astype(F32), rng.integers(-9, 9, c).astype(F32)
    large = F32(rng.choice([1, 1, 2.0**115]))
    scales = (normal(rng, b) * large, (2 + rng.random(c, F32)) / large) if flag(rng) else (None, None)
    terms = start if flag(rng) else None, *scales, normal(rng, c) if flag(rng) else None
    return x, span, zero, taps, w.axes, *terms, junk(b, *w.out_size, c)


@case
def depthwise_code_sums(rng):
    w, images, span, zero = depthwise_bytes(rng)
    x, g_span = images(w.size), SPANS[rng.integers(len(SPANS))]
    g = codes(rng, g_span, len(x), *w.out_size, x.shape[3]).copy()
    return x, span, zero, g, g_span, w.axes, junk(w.tap_count, x.shape[3], dtype="f8")


@case
def im2col(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    w = Window(w.transposed.vertical, w.horizontal.transposed()) if rng.random() < 0.3 else w
    x, g = any_strides(rng, inset(rng, normal(rng, b, *w.size, c))), rng.choice([1, b])
    return x, w.axes, junk(g, b // g * w.out_pixels, w.tap_count * c)


@case
def convolve_bits(rng):
    w = window(rng) if rng.random() < 0.8 else Window.make((3, 300), 3, 1, 1)
    b, o, k, signed = int(rng.integers(1, 4)), size(rng), size(rng, 300) or 1, flag(rng)
    x, weights = words(rng, b, w.pixels, k).reshape(b, *w.size, -1), words(rng, o, w.tap_count, k)
    factors = normal(rng, b if flag(rng) else 1), normal(rng, o), normal(rng, o) if flag(rng) else None
    return x, signed, signed + int(rng.integers(-1, 2)), weights, k, w.axes, *factors, junk(b, *w.out_size, o)


@case
def im2col_bits(rng):
    x, nan_flags = bit_images(rng, w := window(rng))
    g = rng.choice([1, len(x)])
    out = junk(g, len(x) // g * w.out_pixels, w.tap_count * x.shape[3], dtype=U32)
    return inset(rng, x), nan_flags, w.axes, out, junk(*out.shape[:2])


@case
def pool_bits(rng):
    x, nan_flags = bit_images(rng, w := window(rng))
    out = junk(len(x), w.out_pixels, x.shape[3], dtype=U32)
    return (
        x,
        nan_flags,
        rng.integers(2**32, size=x.shape[3], dtype=U32),
        w.axes,
        out,
        junk(len(x), w.out_pixels),
    )


@case
def col2im(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    shape = (b, w.out_pixels, w.tap_count, c)
    columns = normal(rng, *shape) if flag(rng) else np.broadcast_to(normal(rng, b, w.out_pixels, 1, c), shape)
    return any_strides(rng, columns), w.axes, inset(rng, normal(rng, b, *w.size, c))


@case
def sum_pool(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    return any_strides(rng, normal(rng, b, *w.size, c)), w.axes, float(w.tap_count), junk(b, w.out_pixels, c)


@case
def max_pool(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    x = any_strides(rng, np.round(edgy(rng, b, *w.size, c, nan=flag(rng))))
    return x, w.axes, junk(b, w.out_pixels, c), junk(rng.integers(3), b, w.out_pixels, c, dtype=np.uint8)


@case
def unpool(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    which = rng.integers(0, w.tap_count, (rng.integers(1, 3), b, w.out_pixels, c), np.uint8)
    which[1:] //= max(w.tap_count - 1, 1)
    g = any_strides(rng, normal(rng, *which.shape[1:]))
    return g, which if rng.random() < 0.7 else None, w.axes, float(w.tap_count), junk(b, *w.size, c)


@case
def relu(rng):
    n = size(rng, 5000, 70001)
    top = float(rng.choice([np.inf, 1, 0.25]))
    return edgy(rng, n, nan=True), top, junk(n), junk(word_count(n), dtype=U32) if flag(rng) else None


@case
def relu_gradient(rng):
    n = size(rng, 5000, 70001)
    return words(rng, 1, 1, n)[0, 0], normal(rng, n), junk(n)


@case
def add(rng):
    n = size(rng, 50000)
    return edgy(rng, n, nan=True), edgy(rng, n), junk(n)


@case
def divide(rng):
    r = size(rng)
    return edgy(rng, r, size(rng, 3000), nan=True), normal(rng, r)


@case
def multiply(rng):
    return add(rng)


@case
def gather(rng):
    *stack, r, c = *map(int, rng.integers(1, 4, 2)), size(rng, 600), size(rng, 15)
    return any_strides(rng, edgy(rng, *stack, r, c)), junk(*stack, 2 * r, c)[:, :, ::2]


@case
def column_sums(rng):
    r, c = size(rng, 700, 2500), size(rng)
    return normal(rng, r, c), normal(rng, c), normal(rng, r, c) if flag(rng) else None, junk(2, c, dtype="f8")


@case
def affine(rng):
    r, c = size(rng), size(rng)
    extra = (normal(rng, r, c), normal(rng, c)) if flag(rng) else (None, None)
    return normal(rng, r, c), *normal(rng, 3, c), *extra, junk(r, c)


@case
def normalize_columns(rng):
    r, c = max(size(rng, 700), 1), size(rng)  # no rows have no mean, and are refused
    running = [normal(rng, c) if flag(rng) else None for _ in range(2)]
    outputs = junk(2, c, dtype="f8"), junk(r, c) if flag(rng) else None
    return normal(rng, r, c), *normal(rng, 2, c), 0.1, rng.random(), *running, junk(c), *outputs


@case
def normalize_columns_gradient(rng):
    r, c = size(rng, 700), size(rng)
    gx = junk(r, c) if flag(rng) else None
    absmax = junk(c) if gx is not None and r and flag(rng) else None
    mask = normal(rng, c) if flag(rng) else None, -0.5, 1.0
    sums = rng.standard_normal((2, c)) if flag(rng) else None
    norm = normal(rng, c), rng.standard_normal((2, c))
    return *normal(rng, 2, r, c), *norm, *mask, sums, gx, absmax, junk(c), junk(c)


@case
def mask_by_norm(rng):
    r, c = size(rng, 700), size(rng)
    high = float(rng.choice([np.inf, 1]))
    return edgy(rng, r, c, nan=True), normal(rng, r, c), *edgy(rng, 3, c), -1.0, high, junk(r, c)


def step_rounding(rng):
    low, high = [(0, 255), (-8, 7), (0, 3), (-2000, 2000)][rng.integers(4)]
    return float(F32(rng.choice([0.1, 0.5, 0.013]))), float(rng.choice([0, 2])), low, high


@case
def step_gradient(rng):
    r, c = size(rng, 700), size(rng)
    x = (2 * normal(rng, r, c)).round(1)
    return x, normal(rng, r, c), *step_rounding(rng), junk(r, c), junk(1, c, dtype="f8")


@case
def step_gradient_by_norm(rng):
    r, c = size(rng, 700), size(rng)
    limits = [(-np.inf, np.inf), (0.0, np.inf), (0.0, 1.5)][rng.integers(3)]
    outputs = junk(2), junk(3, c, dtype="f8")
    return edgy(rng, r, c), normal(rng, r, c), *edgy(rng, 3, c), *limits, *step_rounding(rng), *outputs


@case
def prelu(rng):
    r, c = size(rng), size(rng)
    return edgy(rng, r, c, nan=True), *edgy(rng, 3, c), junk(r, c)


@case
def prelu_gradient(rng):
    r, c = size(rng, 700), size(rng)
    return edgy(rng, r, c), normal(rng, r, c), *edgy(rng, 2, c), flag(rng), junk(r, c), junk(3, c, dtype="f8")


@case
def adam(rng):
    n = size(rng, 5000)
    p, g, m, v = normal(rng, 4, n)
    g[0] = np.nan if flag(rng) else 0
    bound = 1.0 if flag(rng) else np.inf
    return p, g, m, v * v, 0.01, 0.1, 0.001, 1e-8, 0.01 * flag(rng), -bound, bound


@case
def uniform(rng):
    return int(rng.integers(2**64, dtype=np.uint64)), junk(size(rng, 5000))


def blocks_to_round(rng):
    shape = (2, 1, 70001) if rng.random() < 0.08 else (int(rng.integers(1, 3)), size(rng), size(rng))
    height, width = (int(rng.choice([1, 3, 24, 10**6])) for _ in range(2))
    width = width if shape[2] < 1000 else 10**6
    # Few digits make ties, and the exponents reach both ends of float32.
    x = np.where(rng.random(shape) < 0.5, rng.integers(-64, 65, shape) / 64, normal(rng, *shape))
    exponents = rng.choice([0, 0, -14, 14, -120, -140, 125]) - rng.integers(0, rng.choice([1, 8, 40]), shape)
    x = np.ldexp(x.clip(-4, 4), exponents).astype(F32)
    if flag(rng):
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf, np.finfo(F32).max], 2)
    return x, height, width


@case
def round_blocks(rng):
    x, height, width = blocks_to_round(rng)
    scaling = int(rng.integers(4))
    if scaling == formats.BFP_EXPONENT:
        m, eps = int(rng.choice([1, 4, 7, 16, 24, 30])), float(rng.choice([0, 1e-8, 0.01]))
        rounding = formats.STOCHASTIC * flag(rng)
        format = formats.Format(scaling, rounding, m - 1, -m, 1 - 2.0**-m, eps=eps, half=flag(rng))
    else:
        grids = (2, -16, 57344.0), (3, -9, 448.0), (0, -2, 8.0), (6, -6, 127 / 64), (7, -133, 255 * 2.0**120)
        format = formats.Format(scaling, 0, *grids[rng.integers(4 if scaling == formats.MX_EXPONENT else 5)])
        if scaling != formats.MX_EXPONENT:
            format = format._replace(
                rounding=int(rng.integers(7)), overflow=int(rng.integers(3)), daz=flag(rng)
            )
    return x, height, width, format, int(rng.integers(2**64, dtype=np.uint64)), junk(*x.shape)


@case
def encode_blocks(rng):
    x, height, width = blocks_to_round(rng)
    m, eps, rounding = (
        int(rng.choice([1, 4, 7])),
        float(rng.choice([0, 1e-8])),
        formats.STOCHASTIC * flag(rng),
    )
    format = formats.Format(formats.BFP_EXPONENT, rounding, m - 1, -m, 1 - 2.0**-m, eps=eps, half=flag(rng))
    if rng.random() < 0.3:
        format = formats.Format(formats.MX_EXPONENT, 0, 6, -6, 127 / 64, half=flag(rng))
    if flag(rng):
        x[-1, :3, :24] = 0
    outputs = junk(*x.shape, dtype=np.uint8), junk(*x.shape[:2], -(-x.shape[2] // width))
    return x, height, width, format, int(rng.integers(2**64, dtype=np.uint64)), *outputs


@case
def scale_codes(rng):
    r, k = size(rng), size(rng, 300)
    edges = np.unique(np.r_[np.arange(0, k, rng.choice([3, 24, 700])), rng.integers(k + 1), k])
    scales = any_strides(rng, edgy(rng, r, len(edges) - 1, nan=flag(rng)))
    return rng.integers(256, size=(r, k), dtype=np.uint8), flag(rng), edges, scales, junk(r, k)


@case
def row_absmax(rng):
    r, k = rng.integers(1, 5), size(rng, 4097, 40000)
    return edgy(rng, r, k, nan=flag(rng)) * F32(rng.choice([1, 1e-41])), junk(r)


def levels_and_zeros(rng, bits, count):
    low = -(2 ** (bits - 1)) * flag(rng)
    high = low + 2**bits - 1
    return low, high, rng.integers(low, high + 1, count).astype(F32) if rng.random() < 0.3 else None


@case
def round_to_levels(rng):
    steps, as_codes = int(rng.integers(1, 4)), flag(rng)
    shape = steps * int(rng.choice([1, 3])), size(rng, 300, 17000)
    bits = int(rng.choice([2, 4, 8] if as_codes else [2, 8, 24]))
    low, high, zero = levels_and_zeros(rng, bits, steps)
    x = np.where(rng.random(shape) < 0.5, rng.integers(-64, 65, shape) / 8, edgy(rng, *shape)).astype(F32)
    x *= F32(rng.choice([1, 2 ** (bits - 3)]))
    if flag(rng):
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf, 3e38], 2)
    mode = int(rng.choice([0, formats.STOCHASTIC, rng.integers(8), rng.integers(8)]))
    levels = rounding.Levels(low, high, mode, rng.random() < 0.25, float(rng.choice([1, 1, 3])))
    step, key = rng.choice([0, 0.25, 0.25, 0.3, 1], steps).astype(F32), int(rng.integers(2**64, dtype="u8"))
    outputs = (None, junk(*shape, dtype=np.uint8)) if as_codes else (junk(*shape), None)
    return x, step, zero, levels, key, *outputs, junk(shape[0])


@case
def round_product(rng):
    count, rows, c = int(rng.choice([1, 3, 40])), int(rng.choice([1, 7])), size(rng, 1500) or 1
    x, key = edgy(rng, count * rows, c, nan=rng.random() < 0.1), int(rng.integers(2**64, dtype="u8"))
    factors = (
        normal(rng, count),
        normal(rng, c if flag(rng) else 1),
        abs(x).max(axis=0) if flag(rng) else None,
    )
    return x, *factors, int(rng.choice([1, 7, 127])), flag(rng), key, junk(*x.shape, dtype=np.uint8), junk(1)


@case
def levels_gradient(rng):
    r, k = rng.integers(1, 5), size(rng, 4096, 4097, 9000)
    low, high, zero = levels_and_zeros(rng, int(rng.choice([2, 4])), r)
    x, step = (2 * normal(rng, r, k)).round(1), rng.choice([0.1, 0.5, 1], r).astype(F32)
    x[0, 0] = rng.choice([0, 3e38, -3e38])
    return x, normal(rng, r, k), step, zero, low, high, junk(r, k), junk(r, -(-k // 4096))


def cell_shapes(rng):
    cell, b, h = int(rng.integers(4)), size(rng), size(rng)
    return cell, (b, h), (b, (4, 3, 1, 1)[cell] * h)


@case
def cell_forward(rng):
    cell, state, gates = cell_shapes(rng)
    a, k = (edgy(rng, *gates) * F32(rng.choice([0.01, 1, 3])) for _ in range(2))
    a.flat[0] = rng.choice([200, -200])
    biases = normal(rng, 2, gates[1]) if flag(rng) else (None, None)
    return cell, a, any_strides(rng, k), *biases, normal(rng, *state), junk(*state), junk(*state)


@case
def cell_backward(rng):
    cell, state, gates = cell_shapes(rng)
    previous, memory, gy, gh, carry = edgy(rng, 5, *state).round(1)
    inputs = rng.random(gates, F32), previous, memory, gy, any_strides(rng, gh), carry
    return cell, *inputs, junk(*gates), junk(*gates) if cell == 1 else None


@case
def binarize(rng):
    shape = size(rng), int(rng.choice([1, 3, 33])), int(rng.choice([1, 1, 5, 70]))
    c = shape[1]
    return edgy(rng, *shape, nan=True), edgy(rng, c), flag(rng), normal(rng, c), normal(rng, c), junk(*shape)


@case
def abs_sums(rng):
    r, k = rng.integers(1, 5), size(rng, 4096, 4097, 9000)
    return normal(rng, r, k), junk(r, -(-k // 4096))


@case
def surrogate(rng):
    r, c, kind = size(rng, 150), size(rng, 2100), int(rng.integers(7))
    settings = kind, float(rng.choice([1, 4])) if kind > 3 else 1.0, float(rng.choice([1, 0.5]))
    threshold, sums = (edgy(rng, c), junk(1, c, dtype="f8")) if flag(rng) else (None, None)
    return 2 * edgy(rng, r, c) ** 3, normal(rng, r, c), threshold, *settings, junk(r, c), sums


@case
def threshold_gradient(rng):
    shape = size(rng), int(rng.choice([1, 3, 33])), int(rng.choice([1, 1, 5, 70]))
    x, g, c = edgy(rng, *shape), normal(rng, *shape), shape[1]
    return x, g, edgy(rng, c), np.array([1.5], F32), junk(*shape), junk(2, c, dtype="f8")


@case
def self_gate(rng):
    n = size(rng, 5000)
    x = edgy(rng, n) * F32(rng.choice([0.1, 1, 4]))
    x[0] = rng.choice([-3e38, -np.inf, -90, 12])
    return int(rng.integers(3)), x, normal(rng, n) if flag(rng) else None, junk(n)


@case
def rotate_pairs(rng):
    sets, heads, tokens, pairs = (int(n) for n in rng.integers(1, [3, 4, 9, 40]))
    x, tables = normal(rng, sets, heads, tokens, 2 * pairs), normal(rng, 2, sets, tokens, pairs)
    return x, *tables, flag(rng), junk(*x.shape)


@case
def softmax(rng):
    x, logarithm = normal(rng, size(rng), size(rng, 1500)) * F32(rng.choice([1, 40])) - 50, flag(rng)
    x[0, 1:] = -1e4 if logarithm else -np.inf
    return x, logarithm, junk(*x.shape)


@case
def softmax_gradient(rng):
    x, logarithm, y = softmax(rng)
    reference.softmax(x, logarithm, y)
    return y, normal(rng, *x.shape) / F32(x.shape[1] ** 0.5), logarithm, junk(*x.shape)


@case
def normalize_rows(rng):
    r, k = size(rng, 700), size(rng, 300) or 1
    beta = normal(rng, k) if flag(rng) else None
    return normal(rng, r, k) + 1, normal(rng, k), beta, 0.1, junk(r, k), junk(r, 2)


@case
def normalize_rows_gradient(rng):
    x, gamma, beta, _, y, statistics = arguments = normalize_rows(rng)
    reference.normalize_rows(*arguments)
    sums = junk(2, len(gamma), dtype="f8")
    return x, normal(rng, *x.shape), gamma, statistics, beta is not None, junk(*y.shape), sums


@case
def attend(rng):
    (a, h), (t, d, e), s = rng.integers(1, 3, 2), (size(rng) for _ in range(3)), size(rng, 300)
    q, k, v = (any_strides(rng, normal(rng, a, h, *shape)) for shape in ((t, d or 1), (s, d or 1), (s, e)))
    shapes = ([n if flag(rng) else 1 for n in (a, h, t, s)] for _ in range(2))
    allowed, bias = (any_strides(rng, normal(rng, *shape)) for shape in shapes)
    masks = np.uint8(allowed > -0.5), np.where(bias > -1, bias, -np.inf)
    masks = (mask if flag(rng) else None for mask in masks)
    return q, k, v, flag(rng), *masks, junk(a, t, h, e).swapaxes(1, 2)


@case
def attend_gradient(rng):
    *inputs, bias, out = attend(rng)
    gbias = normal(rng, *bias.shape) if bias is not None and flag(rng) else None
    g = any_strides(rng, normal(rng, *out.shape))
    return *inputs, bias, g, *(junk(*x.shape) for x in inputs[:3]), gbias


def near_ties(rng, r, c, span):
    """An epilogue that only shifts, scales and rounds, on values that end within a few last bits of a tie."""
    kinds = np.int32(
        [stages.MULTIPLY, stages.ADD, stages.MULTIPLY, stages.ADD, stages.DIVIDE, stages.TO_CODES]
    )
    terms = normal(rng, 6, c) * F32([[0.01], [rng.choice([1, 20])], [1], [1], [0], [0]])
    terms[4] = rng.uniform(0.02, 1)
    scale, shift, slope, beta, step, _ = terms.astype(np.float64)
    ties = rng.integers(span[0] - 9, span[1] + 9, (r, c)) + 0.5
    x = (((ties * step - beta) / slope - shift) / scale).astype(F32)
    # Most are made plain, or each would send its neighbours the slow way too.
    x = np.where(
        rng.random((r, c)) < 0.03, x * (1 + 3e-7 * normal(rng, r, c)), x + 0.3 * step / slope / scale
    )
    x = x.astype(F32)
    if flag(rng):  # a zero point after the rounding, which need not be whole
        kinds = np.insert(kinds, 5, [stages.NEAREST, stages.ADD])
        terms = np.insert(terms, 5, F32([[stages.SHIFTER], [rng.choice([3, -5, 2.25])]]), axis=0)
    x[rng.integers(r), :4] = 3e38 * np.sign(slope[0] * scale[0]), -1e12, 1e12, rng.choice([0, np.nan])
    terms[2, -1] *= flag(rng)
    return x, kinds, terms, None, None, None, junk(r, c, dtype=np.uint8), span, junk(1)


@case
def epilogue(rng):
    r, c = size(rng), size(rng, 48, 96)
    span = [(0, 255), (-128, 127), (3, 100), (-7, -2)][rng.integers(4)]
    if rng.random() < 0.4:
        return near_ties(rng, r + 16, 8 * int(rng.integers(1, 20)), span)
    x = edgy(rng, r, c, nan=rng.random() < 0.2)
    kinds = rng.integers(stages.TO_CODES, size=rng.integers(8))
    terms = np.where(kinds[:, None] == stages.NEAREST, F32(stages.SHIFTER), normal(rng, len(kinds), c))
    if flag(rng):
        kinds = np.r_[kinds, stages.MULTIPLY, stages.TO_CODES]
        terms = np.r_[terms, np.full((2, c), rng.choice([1, 3, 200]), F32)]
    other = edgy(rng, r, c) if {stages.ADD_OTHER, stages.MULTIPLY_OTHER} & set(kinds) else None
    sinks = junk(r, c), junk(r, word_count(c), dtype=U32), junk(r, c, dtype=np.uint8)
    sinks = (sink if kind in kinds else None for kind, sink in enumerate(sinks, stages.TO_FLOATS))
    return x, kinds.astype(np.int32), terms, other, *sinks, span, junk(1)


@case
def max_pool_codes(rng):
    w, b, c = window(rng), rng.integers(1, 3), size(rng)
    out = junk(b, w.out_pixels, c + 3, dtype=np.uint8)[..., 1:-2]
    return inset(rng, codes(rng, (0, 255), b, *w.size, c)), flag(rng), w.axes, out


def fields(rng):
    """Narrow weights: their fields, those packed, and their format."""
    bits, k = int(rng.choice([1, 2, 4, 8])), size(rng, 300, 4700)
    u = codes(rng, (0, 2**bits - 1), size(rng), k)
    gain, low = (1, -128) if bits == 8 else (int(rng.integers(1, 3)), int(rng.integers(-8, 1)))
    return u, packed_codes.pack_fields(u, bits), (bits, gain, low)


@case
def widen_codes(rng):
    u, packed, form = fields(rng)
    blocks = 1 if (k := u.shape[1]) <= 4608 else -(-k // 1024)
    return packed, form, k, junk(1, len(packed), 16 * (blocks + -(-k // 4)), dtype=U32)


def group_scales(rng, n, k):
    """A group's size, and its float16 scales in strips, some of them subnormal; or no groups."""
    if flag(rng):
        return 0, None
    group = int(rng.choice([32, 64, 128]))
    scales = normal(rng, n, -(-k // group)) * rng.choice([1, 1e-6])
    return group, packed_codes.in_strips(scales.astype(np.float16).view(np.uint16))


@case
def dot_packed(rng):
    (u, packed, form), span, m = fields(rng), SPANS[rng.integers(len(SPANS))], size(rng, 1, 1, 4, 5, 11)
    zero, sums = int(rng.integers(span[0], span[1] + 1)), u.sum(axis=1, dtype=np.int32)
    group, scales = group_scales(rng, *u.shape)
    of_a = None
    if group:
        span, zero, sums, form = (-128, 127), 0, None, (form[0], 1, form[2])
        of_a = normal(rng, m, scales.shape[1]) * F32(rng.choice([1, 1, 1e36])) if flag(rng) else None
        scales = scales if of_a is None or flag(rng) else None
    a, factors = codes(rng, span, m, u.shape[1]), (normal(rng, m if flag(rng) else 1), normal(rng, len(u)))
    return a, span, zero, packed, form, sums, group, scales, of_a, *factors, junk(m, len(u))


@case
def look_up_packed(rng):
    u, packed, form = fields(rng)
    ids = rng.integers(len(u), size=size(rng))
    return ids, packed, form, *group_scales(rng, *u.shape), normal(rng, len(u)), junk(len(ids), u.shape[1])


@case
def look_up_rows(rng):
    table = normal(rng, size(rng), size(rng))
    ids = rng.integers(len(table), size=size(rng))
    return ids, table, junk(len(ids), table.shape[1])


@case
def rotary_angles(rng):
    tokens, pairs = size(rng), size(rng)
    return rng.integers(10**6, size=tokens), rng.random(pairs), junk(tokens, pairs), junk(tokens, pairs)


@case
def attend_to_cache(rng):
    a, h, t = int(rng.integers(1, 4)), int(rng.integers(1, 7)), 1 if flag(rng) else size(rng) or 1
    d, e, start = size(rng, 8, 12, 64, 64, 80) or 1, size(rng, 64), size(rng, 0, 300)
    new = normal(rng, a, h, t, d), any_strides(rng, normal(rng, a, t, d)), normal(rng, a, t, e)
    caches = normal(rng, a, start + t + 2, d), normal(rng, a, start + t + 2, e)
    return *new, start + np.arange(t), *caches, junk(a, h, t, e)


def prepared(backend, name, arguments):
    """Give the second operand of a product the backend's own layout."""
    if name == "dot_bits":
        arguments[1] = backend.arrange(arguments[1])
    if name == "dot_codes":
        arguments[5] = backend.arrange_codes(arguments[5], arguments[6], arguments[10])
    return arguments


def run(backend, name, seed, move=lambda array: array):
    """Call a kernel on the arguments of `seed`, each array passed through `move`; return the arrays."""
    made = KERNEL_CASES[name](np.random.default_rng(seed))
    arguments = [move(value) if isinstance(value, np.ndarray) else value for value in made]
    arrays = [value for value, origin in zip(arguments, made) if isinstance(origin, np.ndarray)]
    getattr(backend, name)(*prepared(backend, name, arguments))
    return arrays


def assert_matches_reference(name, seed, arrays):
    for got, expected in zip(arrays, run(reference, name, seed), strict=True):
        if name in TOLERANCE and got.dtype.kind == "f":
            slack = TOLERANCE[name] * max(1, abs(expected[~np.isinf(expected)]).max(initial=0))
            np.testing.assert_allclose(got, expected, rtol=0, atol=slack, err_msg=f"seed {seed}")
        else:
            np.testing.assert_array_equal(got, expected, err_msg=f"seed {seed}")
