// Weights of 1, 2, 4 or 8 bits that stay packed. A line of their strips holds several quads of code_layout.h, each as one
// field of every byte. reference/packed_codes.py defines that.

constexpr Index UNIT_TERMS = 32, UNIT_QUADS = UNIT_TERMS / 4;  // a strip is a whole number of units, each of `bits` lines

struct PackedCodes {
    WordsIn<3> lines;
    int bits, gain, low;
    Index fields, strips, units;  // of a byte; and the units of a strip

    PackedCodes(WordsIn<3> lines, const FieldFormat& format, Index K) : lines(lines), strips(lines.shape[0]) {
        std::tie(bits, gain, low) = format;
        require((bits == 1 || bits == 2 || bits == 4 || bits == 8) && (gain == 1 || gain == 2) && -128 <= low && low <= 0,
                "the fields must have 1, 2, 4 or 8 bits, a gain of 1 or 2, and a low from -128 to 0");
        require(0 <= K && K <= 1 << 16, "there must be at most 2^16 terms");
        fields = 8 / bits, units = ceil_div(K, UNIT_TERMS);
        expect("packed", lines, {strips, units * bits, STRIP_ROWS});
    }

    // Check any scales of groups, and return how many units make a group. The other operand may have groups alone.
    Index units_in_group(Index group, const HalfScales& scales, bool other_has_groups = false) const {
        if (!scales && !other_has_groups) return std::max<Index>(units, 1);
        require(group > 0 && group % UNIT_TERMS == 0 && group <= 4096, "a group must be a multiple of 32, up to 4096");
        expect("scales", scales, {strips, ceil_div(units, group / UNIT_TERMS), STRIP_ROWS});
        return group / UNIT_TERMS;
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
            const Words pairs = (of_line & 0x00FF00FF) + (of_line >> 8 & 0x00FF00FF);
            sums += Ints((pairs + (pairs >> 16)) & 0xFFFF);
        }
        store(block + c, sums * gain + low * int(terms));
    }
}

inline void widen_codes(WordsIn<3> packed, FieldFormat format, Index K, WordsOut<3> out) {
    const PackedCodes b(packed, format, K);
    const CodeBlocks blocks(K, {});
    expect("out", out, {1, b.strips, blocks.lines * STRIP_ROWS});
    parallel_runs(b.strips, 0.15 * out.size(), [&](Index begin, Index end) {
        const auto widen = b.bits == 1 ? widen_block<1> : b.bits == 2 ? widen_block<2> : b.bits == 4 ? widen_block<4> : widen_block<8>;
        for (Index strip = begin; strip < end; strip++)
            for (Index j = 0; j < blocks.count; j++)  // a block starts with a line, since 32 divides its length
                widen(packed.at(strip, blocks.quad(j) / b.fields), blocks.edge(j + 1) - blocks.edge(j), b.gain, b.low,
                      out.at(0, strip, blocks.line(j) * STRIP_ROWS));
    });
}

// Finite float16 values. Their bits are moved to a float32's places, and a product mends the exponent.
ALWAYS_INLINE Floats load_halves(const std::uint16_t* halves) {
    typedef std::int16_t Narrow __attribute__((vector_size(2 * LANES)));
    const Words bits = Words(__builtin_convertvector(load<Narrow>(halves), Ints));
    return Floats(bits << 13 & 0x8FFFE000) * 0x1p112f;
}

