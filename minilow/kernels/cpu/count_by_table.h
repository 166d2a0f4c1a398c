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
    static constexpr int VECTORS = LANES == 16 ? 1 : 2;  // dot_bits takes at most 64 columns
    static constexpr int COLUMNS = VECTORS * 4 * LANES, PAIRS = 4 / VECTORS, ROWS = 64;
    static constexpr Index BYTE_TRIPLES = 255 / 12;                  // triples of nibbles that a byte can sum
    static constexpr Index HALF_TRIPLES = 256 * BYTE_TRIPLES;        // and that 16 bits can
    static constexpr Index NIBBLE_WORDS = VECTORS * LANES;           // one nibble of every column
    using Partial = Halves[VECTORS][2];                              // a row's counts: even bytes, odd bytes

    static Index triple_count(Index words) { return ceil_div(8 * words, 3); }
    static Index panel_words(Index words) { return 3 * triple_count(words) * NIBBLE_WORDS; }

    // Byte q of lane l stands for column q * LANES + l, so that widening the counts needs no shuffle.
    static void arrange_word(const Word* column_words, Index k, Index words, Word* panel) {
        for (int v = 0; v < VECTORS; v++)
            UNROLL for (int j = 0; j < 8; j++) {
                Words nibbles = {};
                UNROLL for (int q = 0; q < 4; q++)
                    nibbles |= (load<Words>(column_words + (4 * v + q) * LANES) >> 4 * j & 15) << 8 * q;
                store(panel + (8 * k + nibble_place(j)) * NIBBLE_WORDS + v * LANES, nibbles);
            }
        if (k == words - 1) std::fill(panel + 8 * words * NIBBLE_WORDS, panel + panel_words(words), 0);
    }

    // The order in which the constructor's shifts happen to leave a word's nibbles.
    static constexpr int nibble_place(int j) { return j % 4 * 2 + j / 4; }

    Index pairs, triples;
    std::uint16_t* offsets;  // for each pair of rows and each nibble, where its table is

    Counter(const Word* a, Index rows, Index words) : pairs(ceil_div(rows, 2)), triples(triple_count(words)) {
        typedef Word Four __attribute__((vector_size(16)));
        const auto spread = [](Word word) { return (Four{word, word, word, word} >> Four{0, 4, 8, 12}) & 0xF000F; };
        offsets = static_cast<std::uint16_t*>(scratch(pairs * 3 * triples * 2));
        for (Index pair = 0; pair < pairs; pair++) {
            const Word *first = a + 2 * pair * words, *second = 2 * pair + 1 < rows ? first + words : first;
            std::uint16_t* out = offsets + pair * 3 * triples;
            if (words) store(out + 3 * triples - 2, Word(0));
            for (Index k = 0; k < words; k++) store(out + 8 * k, spread(first[k]) << 4 | spread(second[k]) << 8);
        }
    }

    void count(const Word* panel, std::int32_t (*counts)[COLUMNS]) const {
        Partial partial[ROWS];
        Index begin = 0;
        do {
            const Index end = std::min(triples, begin + HALF_TRIPLES);
            const Index step = ceil_div(end - begin, std::max<Index>(1, ceil_div(end - begin, BYTE_TRIPLES)));
            sweep<true>(panel, begin, step, partial);
            for (Index at = begin + step; at < end; at += step) sweep<false>(panel, at, std::min(step, end - at), partial);
            for (Index r = 0; r < 2 * pairs; r++)
                UNROLL for (int i = 0; i < 4 * VECTORS; i++) {
                    const Words both = Words(partial[r][i / 4][i % 2]);
                    const Words sum = i % 4 < 2 ? both & 0xFFFF : both >> 16;
                    store(counts[r] + i * LANES, begin ? sum + load<Words>(counts[r] + i * LANES) : sum);
                }
            begin = end;
        } while (begin < triples);
    }

    // All rows against a piece of the panel that stays in the first-level cache.
    template <bool FIRST>
    __attribute__((noinline)) void sweep(const Word* panel, Index at, Index count, Partial* partial) const {
        const Word* b = panel + 3 * at * NIBBLE_WORDS;
        const std::uint16_t* a = offsets + 3 * at;
        Index pair = 0;
        for (; pair + PAIRS <= pairs; pair += PAIRS)
            tile<FIRST, PAIRS>(a + pair * 3 * triples, b, count, partial + 2 * pair);
        for (; pair < pairs; pair++) tile<FIRST, 1>(a + pair * 3 * triples, b, count, partial + 2 * pair);
    }

    template <bool FIRST, int P>
    ALWAYS_INLINE void tile(const std::uint16_t* a, const Word* b, Index count, Partial* partial) const {
        Bytes plain[P][VECTORS] = {}, shifted[P][VECTORS] = {};
        const Index stride = 3 * triples;
        for (const std::uint16_t* end = a + 3 * count; a != end; a += 3, b += 3 * NIBBLE_WORDS) {
            Bytes sums[P][VECTORS];
            UNROLL for (int j = 0; j < 3; j++) {
                Bytes nibbles[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    nibbles[v] = load<Bytes>(b + j * NIBBLE_WORDS + v * LANES);
                    PIN(nibbles[v]);
                }
                UNROLL for (int p = 0; p < P; p++) {
                    const Bytes table = load_table(reinterpret_cast<const std::uint8_t*>(&pair_tables) + a[p * stride + j]);
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        sums[p][v] = j ? sums[p][v] + look_up(table, nibbles[v]) : look_up(table, nibbles[v]);
                        PIN(sums[p][v]);
                    }
                }
            }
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
