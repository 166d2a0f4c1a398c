// How integer codes are laid out for multiplying. Four codes that follow each other along K share a word, a quad.
// A strip holds 16 rows, as [quad][row].

constexpr Index STRIP_ROWS = 16;

struct CodeSpan {
    int low, high;

    explicit CodeSpan(const SpanFields& fields) : low(std::get<0>(fields)), high(std::get<1>(fields)) {
        require(-128 <= low && low <= 0 && 0 <= high && high <= (low ? 127 : 255),
                "a span must hold 0, and fit int8 or uint8");
    }

    // What must be taken off the codes to make them signed bytes.
    int signing_shift() const { return high > 127 ? 128 : 0; }
    int signed_peak() const { return high > 127 ? 128 : std::max({-low, high, 1}); }
};

// A place in packed codes. `step` leads to the next quad, and `across` to the next row of a or strip of b.
struct Quads {
    const Word* at;
    Index step, across;

    ALWAYS_INLINE void next() { at += step; }
    ALWAYS_INLINE Quads moved(Index words) const { return {at + words, step, across}; }
    ALWAYS_INLINE Words repeated(int row) const { return Words{} + at[row * across]; }
    ALWAYS_INLINE Words vector(int v) const {
        return load<Words>(at + v * LANES / STRIP_ROWS * across + v * LANES % STRIP_ROWS);
    }
};

ALWAYS_INLINE Shorts even_bytes(Words v) { return Shorts(Halves(v) << 8) >> 8; }
ALWAYS_INLINE Shorts odd_bytes(Words v) { return Shorts(v) >> 8; }
ALWAYS_INLINE Ints neighbour_sums(Shorts v) { return (Ints(Words(v) << 16) >> 16) + (Ints(v) >> 16); }

// Whole vectors are copied, so up to one is written past the end, and read there if that is before `limit`.
ALWAYS_INLINE void copy_codes(std::uint8_t* to, const std::uint8_t* from, Index count, int shift, const std::uint8_t* limit) {
    const auto less = std::uint8_t(shift);
    Index i = 0;
    for (; i < count && limit - (from + i) >= 4 * LANES; i += 4 * LANES) store(to + i, load<Bytes>(from + i) - less);
    if (__builtin_expect(i < count, 0))
        _Pragma("GCC unroll 1") for (; i < count; i++) to[i] = from[i] - less;
}

// A matrix of codes minus `shift`, with a line of taps x channels for each window of some images.
struct CodeLines {
    CodesIn<4> images;
    Window window;
    int shift, fill;  // the padding reads the code `fill`
    const std::uint8_t* limit;

    CodeLines(CodesIn<4> images, const Window& window, int shift, int fill)
        : images(images), window(window), shift(shift), fill(fill), limit(images.data + 1) {
        for (int axis = 0; axis < 4; axis++) limit += std::max<Index>(0, (images.shape[axis] - 1) * images.stride[axis]);
    }

    // A plain matrix.
    CodeLines(const std::uint8_t* data, Index lines, Index length, Index stride, int shift)
        : CodeLines({data, {1, 1, lines, length}, {0, 0, stride, 1}},
                    Window({{1, 1, 1, 0, 1, 1, 1}, {std::max<Index>(lines, 1), 1, 1, 0, 1, std::max<Index>(lines, 1), 1}}),
                    shift, 0) {}

