// Counts popcount(a & b) with the family's `Words count_ones(Words)`. dot_bits.h describes the interface.

struct Counter {
    static constexpr int VECTORS = 4, COLUMNS = VECTORS * LANES, TILE_ROWS = LANES == 4 ? 2 : 4, ROWS = 32;

    static Index panel_words(Index words) { return words * COLUMNS; }

    static void arrange_word(const Word* column_words, Index k, Index, Word* panel) {
        std::copy_n(column_words, COLUMNS, panel + k * COLUMNS);
    }

    const Word* a;
    Index rows, words;

    Counter(const Word* a, Index rows, Index words) : a(a), rows(rows), words(words) {}

    void count(const Word* panel, std::int32_t (*counts)[COLUMNS]) const {
        Index r = 0;
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS) tile<TILE_ROWS>(a + r * words, panel, counts + r);
        for (; r < rows; r++) tile<1>(a + r * words, panel, counts + r);
    }

    template <int R>
    ALWAYS_INLINE void tile(const Word* row, const Word* panel, std::int32_t (*counts)[COLUMNS]) const {
        Words sums[R][VECTORS] = {};
        for (Index k = 0; k < words; k++)
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sums[r][v] += count_ones(load<Words>(panel + k * COLUMNS + v * LANES) & row[r * words + k]);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) store(counts[r] + v * LANES, sums[r][v]);
    }
};