// Add the products of one unit: R rows of signed quads by the fields of V vectors of columns.
template <int BITS, int R, int V>
ALWAYS_INLINE void add_unit(const Word* a, StripQuads b, Ints (&sums)[R][V]) {
    constexpr int FIELDS = 8 / BITS;
#ifdef QUAD_PRODUCTS
    Ints own[R][V];  // a lone row starts afresh, or it would wait for the last unit's sums
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) own[r][v] = R > 1 ? sums[r][v] : Ints{};
    UNROLL for (int quad = 0; quad < UNIT_QUADS; quad++) {
        Words fields[V];
        UNROLL for (int v = 0; v < V; v++) {
            fields[v] = PackedCodes::field(b.moved(quad / FIELDS * STRIP_ROWS).vector(v), BITS, quad % FIELDS);
            if (SIGNED_QUADS && BITS == 8) fields[v] ^= 0x80808080;
        }
        UNROLL for (int r = 0; r < R; r++) {
            const Words left = Words{} + a[r * UNIT_QUADS + quad];
            UNROLL for (int v = 0; v < V; v++) {
                Ints sum = add_quads(own[r][v], fields[v], left);
                PIN(sum);
                own[r][v] = sum;
            }
        }
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = R > 1 ? own[r][v] : sums[r][v] + own[r][v];
#else
    // 16 bits hold a unit's pairs of products with fields of four bits, so bytes go by halves.
    UNROLL for (int half = 0; half < (BITS == 8 ? 2 : 1); half++) {
        Shorts pairs[R][V] = {};
        UNROLL for (int quad = 0; quad < UNIT_QUADS; quad++) {
            Words fields[V];
            UNROLL for (int v = 0; v < V; v++)
                fields[v] = PackedCodes::field(b.moved(quad / FIELDS * STRIP_ROWS).vector(v), std::min(BITS, 4), quad % FIELDS + half);
            UNROLL for (int r = 0; r < R; r++) {
                const Words left = Words{} + a[r * UNIT_QUADS + quad];
                UNROLL for (int v = 0; v < V; v++) {
                    Shorts sum = pairs[r][v] + byte_pairs(fields[v], left);
                    PIN(sum);
                    pairs[r][v] = sum;
                }
            }
        }
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) sums[r][v] += Ints(Words(short_pairs(pairs[r][v], Shorts{} + 1)) << 4 * half);
    }
#endif
}

// Some rows of a by some strips of b.
struct PackedTile {
    const Word* a;       // [unit][row][quad]
    const Word* groups;  // [group][row][what its sums start from, its scale]
    StripQuads b;
    bool is_grouped;
    const std::uint16_t* scales;  // of b's groups, or null
    Index scales_across, units, units_in_group;
    Index ahead;  // in words: how far beyond what is read b is fetched
};

// Write the tile's R x V vectors: the integer sums, or with groups the float sums of the scaled groups.
template <int BITS, int R, int V>
__attribute__((noinline)) void multiply_packed(const PackedTile& tile, void* out) {
    constexpr int OF_STRIP = STRIP_ROWS / LANES;  // vectors
    auto [a, groups, b, is_grouped, scales, scales_across, units, units_in_group, ahead] = tile;
    float* const totals = static_cast<float*>(out);
    UNROLL for (int i = 0; i < R * V; i++) store(totals + i * LANES, Floats{});
    for (; units > 0; groups += 2 * R) {
        Ints sums[R][V];
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) sums[r][v] = Ints(Words{} + groups[2 * r]);
        for (const Index end = std::max<Index>(units - units_in_group, 0); units > end; units--) {
            UNROLL for (int s = 0; s < V / OF_STRIP; s++)
                UNROLL for (int line = 0; line < BITS; line++) prefetch(b.at, s * b.across + line * STRIP_ROWS + ahead);
            add_unit<BITS>(a, b, sums);
            a += R * UNIT_QUADS, b.at += BITS * STRIP_ROWS;
        }
        if (!is_grouped) {
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) store(totals + (r * V + v) * LANES, sums[r][v]);
            return;
        }
        UNROLL for (int v = 0; v < V; v++) {
            Floats scale = splat(1);
            if (scales) {
                const std::uint16_t* const own = scales + v / OF_STRIP * scales_across + v % OF_STRIP * LANES;
                prefetch(own, V / OF_STRIP * scales_across);
                scale = load_halves(own);
            }
            UNROLL for (int r = 0; r < R; r++) {
                float* const total = totals + (r * V + v) * LANES;
                const Floats sum = __builtin_convertvector(sums[r][v], Floats);
                const float of_a = float_of(groups[2 * r + 1]);
                const bool vast = R == 1 && __builtin_expect(std::abs(of_a) >= VAST, 0);
                store(total, load(total) + (vast ? times_both(sum, of_a, scale) : sum * of_a * scale));
            }
        }
        if (scales) scales += STRIP_ROWS;
    }
}

// One call of dot_packed. The fields are the unsigned side of each product, so a's bytes are made signed.
class PackedProduct {
public:
    // A tile has many rows by a few vectors, or one row by many.
    static constexpr int ROWS = LANES == 16 ? 8 : 4, VECTORS = LANES == 4 ? 4 : 2, LONE_VECTORS = 4;
    static constexpr Index RUN = LONE_VECTORS * LANES / STRIP_ROWS;  // strips, which both kinds of tile divide

