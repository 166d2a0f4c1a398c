// Weights of 1, 2 or 4 bits that stay packed. A line of their strips holds several quads of code_layout.h, each as one
// field of every byte. reference/packed_codes.py defines that.

struct PackedCodes {
    WordsIn<3> lines;
    int bits, gain, low;
    Index fields, strips, count;  // of a byte; and the lines of a strip

    PackedCodes(WordsIn<3> lines, const FieldFormat& format, Index K) : lines(lines), strips(lines.shape[0]) {
        std::tie(bits, gain, low) = format;
        require((bits == 1 || bits == 2 || bits == 4) && (gain == 1 || gain == 2) && -16 <= low && low <= 0,
                "the fields must have 1, 2 or 4 bits, a gain of 1 or 2, and a low from -16 to 0");
        require(0 <= K && K <= 1 << 18, "there must be at most 2^18 terms");
        fields = 8 / bits, count = ceil_div(K, 4 * fields);
        expect("packed", lines, {strips, count, STRIP_ROWS});
    }

    static ALWAYS_INLINE Words field(Words line, int bits, int j) { return line >> bits * j & 0x01010101u * ((1 << bits) - 1); }
};

// Write the sums and the quads of a block of so many terms.
template <int BITS>
void widen_block(const Word* lines, Index terms, int gain, int low, Word* block) {
    constexpr int FIELDS = 8 / BITS;
    const Words doubled = Words{} - Word(gain - 1);
    for (Index c = 0; c < STRIP_ROWS; c += LANES) {
        const Word* from = lines + c;
        Word* to = block + c;
        Ints sums = {};
        for (Index left = ceil_div(terms, 4); left > 0; left -= FIELDS, from += STRIP_ROWS) {
            const Words line = load<Words>(from);
            Words of_line = {};
            prefetch(from, 16 * STRIP_ROWS);
            UNROLL for (int j = 0; j < FIELDS; j++) {
                const Words quad = PackedCodes::field(line, BITS, j);
                if (j < left) store(to += STRIP_ROWS, Bytes(quad + (quad & doubled)) + std::uint8_t(low));
                of_line += quad;
            }
            of_line += of_line >> 16;
            sums += Ints((of_line + (of_line >> 8)) & 255);
        }
        store(block + c, sums * gain + low * int(terms));
    }
}

inline void widen_codes(WordsIn<3> packed, FieldFormat format, Index K, WordsOut<3> out) {
    const PackedCodes b(packed, format, K);
    const CodeBlocks blocks(K, {});
    expect("out", out, {1, b.strips, blocks.lines * STRIP_ROWS});
    parallel_runs(b.strips, 0.15 * out.size(), [&](Index begin, Index end) {
        const auto widen = b.bits == 1 ? widen_block<1> : b.bits == 2 ? widen_block<2> : widen_block<4>;
        for (Index strip = begin; strip < end; strip++)
            for (Index j = 0; j < blocks.count; j++)  // a block starts with a line, since 32 divides its length
                widen(packed.at(strip, blocks.quad(j) / b.fields), blocks.edge(j + 1) - blocks.edge(j), b.gain, b.low,
                      out.at(0, strip, blocks.line(j) * STRIP_ROWS));
    });
}

// The sums of R rows of quads, `pitch` apart, with the fields of V vectors of columns.
template <int BITS, int R, int V>
__attribute__((noinline)) void sum_fields(const Word* a, Index pitch, StripQuads b, Index lines, std::int32_t* out) {
    constexpr int FIELDS = 8 / BITS, CHAINS = R > 1 ? 1 : 2;  // a lone row would wait for its own sums
    Ints sums[R][V][CHAINS] = {};
    for (; lines > 0; lines--, a += FIELDS, b.next()) {
        Words line[V];
        UNROLL for (int v = 0; v < V; v++) {
            line[v] = b.vector(v);
            if (v * LANES % STRIP_ROWS == 0) prefetch(b.at, v * LANES / STRIP_ROWS * b.across + 16 * STRIP_ROWS);
        }
#ifdef QUAD_PRODUCTS
        UNROLL for (int j = 0; j < FIELDS; j++)
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) {
                    Ints sum = add_quads(sums[r][v][j % CHAINS], Words{} + a[r * pitch + j], PackedCodes::field(line[v], BITS, j));
                    PIN(sum);
                    sums[r][v][j % CHAINS] = sum;
                }
#else
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) {
                Shorts pairs = {};
                UNROLL for (int j = 0; j < FIELDS; j++)
                    pairs += byte_pairs(Words{} + a[r * pitch + j], PackedCodes::field(line[v], BITS, j));
                sums[r][v][0] += short_pairs(pairs, Shorts{} + 1);
            }
