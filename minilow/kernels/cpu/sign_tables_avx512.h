// The tables of sign_look_ups.h for a family with Shorts pick_shorts(Words table, Words indices). One shuffle looks up
// 32 columns' sums, which is twice the work of add_quads. The tables of two quads are interleaved in one vector.

constexpr Index INDEX_WORDS = LANES;

// An index is the quad's parity, then a bit for each -1. A lane holds a column of both strips.
ALWAYS_INLINE void put_indices(Word* to, Index column, Index quad, Words minus) {
    const Ints index = add_quads(Ints{} + int(quad % 2), minus, Words{} + 0x08040201);
    store(to, load<Words>(to) | Words(index) << int(column));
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