    PackedProduct(CodesIn<2> a, CodeSpan span, int a_zero, const PackedCodes& b, MaybeInts<1> field_sums, Index group,
                  HalfScales scales, MaybeIn<2> a_scales, In<1> a_factor, In<1> b_factor, Out<2> out)
        : b(b), field_sums(field_sums), scales(scales), a_factor(a_factor), b_factor(b_factor), out(out), K(a.shape[1]),
          units_in_group(b.units_in_group(group, scales, a_scales.given)), lacking(span.signing_shift() - a_zero),
          is_grouped(scales || a_scales) {
        require(span.low <= a_zero && a_zero <= span.high, "a_zero must be within the span");
        require(!lacking || field_sums, "field_sums must be given, unless a is signed and has no zero");
        require(!is_grouped || (!lacking && b.gain == 1), "with scales, a must be signed and have no zero, and the gain be 1");
        expect("a_scales", a_scales, {M, ceil_div(b.units, units_in_group)});
        const auto is_vast = [](float scale) { return std::abs(scale) >= VAST; };
        if (a_scales && std::any_of(a_scales.data, a_scales.data + a_scales.size(), is_vast)) tall = 0;
        if (tall > M) std::fill_n(quads.get() + (tall - ROWS) * pitch, ROWS * pitch, 0);
        for (Index m = 0; m < M; m++) pack_row(a.at(m), span.signing_shift(), a_scales ? a_scales.at(m) : nullptr, m);
    }

    void run(Span strips) const {
        for (Index strip = strips.begin; strip < strips.end; strip += RUN) {
            const Span part = {strip, std::min(strips.end, strip + RUN)};
            for (Index top = 0; top < tall; top += ROWS) run_tiles<ROWS, VECTORS>(top, part);
            for (Index top = tall; top < M; top++) run_tiles<1, LONE_VECTORS>(top, part);
        }
    }

private:
    const PackedCodes& b;
    const MaybeInts<1> field_sums;
    const HalfScales scales;
    const In<1> a_factor, b_factor;
    const Out<2> out;
    const Index K, units_in_group;
    const int lacking;  // what each signed byte lacks of a - a_zero
    const bool is_grouped;
    const Index M = out.shape[0], N = out.shape[1], height = M % ROWS > 2 ? round_up(M, ROWS) : M;
    Index tall = height - height % ROWS;  // the other rows go one by one
    const Index pitch = b.units * (UNIT_QUADS + 2) + 2;  // the words of a row. A tile has its quads, and then its groups
    const std::unique_ptr<Word[]> quads{new Word[height * pitch]};
    const std::unique_ptr<Word[]> rests{new Word[M]()};  // without groups, what each row's sums lack

    // What a field of 0 stands for in the products.
    int low() const {
#ifdef QUAD_PRODUCTS
        if (SIGNED_QUADS && b.bits == 8) return b.low + 128 * b.gain;
#endif
        return b.low;
    }

    // Where groups have scales, their sums start from low times a's own. Otherwise that is added at the end.
    void pack_row(const std::uint8_t* from, std::uint8_t shift, const float* own_scales, Index m) const {
        typedef std::uint8_t Unit __attribute__((vector_size(UNIT_TERMS)));
        const Index rows = m < tall ? ROWS : 1, r = m % rows, units = b.units, length = K;
        Word* const tile = quads.get() + (m - r) * pitch;
        Word *to = tile + r * UNIT_QUADS, *group = tile + rows * units * UNIT_QUADS + 2 * r;
        for (Index unit = 0; unit < units; group += 2 * rows) {
            Word sum = 0;
            for (const Index end = std::min(units, unit + units_in_group); unit < end; unit++, to += rows * UNIT_QUADS) {
                Unit bytes = Unit{} + shift;
                if (const Index left = length - unit * UNIT_TERMS; left < UNIT_TERMS) std::memcpy(&bytes, from + unit * UNIT_TERMS, left);
                else std::memcpy(&bytes, from + unit * UNIT_TERMS, UNIT_TERMS);
                bytes -= shift;
                std::memcpy(to, &bytes, UNIT_TERMS);
                sum += unit_sum(to);
            }
            group[0] = is_grouped ? sum * Word(low()) : 0;
            group[1] = bits_of(own_scales ? *own_scales++ : 1);
            if (!is_grouped) rests[m] = sum * Word(low()) + Word(lacking) * Word(b.low) * Word(length);
        }
    }