    // Copy the elements `part` of some lines, `pitch` bytes apart. Each is followed by zeros, then by a vector of litter.
    __attribute__((noinline)) void copy(Span lines, Span part, std::uint8_t* to, Index pitch) const {
        const Axis v = window.v, h = window.h;
        const Index C = images.shape[3], length = h.ksize * C, hop = images.stride[2], less = shift;
        const std::uint8_t* const end = limit;
        // In these windows, each row of the kernel reads one run of memory.
        const bool runs = h.ksize == 1 || (hop == C && h.dilate == 1);
        const Span whole = runs ? within(-h.pad, h.stride, h.count, h.size - h.ksize + 1) : Span{0, 0};
        Index image = lines.begin / window.count, row = lines.begin % window.count / h.count, left = lines.begin % h.count;
        for (Index n = lines.begin, count; n < lines.end; n += count, to += count * pitch, left = 0) {
            count = std::min(h.count - left, lines.end - n);
            for (Index u = part.begin / length; u * length < part.end; u++) {
                const Index first = std::max<Index>(part.begin - u * length, 0), last = std::min(part.end - u * length, length);
                const Index y = place(v, row, u), first_tap = first / C;
                const std::uint8_t* pixels = images.at(image, std::max<Index>(y, 0));
                std::uint8_t* target = to + (u * length + first - part.begin);
                for (Index column = left; column < left + count; column++, target += pitch) {
                    if (y >= 0 && whole.begin <= column && column < whole.end) {
                        copy_codes(target, pixels + (column * h.stride - h.pad) * hop + first, last - first, less, end);
                        continue;
                    }
                    for (Index t = first_tap, at = first; at < last; at = ++t * C) {
                        const Index x = y < 0 ? -1 : place(h, column, t), size = std::min((t + 1) * C, last) - at;
                        if (x >= 0) copy_codes(target + (at - first), pixels + x * hop + (at - t * C), size, less, end);
                        for (Index i = 0; x < 0 && i < size; i += 4 * LANES)
                            store(target + (at - first) + i, Bytes{} + std::uint8_t(fill - less));
                    }
                }
            }
            for (Index i = 0; i < count; i++) store(to + i * pitch + (part.end - part.begin), Word(0));
            if (++row == v.count) row = 0, image++;
        }
    }

    // Write strips, `across` words apart, in which the elements `rows` of a line are the rows, and `lines` run along K.
    void interleave(Span lines, Span rows, Word* to, Index across) const {
        constexpr Index GROUP = 32, WIDTH = 256, PITCH = WIDTH + 64;
        alignas(64) std::uint8_t group[GROUP][PITCH];
        for (Index k = lines.begin; k < lines.end; k += GROUP)
            for (Index top = rows.begin; top < rows.end; top += WIDTH) {
                const Index count = std::min(GROUP, lines.end - k), width = std::min(WIDTH, rows.end - top);
                copy({k, k + count}, {top, top + width}, group[0], PITCH);
                for (Index i = count; i % 4; i++) std::memset(group[i], 0, PITCH);
                for (Index i = 0; width % STRIP_ROWS && i < count; i++) std::memset(group[i] + width, 0, STRIP_ROWS);
                Word* strip = to + (top - rows.begin) / STRIP_ROWS * across + (k - lines.begin) / 4 * STRIP_ROWS;
                for (Index r = 0; r < width; r += STRIP_ROWS, strip += across)
                    for (Index i = 0; i < count; i += 4)
                        UNROLL for (Index c = 0; c < STRIP_ROWS; c += LANES) {
                            Words quads = {};
                            UNROLL for (int j = 0; j < 4; j++) quads |= widened(group[i + j] + r + c) << 8 * j;
                            store(strip + i / 4 * STRIP_ROWS + c, quads);
                        }
            }
    }
};

inline void widen_bits(WordsIn<2> words, bool is_signed, CodesOut<2> out) {
    const Index R = out.shape[0], K = out.shape[1];
    expect("words", words, {R, word_count(K)});
    expect("out", out, {R, K});
    typedef Word Eight __attribute__((vector_size(32)));
    parallel_runs(R, 0.1 * out.size(), [=](Index begin, Index end) {
        const Word* bits = words.data + begin * word_count(K);
        const Word clear = is_signed ? ~Word(0) : 0;
        for (std::uint8_t *to = out.data + begin * K, *last = out.data + end * K; to < last; to += K)
            for (Index k = 0; k < K; k += 32) {
                // The product sends each of four bits to a byte of its own.
                const Eight ones = ((Eight{} + *bits++) >> Eight{0, 4, 8, 12, 16, 20, 24, 28} & 15) * 0x00204081 & 0x01010101;
                const Eight codes = (clear & ~((ones << 8) - ones)) | ones;
                if (last - (to + k) >= 32) std::memcpy(to + k, &codes, 32);  // the next row overwrites any excess
                else std::memcpy(to + k, &codes, last - (to + k));
            }
    });
}
