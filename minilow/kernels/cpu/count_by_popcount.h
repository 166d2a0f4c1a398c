// Counts popcount(a & b) with the family's `count_ones(Words)` and `majority_with_not(a, b, c)`, the majority of
// a, b and ~c. dot_bits.h describes the interface.
//
// One popcount serves two words, as one multiplication serves two terms in Winograd's inner product. For bits,
//   a0 b0 + a1 b1 = (a0 | a1) + (b0 & b1) - majority(a0 ^ b0, a0 ^ a1, ~(b0 ^ b1)),
// where the first term depends on the row alone and the second on the column. With ternary logic, that leaves four
// instructions for the two words instead of six. Word k is paired with word k + ⌈W / 2⌉, or with 0 past the end.

struct Counter {
    static constexpr int VECTORS = 4, COLUMNS = VECTORS * LANES, TILE_ROWS = LANES == 4 ? 2 : 4, ROWS = 32;

    // A line of the columns' own terms, then a line of b0 and one of b0 ^ b1 for each pair.
    static Index panel_words(Index words) { return (1 + round_up(words, 2)) * COLUMNS; }

    static void arrange_word(const Word* column_words, Index k, Index words, Word* panel) {
        const Index pairs = ceil_div(words, 2);
        Word *first = panel + (1 + 2 * (k < pairs ? k : k - pairs)) * COLUMNS, *both = first + COLUMNS;
        UNROLL for (int c = 0; c < COLUMNS; c += LANES) {
            const Words b = load<Words>(column_words + c);
            if (k == 0) store(panel + c, Words{});
            if (k < pairs) {
                store(first + c, b), store(both + c, b);
            } else {
                store(both + c, load<Words>(first + c) ^ b);
                store(panel + c, load<Words>(panel + c) + count_ones(load<Words>(first + c) & b));
            }
        }
    }

    const Word* a;
    Index rows, words, pairs;
    Word* differences;  // a0 ^ a1 for each row and pair

    Counter(const Word* a, Index rows, Index words) : a(a), rows(rows), words(words), pairs(ceil_div(words, 2)) {
        differences = static_cast<Word*>(scratch(rows * pairs * sizeof(Word)));
    }

    ALWAYS_INLINE Word start_row(Index r, int shift, Word weight) const {
        const Index paired = std::uint64_t(words) / 2;
        const Word *row = a + r * words, *second = row + pairs;
        prefetch(row, rows * words), prefetch(second, rows * words);  // for the next block of rows
        Word *own = differences + r * pairs, either = 0, differ = 0;
        const auto take = [&](Index k, auto a0, auto a1) {
            store(own + k, a0 ^ a1);
            either += __builtin_popcountll(a0 | a1), differ += __builtin_popcountll(a0 ^ a1);
        };
        Index k = 0;
        for (; k + 2 <= paired; k += 2) take(k, load<std::uint64_t>(row + k), load<std::uint64_t>(second + k));
        if (k < paired) take(k, row[k], second[k]);
        if (paired < pairs) take(paired, row[paired], Word(0));
        return (either << shift) - weight * (2 * either - differ);
    }

    template <class Finish>
    ALWAYS_INLINE void count(const Word* panel, const Finish& finish) const {
        Index r = 0;
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS) tile<TILE_ROWS>(r, panel, finish);
        for (; r < rows; r++) tile<1>(r, panel, finish);
    }

    template <int R, class Finish>
    ALWAYS_INLINE void tile(Index top, const Word* panel, const Finish& finish) const {
        Words sums[R][VECTORS];
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = words ? load<Words>(panel + v * LANES) : Words{};
        const Word *row = a + top * words, *difference = differences + top * pairs, *lines = panel + COLUMNS;
        for (Index k = 0; k < pairs; k++, lines += 2 * COLUMNS) {
            // Between them, the tiles fetch the next panel.
            if (R > 1) prefetch(panel, panel_words(words) + (top / R * pairs + k) * 16);
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    const Words b0 = load<Words>(lines + v * LANES), both = load<Words>(lines + COLUMNS + v * LANES);
                    const Words own = Words{} + difference[r * pairs + k];
                    sums[r][v] -= count_ones(majority_with_not(b0 ^ row[r * words + k], own, both));
                }
        }
        UNROLL for (int r = 0; r < R; r++) finish(top + r, sums[r]);
    }
};

// What convolve_bits.h counts with.
struct Tally {
    static constexpr Index BITS = 32, MOST = 1 << 24;
    Words counts = {};

    static ALWAYS_INLINE Word unit(Word word, Index) { return word; }
    ALWAYS_INLINE void add(Words v) { counts += count_ones(v); }
    ALWAYS_INLINE Words total() const { return counts; }
};