    // Of 32 signed bytes, which are added as four halves of a long word.
    static ALWAYS_INLINE Word unit_sum(const Word* unit) {
        constexpr std::uint64_t ONES = 0x0001000100010001, EVEN = 0xFF * ONES;
        std::uint64_t halves = 0;
        UNROLL for (int i = 0; i < UNIT_QUADS; i += 2) {
            const std::uint64_t bytes = load<std::uint64_t>(unit + i) ^ 0x8080 * ONES;
            halves += (bytes & EVEN) + (bytes >> 8 & EVEN);
        }
        return Word(halves * ONES >> 48) - 128 * UNIT_TERMS;
    }

    template <int R, int V>
    void run_tiles(Index top, Span strips) const {
        constexpr Index WIDTH = V * LANES, STRIPS = WIDTH / STRIP_ROWS;
        const auto multiply = b.bits == 1   ? multiply_packed<1, R, V>
                              : b.bits == 2 ? multiply_packed<2, R, V>
                              : b.bits == 4 ? multiply_packed<4, R, V>
                                            : multiply_packed<8, R, V>;
        const Word* const a = quads.get() + top * pitch;
        const Index length = b.lines.shape[1] * STRIP_ROWS, groups = scales.shape[1];
        for (Index strip = strips.begin, count; strip < strips.end; strip += count) {
            count = strip + STRIPS <= strips.end ? STRIPS : 1;
            const Index apart = count > 1;  // a lone strip fills the whole tile
            const PackedTile tile = {a, a + R * b.units * UNIT_QUADS,
                                     {b.lines.at(strip), STRIP_ROWS, apart * length}, is_grouped,
                                     scales ? scales.at(strip) : nullptr, apart * groups * STRIP_ROWS, b.units,
                                     units_in_group, RUN * length};
            alignas(64) Word sums[R][WIDTH];
            multiply(tile, sums);
            for (Index m = top; m < std::min(M, top + R); m++)
                write_row(sums[m - top], m, {strip * STRIP_ROWS, std::min(N, (strip + count) * STRIP_ROWS)});
        }
    }

    ALWAYS_INLINE void write_row(const Word* sums, Index m, Span columns) const {
        const Word rest = rests[m];
        for (Index c = columns.begin; c < columns.end; c += LANES, sums += LANES) {
            const Index n = columns.end - c;
            Words whole = load<Words>(sums);
            if (lacking) whole += load_first<Words>(field_sums.data + c, n) * Word(lacking);
            if (b.gain == 2) whole += whole;
            const Floats y = is_grouped ? load(sums) : __builtin_convertvector(Ints(whole + rest), Floats);
            store_first(out.at(m, c), times_both(y, *a_factor.at(m), load_first(b_factor.data + c, n)), n);
        }
    }
};

inline void dot_packed(CodesIn<2> a, SpanFields a_span, int a_zero, WordsIn<3> packed, FieldFormat format,
                       MaybeInts<1> field_sums, Index group, HalfScales scales, MaybeIn<2> a_scales, In<1> a_factor,
                       In<1> b_factor, Out<2> out) {
    const Index M = a.shape[0], K = a.shape[1], N = out.shape[1];
    const PackedCodes b(packed, format, K);
    expect("a", a, a.shape);
    expect("packed", packed, {ceil_div(N, STRIP_ROWS), packed.shape[1], STRIP_ROWS});
    expect("field_sums", field_sums, {N});
    expect("b_factor", b_factor, {N});
    expect("out", out, {M, N});
    const PackedProduct product(a, CodeSpan(a_span), a_zero, b, field_sums, group, scales, a_scales,
                                broadcast("a_factor", a_factor, {M}), b_factor, out);
    constexpr Index RUN = PackedProduct::RUN;
    const double multiplying = double(M) * N * K / (8 * LANES), reading = 0.4 * packed.size();
    // One run of strips for each thread, since a long stream from memory is the fastest.
    const Index runs = ceil_div(b.strips, RUN), parts = std::min<Index>(runs, threads_for(multiplying + reading));
    parallel(parts, multiplying + reading, [&](Index i) {
        product.run({runs * i / parts * RUN, std::min(b.strips, runs * (i + 1) / parts * RUN)});
    });
}
