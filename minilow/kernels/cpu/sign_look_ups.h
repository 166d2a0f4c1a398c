// A quicker tile for exact_sums.h, where b holds only +1 and -1 and a's windows share their pixels, as in the input
// gradient of a binary convolution. Each quad of a becomes a table of its 16 signed sums, which all the taps use, and in
// which shuffles look up many columns at once. A pixel must have an even number of quads.
//
// The family opts in by naming its kind of tables in SIGN_LOOK_UPS. That header defines:
//   INDEX_WORDS                                           the size of the indices of one quad of a tile of b
//   put_indices(to, column, quad, minus)                  writes a vector of those, from bytes that are 2 for -1, else 0
//   tabulate_quads(quads, count, tables)
//   look_up_tile(a, runs, indices, b, shift, out)         what sum_tile gives. `a` is in tables, but with the offsets
//                                                         and the jump of its quads

#ifdef SIGN_LOOK_UPS
// Intel's cores have half as many ports for shuffles as for products, so they would gain nothing.
inline bool look_ups_pay() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return true;
#endif
}

constexpr Index TABLE_WORDS = 8;
#include SIGN_LOOK_UPS

// Return the indices for each tile of b and each quad, or none if b has a 0.
inline std::vector<Word> sign_indices(WordsIn<3> b, Index N, Index quads) {
    const Index tiles = ceil_div(N, TILE_WIDTH);
    std::vector<Word> indices(b.shape[0] * tiles * quads * INDEX_WORDS);
    std::atomic<bool> has_zero{false};
    parallel(b.shape[0] * tiles, 0.25 * b.size(), [&](Index tile) {
        for (Index c = 0, n = tile % tiles * TILE_WIDTH; c < TILE_WIDTH && n < N; c += LANES, n += LANES) {
            const Word* from = b.at(tile / tiles, n / STRIP_ROWS, STRIP_ROWS + n % STRIP_ROWS);
            Word* to = indices.data() + tile * quads * INDEX_WORDS;
            Words odd = ~Words{};
            for (Index q = 0, count = quads; q < count; q++, from += STRIP_ROWS, to += INDEX_WORDS) {
                const Words codes = load<Words>(from);
                put_indices(to, c, q, codes & 0x02020202);
                odd &= codes;
            }
            if (lane_bits((odd & 0x01010101) != 0x01010101) & ((1u << std::min<Index>(N - n, LANES)) - 1)) has_zero = true;
        }
    });
    if (has_zero) indices.clear();
    return indices;
}

class SignTask : CodeTask {
public:
    SignTask(const CodeProduct& product, Index g, Span rows, Span columns) : CodeTask(product, g, rows, columns) {}

    void run(const Word* indices) {
        const Index quads = p.blocks.quads(0);
        Word* const tables = start<Word>(lines.shared_size(height) * TABLE_WORDS);
        RowQuads a = pack(0, 1);
        const Runs runs = runs_of(0);
        tabulate_quads(a.at, used, tables);
        a.at = tables, indices += (g * ceil_div(p.out.shape[2], TILE_WIDTH) + left / TILE_WIDTH) * quads * INDEX_WORDS;
        each_tile(CODE_ROWS, 0, 1, [&](Index row, Index c) INLINED {
            const Index rows = std::min<Index>(CODE_ROWS, height - row), columns = std::min(TILE_WIDTH, width - c);
            fetch_output(row, rows, c);
            StripQuads b = column_of_b(c, 0);
            if (columns <= STRIP_ROWS) b.across = 0;  // there may be no second strip
            alignas(64) TileSums sums;
            look_up_tile(a.moved(0, row), runs, indices + c / TILE_WIDTH * quads * INDEX_WORDS, b, multiplier.shift, sums);
            write_sums(sums, row, rows, c);
        });
    }
};
#endif
