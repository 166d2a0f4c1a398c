// A quicker tile for exact_sums.h, where b holds only +1 and -1 and a's windows share their pixels, as in the input
// gradient of a binary convolution. Each quad of a becomes a table of its 16 signed sums, which all the taps use. One
// shuffle then looks up 32 columns' sums, which is twice the work of add_quads. The tables of two quads are
// interleaved in one vector, so a pixel must have an even number of them.
//
// The family opts in with SIGN_LOOK_UPS, and defines Shorts pick_shorts(Words table, Words indices).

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

// Return, for each tile of b and each quad, the index of each column: the quad's parity, then a bit for each -1.
// A lane holds a column of both strips. The result is empty if b has a 0.
inline std::vector<Word> sign_indices(WordsIn<3> b, Index N, Index quads) {
    const Index tiles = ceil_div(N, TILE_WIDTH);
    std::vector<Word> indices(b.shape[0] * tiles * quads * LANES);
    std::atomic<bool> has_zero{false};
    parallel(b.shape[0] * tiles, 0.25 * b.size(), [&](Index tile) {
        for (Index strip = tile % tiles * 2; strip < std::min(b.shape[1], tile % tiles * 2 + 2); strip++) {
            const Word* from = b.at(tile / tiles, strip, LANES);
            Word* to = indices.data() + tile * quads * LANES;
            Words odd = ~Words{};
            for (Index q = 0, count = quads; q < count; q++, from += LANES, to += LANES) {
                const Words codes = load<Words>(from);
                const Ints index = add_quads(Ints{} + int(q % 2), codes & 0x02020202, Words{} + 0x08040201);
                store(to, load<Words>(to) | Words(index) << strip % 2 * 16);
                odd &= codes;
            }
            if (lane_bits((odd & 0x01010101) != 0x01010101) & first_lanes(std::min(N - strip * LANES, STRIP_ROWS)))
                has_zero = true;
        }
    });
    if (has_zero) indices.clear();
    return indices;
}

// Write the tables of so many quads, from whose codes they take another 128.
inline void tabulate_quads(const Word* quads, Index count, Word* tables) {
    const Words index = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words signs = (index * 0x00204081 & 0x01010101) * 0xFE | 0x01010101;
    const Ints start = -add_quads(Ints{}, Words{} + 0x80808080, signs);
    for (Index q = 0; q < count; q += 2) {
        const auto sums = [&](Index at) INLINED { return Words(add_quads(start, Words{} + quads[at], signs)); };
        store(tables + q * TABLE_WORDS, (sums(q) & 0xFFFF) | sums(q + 1) << 16);
    }
}

// What sum_tile gives. `a` is in tables, but with the offsets and jump of its quads.
__attribute__((noinline)) inline void look_up_tile(RowQuads a, Runs runs, const Word* indices, StripQuads b, int shift,
                                                   TileSums& out) {
    constexpr Index MOST = 32767 / 1024 * 2;  // entries that 16 bits can add up
    Index offsets[CODE_ROWS];
    UNROLL for (int r = 0; r < CODE_ROWS; r++) offsets[r] = a.offsets[r] * TABLE_WORDS;
    Ints sums[CODE_ROWS][2];
    start_sums(b, shift + 128, sums);
    for (Index i = 0; i < runs.count; i++)
        for (Index first = 0; first < runs.quads; first += MOST) {
            const Word* tables = a.at + (i * runs.jump + first) * TABLE_WORDS;
            Shorts partial[CODE_ROWS];
            UNROLL for (int r = 0; r < CODE_ROWS; r++) partial[r] = Shorts{};
            for (Index k = std::min(MOST, runs.quads - first); k > 0; k -= 2, tables += LANES, indices += 2 * LANES) {
                const Words even = load<Words>(indices), odd = load<Words>(indices + LANES);
                UNROLL for (int r = 0; r < CODE_ROWS; r++) {
                    Words table = load<Words>(tables + offsets[r]);
                    PIN(table);  // so that it is loaded once
                    partial[r] += pick_shorts(table, even) + pick_shorts(table, odd);
                }
            }
            UNROLL for (int r = 0; r < CODE_ROWS; r++) {
                Shorts both = partial[r];
                PIN(both);
                sums[r][0] += Ints(Words(both) << 16) >> 16, sums[r][1] += Ints(both) >> 16;
            }
        }
    UNROLL for (int r = 0; r < CODE_ROWS; r++) store(out[r], sums[r][0]), store(out[r] + LANES, sums[r][1]);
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
        a.at = tables, indices += (g * ceil_div(p.out.shape[2], TILE_WIDTH) + left / TILE_WIDTH) * quads * LANES;
        each_tile(CODE_ROWS, 0, 1, [&](Index row, Index c) INLINED {
            const Index rows = std::min<Index>(CODE_ROWS, height - row), columns = std::min(TILE_WIDTH, width - c);
            fetch_output(row, rows, c);
            StripQuads b = column_of_b(c, 0);
            if (columns <= STRIP_ROWS) b.across = 0;  // there may be no second strip
            alignas(64) TileSums sums;
            look_up_tile(a.moved(0, row), runs, indices + c / TILE_WIDTH * quads * LANES, b, multiplier.shift, sums);
            write_sums(sums, row, rows, c);
        });
    }
};
#endif
