/* The sums of layers. Every size is a constant where these are called, so the compiler specialises them.
 *
 * Bytes are multiplied in pairs, which share a word: bytes 0 and 2 of a quad, and then bytes 1 and 3. An input is
 * made signed first. A weight is an unsigned field, and field j of both halves of a word belongs to pair j. The
 * caller makes good both offsets. */

/* A convolution's or a pooling's view of an image. `depth` channels of a pixel are read. */
typedef struct {
    int32_t height, width, depth, pixel_step, channel_step;
    int32_t rows, columns, stride_y, stride_x, pad_y, pad_x, dilate_y, dilate_x, out_width;
} Window;

KERNEL int is_inside(const Window *w, int32_t row, int32_t place) {
    return (uint32_t)row < (uint32_t)w->height && (uint32_t)place < (uint32_t)w->width;
}

/* Compilers make one instruction of these where the core allows it. */
KERNEL uint32_t load_quad(const uint8_t *bytes) {
    return (uint32_t)bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

KERNEL void store_quad(uint8_t *bytes, uint32_t quad) {
    bytes[0] = (uint8_t)quad;
    bytes[1] = (uint8_t)(quad >> 8);
    bytes[2] = (uint8_t)(quad >> 16);
    bytes[3] = (uint8_t)(quad >> 24);
}

/* Element i of a stream whose elements take 1, 2, 4 or 8 bits, the lowest bits first. */
KERNEL int32_t field(const uint8_t *stream, int32_t i, int32_t bits) {
    return (stream[i / (8 / bits)] >> (i % (8 / bits) * bits)) & ((1 << bits) - 1);
}

/* Bytes 0 and 2 of a quad, each less 128. */
KERNEL uint32_t input_pair(uint32_t quad) {
#ifdef HAS_DSP
    return __uxtab16(0xff80ff80u, quad);
#else
    return (quad & 0x00ff00ffu) - 0x00800080u;
#endif
}

/* Without SMLAD, both products of two pairs meet in the high half of one. They fit there once 8-bit weights are made
 * signed too, and a `lift` keeps both halves positive. */
#ifdef HAS_DSP
#define WEIGHT_CENTRE(bits) 0
#define PAIR_EXCESS 0
#else
#define WEIGHT_CENTRE(bits) ((bits) == 8 ? 128 : 0)
#define PAIR_EXCESS 32767
#endif

typedef struct {
    uint32_t mask, lift;
} Constants;

KERNEL Constants constants_for(int32_t bits) {
    Constants k = {(((uint32_t)1 << bits) - 1) * 0x10001u, (uint32_t)PAIR_EXCESS << 16 | 0x8000u};
    IN_REGISTERS(k.mask, k.lift);
    return k;
}

KERNEL uint32_t weight_pair(uint32_t word, int32_t j, int32_t bits, Constants k) {
    return (word >> j * bits & k.mask) - (uint32_t)WEIGHT_CENTRE(bits) * 0x10001u;
}

/* Adds the low half of each pair times the high half of the other, and PAIR_EXCESS. */
KERNEL uint32_t add_pair(uint32_t sum, uint32_t x, uint32_t w, Constants k) {
#ifdef HAS_DSP
    (void)k;
    return (uint32_t)__smladx((int32_t)x, (int32_t)w, (int32_t)sum);
#else
    return sum + ((x * w + k.lift) >> 16);
#endif
}

/* Writes a quad's two pairs to one of n interleaved columns, and adds its bytes to the total. */
KERNEL uint32_t put_quad(uint32_t *column, int32_t n, uint32_t quad, uint32_t total) {
    const uint32_t even = input_pair(quad), odd = input_pair(quad >> 8);
    column[0] = even;
    column[n] = odd;
#ifdef HAS_DSP
    return __usada8(quad, 0, total);
#else
    return total + ((even + odd + 0x01000100u) * 0x10001u >> 16);
#endif
}

/* Writes window p to one of n columns, as pairs, and returns their total. A pixel's bytes are whole quads. Each is
 * XORed with `flip`, and the padding reads `fill`. */
KERNEL int32_t unfold_quads(const Window *w, const uint8_t *x, uint32_t flip, uint32_t fill, int32_t p, uint32_t *column,
                            int32_t n) {
    const int32_t top = p / w->out_width * w->stride_y - w->pad_y, left = p % w->out_width * w->stride_x - w->pad_x;
    uint32_t total = 0;
    for (int32_t u = 0; u < w->rows; u++) {
        for (int32_t v = 0; v < w->columns; v++) {
            const int32_t row = top + u * w->dilate_y, place = left + v * w->dilate_x;
            if (is_inside(w, row, place)) {
                const uint8_t *pixel = x + (row * w->width + place) * w->pixel_step;
                for (int32_t i = 0; i < w->depth; i += 4, column += 2 * n)
                    total = put_quad(column, n, load_quad(pixel + i) ^ flip * 0x01010101u, total);
            } else {
                for (int32_t i = 0; i < w->depth; i += 4, column += 2 * n)
                    total = put_quad(column, n, fill * 0x01010101u, total);
            }
        }
    }
    return (int32_t)total - 128 * w->rows * w->columns * w->depth;
}

/* The same for any pixels, such as a picture's. The window is first gathered in `bytes`. */
KERNEL int32_t unfold_bytes(const Window *w, const uint8_t *x, uint32_t flip, uint32_t fill, int32_t p, uint8_t *bytes,
                            uint32_t *column, int32_t n) {
    const int32_t top = p / w->out_width * w->stride_y - w->pad_y, left = p % w->out_width * w->stride_x - w->pad_x;
    const int32_t count = w->rows * w->columns * w->depth, quads = (count + 3) / 4;
    uint8_t *next = bytes;
    for (int32_t u = 0; u < w->rows; u++) {
        const int32_t row = top + u * w->dilate_y;
        if (is_inside(w, row, left) && left + (w->columns - 1) * w->dilate_x < w->width) {
            const uint8_t *line = x + (row * w->width + left) * w->pixel_step;
            UNROLL for (int32_t v = 0; v < w->columns; v++, line += w->dilate_x * w->pixel_step) {
                for (int32_t i = 0; i < w->depth; i++) *next++ = line[i * w->channel_step];
            }
            continue;
        }
        for (int32_t v = 0; v < w->columns; v++) {
            const int32_t place = left + v * w->dilate_x, pixel = (row * w->width + place) * w->pixel_step;
            for (int32_t i = 0; i < w->depth; i++)
                *next++ = is_inside(w, row, place) ? x[pixel + i * w->channel_step] : (uint8_t)(fill ^ flip);
        }
    }
    for (int32_t i = count; i < 4 * quads; i++) bytes[i] = (uint8_t)(128 ^ flip);
    uint32_t total = 0;
    for (int32_t i = 0; i < quads; i++, column += 2 * n)
        total = put_quad(column, n, load_quad(bytes + 4 * i) ^ flip * 0x01010101u, total);
    return (int32_t)total - 128 * 4 * quads;
}

/* Adds `count` pairs of n columns, times those of a filter. */
KERNEL void add_pairs(uint32_t *sums, const uint32_t *columns, int32_t n, const uint32_t *weights, int32_t count,
                      int32_t bits, Constants k) {
    UNROLL for (int32_t j = 0; j < count; j++) {
        const uint32_t w = weight_pair(weights[j * bits / 16], j % (16 / bits), bits, k);
        UNROLL for (int32_t i = 0; i < n; i += 2) {
            uint32_t first = columns[n * j + i], second = columns[n * j + i + 1];
            IN_REGISTERS(first, second);
            sums[i] = add_pair(sums[i], first, w, k);
            sums[i + 1] = add_pair(sums[i + 1], second, w, k);
        }
    }
}

/* One filter, with `least` added to each field, times 2 or 4 columns. So a weight is unpacked once for all. */
KERNEL void multiply_windows(const uint32_t *columns, int32_t n, const int32_t *totals, const uint32_t *weights,
                             int32_t least, int32_t pairs, int32_t bits, int32_t *results) {
    const int32_t at_once = bits == 1 ? 16 : 8;
    const Constants k = constants_for(bits);
    uint32_t sums[4] = {0, 0, 0, 0};
    UNROLL for (int32_t i = 0; i < n; i++)
        sums[i] = (uint32_t)((least + WEIGHT_CENTRE(bits)) * totals[i]) - (uint32_t)PAIR_EXCESS * (uint32_t)pairs;
    for (const uint32_t *const end = columns + pairs / at_once * at_once * n; columns != end; columns += at_once * n) {
        add_pairs(sums, columns, n, weights, at_once, bits, k);
        weights += at_once * bits / 16;
    }
    add_pairs(sums, columns, n, weights, pairs % at_once, bits, k);
    UNROLL for (int32_t i = 0; i < n; i++) results[i] = (int32_t)sums[i];
}

/* The sum of `count` bytes, each XORed with `flip` and less 128. */
KERNEL int32_t sum_bytes(const uint8_t *x, uint32_t flip, int32_t count) {
    int32_t total = -128 * count;
    for (int32_t i = 0; i < count; i++) total += (int32_t)(x[i] ^ flip);
    return total;
}

/* Adds `count` bytes times the fields of one word of each of four rows. A word's lowest byte comes first. */
KERNEL void add_words(uint32_t sums[4], const uint8_t *x, uint32_t flip, const uint8_t *words, int32_t count, int32_t bits,
                      Constants k) {
    int32_t j = 0;
#ifdef HAS_DSP
    UNROLL for (; j + 4 <= count; j += 4) {
        const uint32_t quad = load_quad(x + j) ^ flip * 0x01010101u;
        const uint32_t even = input_pair(quad), odd = input_pair(quad >> 8);
        UNROLL for (int32_t i = 0; i < 4; i++) {
            const uint32_t word = load_quad(words + 4 * i);
            sums[i] = add_pair(sums[i], even, weight_pair(word, j / 2, bits, k), k);
            sums[i] = add_pair(sums[i], odd, weight_pair(word, j / 2 + 1, bits, k), k);
        }
    }
#endif
    (void)k;
    UNROLL for (; j < count; j++) {
        const int32_t input = (int32_t)(x[j] ^ flip) - 128, place = (j % 4 < 2 ? 16 / bits : 0) + j / 4 * 2 + j % 2;
        UNROLL for (int32_t i = 0; i < 4; i++) sums[i] += (uint32_t)(input * field(words + 4 * i, place, bits));
    }
}

/* Four rows of a dense layer, whose words are interleaved, times `count` bytes, each less 128. */
KERNEL void multiply_rows(const uint8_t *x, uint32_t flip, const uint8_t *weights, int32_t count, int32_t bits,
                          int32_t results[4]) {
    const int32_t per_word = 32 / bits;
    const Constants k = constants_for(bits);
    uint32_t sums[4] = {0, 0, 0, 0};
    for (const uint8_t *const end = x + count / per_word * per_word; x != end; x += per_word, weights += 16)
        add_words(sums, x, flip, weights, per_word, bits, k);
    add_words(sums, x, flip, weights, count % per_word, bits, k);
    UNROLL for (int32_t i = 0; i < 4; i++) results[i] = (int32_t)sums[i];
}

/* The padded lines of an image that a row of windows covers, and the pixels of each. */
#define LINES(w) (((w)->rows - 1) * (w)->dilate_y + 1)
#define LINE_PIXELS(w) (((w)->out_width - 1) * (w)->stride_x + ((w)->columns - 1) * (w)->dilate_x + 1)

/* Brings `lines` to the next `row` of windows. No line of x is read twice, so the results may overwrite it. */
KERNEL void slide_lines(const Window *w, const uint8_t *x, uint32_t flip, uint32_t fill, int32_t row, uint8_t *lines) {
    const int32_t size = LINE_PIXELS(w) * w->depth, kept = row && LINES(w) > w->stride_y ? LINES(w) - w->stride_y : 0;
    const int32_t step = w->depth % 4 == 0 && w->channel_step == 1 ? 4 : 1;
    for (const uint8_t *const end = lines + kept * size; lines != end; lines += step) {
        if (step == 4) store_quad(lines, load_quad(lines + w->stride_y * size));
        else *lines = lines[w->stride_y * size];
    }
    for (int32_t y = row * w->stride_y - w->pad_y + kept; y < row * w->stride_y - w->pad_y + LINES(w); y++) {
        for (int32_t place = -w->pad_x; place < LINE_PIXELS(w) - w->pad_x; place++, lines += w->depth) {
            const int inside = is_inside(w, y, place);
            const uint8_t *pixel = inside ? x + (y * w->width + place) * w->pixel_step : x;
            for (int32_t i = 0; i < w->depth; i += step) {
                if (step == 4) store_quad(lines + i, inside ? load_quad(pixel + i) ^ flip * 0x01010101u : fill * 0x01010101u);
                else lines[i] = (uint8_t)(inside ? pixel[i * w->channel_step] ^ flip : fill);
            }
        }
    }
}

/* One channel's window within those lines, times its filter. */
KERNEL int32_t depthwise_sum(const Window *w, const uint8_t *corner, const int8_t *filter) {
    int32_t sum = 0;
    UNROLL for (int32_t u = 0; u < w->rows; u++) {
        UNROLL for (int32_t v = 0; v < w->columns; v++)
            sum += (int32_t)corner[(u * w->dilate_y * LINE_PIXELS(w) + v * w->dilate_x) * w->depth] * *filter++;
    }
    return sum;
}

/* The number of bits that are set. */
KERNEL int32_t ones(uint32_t x) {
    x -= (x >> 1) & 0x55555555u;
    x = (x & 0x33333333u) + ((x >> 2) & 0x33333333u);
    return (int32_t)((((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u) >> 24);
}

/* A carry-save adder: adds a and b to `low` in each of 32 places, and returns the carries. */
KERNEL uint32_t carries(uint32_t *low, uint32_t a, uint32_t b) {
    const uint32_t differs = *low ^ a, carried = (*low & a) | (differs & b);
    *low = differs ^ b;
    return carried;
}

/* The same for what two words of a have in common with two of b. */
KERNEL uint32_t common_carries(uint32_t *low, const uint32_t *a, const uint32_t *b) {
    uint32_t a0 = a[0], a1 = a[1], b0 = b[0], b1 = b[1];
    IN_REGISTERS(a0, a1);
    IN_REGISTERS(b0, b1);
    return carries(low, a0 & b0, a1 & b1);
}

/* The number of bits that are set in both rows. The adders leave one word in four to be counted. */
KERNEL int32_t common_ones(const uint32_t *a, const uint32_t *b, int32_t words) {
    uint32_t units = 0, twos = 0;
    int32_t count = 0;
    for (const uint32_t *const end = a + words / 4 * 4; a != end; a += 4, b += 4) {
        const uint32_t first = common_carries(&units, a, b);
        const uint32_t second = common_carries(&units, a + 2, b + 2);
        count += ones(carries(&twos, first, second));
    }
    count = 2 * count + ones(twos);
    if (words % 4 >= 2) count += ones(common_carries(&units, a, b));
    count = 2 * count + ones(units);
    return words % 2 ? count + ones(a[words % 4 - 1] & b[words % 4 - 1]) : count;
}

/* Copies the words of window p, with zeros for the padding. Lists the taps that read that, and returns their number. */
KERNEL int32_t unfold_words(const Window *w, const uint32_t *x, int32_t p, uint32_t *words, uint32_t *padded) {
    const int32_t top = p / w->out_width * w->stride_y - w->pad_y, left = p % w->out_width * w->stride_x - w->pad_x;
    int32_t count = 0;
    for (int32_t u = 0; u < w->rows; u++) {
        for (int32_t v = 0; v < w->columns; v++) {
            const int32_t row = top + u * w->dilate_y, place = left + v * w->dilate_x;
            const int inside = is_inside(w, row, place);
            if (!inside) padded[count++] = (uint32_t)(u * w->columns + v);
            for (int32_t i = 0; i < w->depth; i++) *words++ = inside ? x[(row * w->width + place) * w->depth + i] : 0;
        }
    }
    return count;
}
