// Counts popcount(a & b) by byte look-ups, for CPUs with no wide popcount. dot_bits.h describes the interface.
//
// A vector of B holds one nibble of 4 * LANES columns, a byte each. The matching nibbles of two rows of A select
// one of 256 tables, whose entries hold both rows' counts, one in each half of the byte. So one look-up does
// 32 * LANES multiply-adds, and three can be summed before a half overflows. Those sums go into two byte
// accumulators, one as they are and one shifted down by four bits. The halves spill into each other there, but
// the four counts behind each pair of bytes can be solved for afterwards, as long as each is below 256.

struct PairTables {
    alignas(64) std::uint8_t entries[256][16];
};

constexpr PairTables pair_tables = [] {
    PairTables tables{};
    for (int a = 0; a < 256; a++)
        for (int b = 0; b < 16; b++)
            tables.entries[a][b] = __builtin_popcount(a & b) + 16 * __builtin_popcount(a >> 4 & b);
    return tables;
}();

struct Counter {
    static constexpr int VECTORS = LANES == 16 ? 1 : 2;
    static constexpr int COLUMNS = VECTORS * 4 * LANES, PAIRS = 4 / VECTORS, ROWS = 64;
    // A step is three bytes of a row, or two triples of nibbles, and adds at most 24 to a count.
    static constexpr Index BYTE_STEPS = 255 / 24, HALF_STEPS = 256 * BYTE_STEPS;
    using Line = Bytes[VECTORS];         // one byte, or one nibble, of every column
    using Partial = Halves[VECTORS][2];  // a row's counts: even bytes, odd bytes

    static Index step_count(Index words) { return ceil_div(4 * words, 3); }
    static Index panel_words(Index words) { return 3 * step_count(words) * (COLUMNS / 4); }

    // Byte q of lane l stands for column q * LANES + l, so that widening the counts needs no shuffle. Line j of
    // a word holds its nibbles j and j + 4, which is the order that the constructor's shifts leave A's in.
    static void arrange_word(const Word* column_words, Index k, Index words, Word* panel) {
        for (int v = 0; v < VECTORS; v++)
            UNROLL for (int j = 0; j < 4; j++) {
                Words bytes = {};
                UNROLL for (int q = 0; q < 4; q++) {
                    const Words two = load<Words>(column_words + (4 * v + q) * LANES) >> 4 * j & 0xF000F;
                    bytes |= ((two | two >> 12) & 255) << 8 * q;
                }
                store(panel + (4 * k + j) * (COLUMNS / 4) + v * LANES, bytes);
            }
        if (k == words - 1) std::fill(panel + words * COLUMNS, panel + panel_words(words), 0);
    }

    static ALWAYS_INLINE Bytes nibbles(const Word* lines, int j, int v) {
        const Halves bytes = load<Halves>(lines + (j >> 1) * (COLUMNS / 4) + v * LANES);
        return Bytes((j & 1 ? bytes >> 4 : bytes) & 0x0F0F);
    }

    const Word* a;
    Index rows, words, pairs, steps;
    std::uint16_t* offsets;  // for each pair of rows and each nibble, where its table is

    Counter(const Word* a, Index rows, Index words)
        : a(a), rows(rows), words(words), pairs(ceil_div(rows, 2)), steps(step_count(words)) {
        typedef Word Four __attribute__((vector_size(16)));
        const auto spread = [](Word word) { return (Four{word, word, word, word} >> Four{0, 4, 8, 12}) & 0xF000F; };
        offsets = static_cast<std::uint16_t*>(scratch(pairs * 6 * steps * sizeof *offsets));
        for (Index pair = 0; pair < pairs; pair++) {
            const Word *first = a + 2 * pair * words, *second = 2 * pair + 1 < rows ? first + words : first;
            std::uint16_t* out = offsets + pair * 6 * steps;
            if (words) store(out + 6 * steps - 4, std::uint64_t(0));
            for (Index k = 0; k < words; k++) store(out + 8 * k, spread(first[k]) << 4 | spread(second[k]) << 8);
        }
    }

    Word start_row(Index r, int, Word weight) const { return -weight * count_row(a + r * words, words); }

    template <class Finish>
    ALWAYS_INLINE void count(const Word* panel, const Finish& finish) const {
        Words counts[ROWS][COLUMNS / LANES];
        count_all(panel, counts);
        for (Index r = 0; r < rows; r++) finish(r, counts[r]);
    }

    void count_all(const Word* panel, Words (*counts)[COLUMNS / LANES]) const {
        Partial partial[ROWS];
        Index begin = 0;
        do {
            const Index end = std::min(steps, begin + HALF_STEPS);
            const Index run = ceil_div(end - begin, std::max<Index>(1, ceil_div(end - begin, BYTE_STEPS)));
            sweep<true>(panel, begin, run, partial);
            for (Index at = begin + run; at < end; at += run) sweep<false>(panel, at, std::min(run, end - at), partial);
            for (Index r = 0; r < 2 * pairs; r++)
                UNROLL for (int i = 0; i < 4 * VECTORS; i++) {
                    const Words both = Words(partial[r][i / 4][i % 2]);
                    const Words sum = i % 4 < 2 ? both & 0xFFFF : both >> 16;
                    counts[r][i] = begin ? sum + counts[r][i] : sum;
                }
            begin = end;
        } while (begin < steps);
    }