#endif
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++)
            store(out + (r * V + v) * LANES, CHAINS > 1 ? sums[r][v][0] + sums[r][v][CHAINS - 1] : sums[r][v][0]);
}

// The fields are widened in registers. That suits rows so few that reading the weights takes much of their time.
inline void dot_packed(CodesIn<2> a, SpanFields a_span, int a_zero, WordsIn<3> packed, FieldFormat format,
                       View<const std::int32_t, 1> field_sums, In<1> a_factor, In<1> b_factor, Out<2> out) {
    constexpr int ROWS = 4, WIDE = LANES / 4, ONE = STRIP_ROWS / LANES;  // a tile's rows and strips; a strip's vectors
    const Index M = a.shape[0], K = a.shape[1], N = out.shape[1];
    const PackedCodes b(packed, format, K);
    const CodeSpan span(a_span);
    expect("a", a, a.shape);
    require(span.low <= a_zero && a_zero <= span.high, "a_zero must be within the span");
    expect("packed", packed, {ceil_div(N, STRIP_ROWS), b.count, STRIP_ROWS});
    expect("field_sums", field_sums, {N});
    a_factor = broadcast("a_factor", a_factor, {M});
    expect("b_factor", b_factor, {N});
    expect("out", out, {M, N});
    const int shift = Multiplier(span, 1).shift;
    const Index pitch = round_up(b.count * b.fields, 32) + 16;  // no multiple of a page, which would crowd a few cache sets
    const auto tile = [&](auto rows, bool wide) {
        constexpr int R = decltype(rows)::value;
        if (wide) return b.bits == 1 ? sum_fields<1, R, 4> : b.bits == 2 ? sum_fields<2, R, 4> : sum_fields<4, R, 4>;
        return b.bits == 1 ? sum_fields<1, R, ONE> : b.bits == 2 ? sum_fields<2, R, ONE> : sum_fields<4, R, ONE>;
    };
    parallel_runs(ceil_div(b.strips, WIDE), double(M) * N * K / (4 * LANES), [&](Index begin, Index end) {
        Word* const quads = static_cast<Word*>(scratch(M * (pitch + 1) * sizeof(Word)));
        Word* const row_sums = quads + M * pitch;
        for (Index m = 0; m < M; m++) {
            const std::uint8_t *__restrict from = a.at(m), less = shift, low = span.low;
            auto* __restrict to = reinterpret_cast<std::uint8_t*>(quads + m * pitch);
            Word sum = 0;
            for (Index k = 0, count = K; k < count; k++) to[k] = from[k] - less, sum += std::uint8_t(from[k] - low);
            std::fill(to + K, to + 4 * pitch, 0);
            row_sums[m] = sum + Word(K) * (span.low - a_zero);
        }
        for (Index strip = begin * WIDE, last = std::min(b.strips, end * WIDE), strips; strip < last; strip += strips) {
            strips = strip + WIDE <= last ? WIDE : 1;
            const Index left = strip * STRIP_ROWS, width = strips * STRIP_ROWS;
            for (Index top = 0, rows; top < M; top += rows) {
                rows = top + ROWS <= M ? ROWS : 1;
                std::int32_t sums[ROWS * WIDE * STRIP_ROWS];
                const auto sum = rows > 1 ? tile(std::integral_constant<int, ROWS>{}, strips == WIDE)
                                          : tile(std::integral_constant<int, 1>{}, strips == WIDE);
                sum(quads + top * pitch, pitch, {packed.at(strip), STRIP_ROWS, b.count * STRIP_ROWS}, b.count, sums);
                for (Index m = top; m < top + rows; m++)
                    for (Index c = 0, n = N - left; c < width && n > 0; c += LANES, n -= LANES) {
                        const Words lacking = load_first<Words>(field_sums.data + left + c, n) * Word(shift - a_zero);
                        const Words fields = load<Words>(sums + (m - top) * width + c) + lacking;
                        const Floats y = __builtin_convertvector(Ints(fields * Word(b.gain) + row_sums[m] * Word(b.low)), Floats);
                        store_first(out.at(m, left + c), times_both(y, *a_factor.at(m), load_first(b_factor.data + left + c, n)), n);
                    }
            }
        }
    });
}