    // All rows against a piece of the panel. Several pairs share its nibbles, split once into the nearest cache.
    template <bool FIRST>
    __attribute__((noinline)) void sweep(const Word* panel, Index at, Index count, Partial* partial) const {
        const Word* lines = panel + 3 * at * (COLUMNS / 4);
        const std::uint16_t* a = offsets + 6 * at;
        if (pairs == 1)
            return tile<FIRST, 1, 2>(a, count, partial, [=](Index j, int i, int v) {
                return nibbles(lines + (j >> 1) * (COLUMNS / 4), i, v);
            });
        Line split[6 * BYTE_STEPS];
        for (Index j = 0; j < 6 * count; j += 2)
            UNROLL for (int i = 0; i < 2 * VECTORS; i++)
                split[j + i % 2][i / 2] = nibbles(lines + (j >> 1) * (COLUMNS / 4), i % 2, i / 2);
        const auto read = [&](Index j, int i, int v) { return split[j + i][v]; };
        Index pair = 0;
        for (; pair + PAIRS <= pairs; pair += PAIRS)
            tile<FIRST, PAIRS, 1>(a + pair * 6 * steps, count, partial + 2 * pair, read);
        for (; pair < pairs; pair++) tile<FIRST, 1, 1>(a + pair * 6 * steps, count, partial + 2 * pair, read);
    }

    // P pairs of rows, TRIPLES at a time. read(j, i, v) gives nibble j + i of vector v's columns.
    template <bool FIRST, int P, int TRIPLES, class Read>
    ALWAYS_INLINE void tile(const std::uint16_t* a, Index count, Partial* partial, const Read& read) const {
        const auto* tables = reinterpret_cast<const std::uint8_t*>(&pair_tables);
        Bytes plain[P][VECTORS] = {}, shifted[P][VECTORS] = {}, sums[P][VECTORS];
        const Index stride = 6 * steps;
        for (Index j = 0; j < 6 * count; j += 3 * TRIPLES)
            UNROLL for (int i = 0; i < 3 * TRIPLES; i++) {
                Line b;
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    b[v] = read(j, i, v);
                    PIN(b[v]);
                }
                UNROLL for (int p = 0; p < P; p++) {
                    const Bytes table = load_table(tables + a[p * stride + j + i]);
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        sums[p][v] = i % 3 ? sums[p][v] + look_up(table, b[v]) : look_up(table, b[v]);
                        PIN(sums[p][v]);
                    }
                }
                if (i % 3 < 2) continue;
                UNROLL for (int p = 0; p < P; p++)
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        plain[p][v] += sums[p][v];
                        shifted[p][v] += Bytes(Halves(sums[p][v]) >> 4);
                        PIN(plain[p][v]);
                        PIN(shifted[p][v]);
                    }
            }
        // With n0..n3 the counts of a lane's four nibbles, plain holds the bytes n0 + 16 n1 and n2 + 16 n3,
        // and shifted holds n1 + 16 n2 and n3, all modulo 256.
        UNROLL for (int p = 0; p < P; p++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const Halves low = Halves(plain[p][v]), high = Halves(shifted[p][v]);
                const Halves n3 = high >> 8, n2 = ((low >> 8) - (n3 << 4)) & 255;
                const Halves n1 = (high - (n2 << 4)) & 255, n0 = (low - (n1 << 4)) & 255;
                const Halves solved[2][2] = {{n0, n2}, {n1, n3}};
                UNROLL for (int i = 0; i < 4; i++) {
                    Halves& total = partial[2 * p + i / 2][v][i % 2];
                    total = FIRST ? solved[i / 2][i % 2] : total + solved[i / 2][i % 2];
                }
            }
    }
};

// What convolve_bits.h counts with. A unit has a nibble in each byte, so that one look-up counts it.
struct Tally {
    static constexpr Index BITS = 16, MOST = 255 / 4;
    Bytes counts = {};

    static ALWAYS_INLINE Word unit(Word word, Index k) {
        const Word half = word >> int(k & 1) * 16 & 0xFFFF;
        return (half | half << 12) & 0x0F0F0F0F;
    }
    ALWAYS_INLINE void add(Words v) { counts += look_up(load_table(pair_tables.entries[15]), Bytes(v)); }
    ALWAYS_INLINE Words total() const {
        const Words pairs = Words((Halves(counts) & 255) + (Halves(counts) >> 8));
        return (pairs & 0xFFFF) + (pairs >> 16);
    }
};
