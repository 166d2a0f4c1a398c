// The tables of sign_look_ups.h for AVX2, which shuffles only bytes. An entry is the signed sum plus 255 for each -1, so
// it has ten bits. A vector holds the low five of all 16 entries, and then the high five. So one shuffle looks up both
// parts for 16 columns, which is twice the work of byte_pairs, and eight look-ups can be added as bytes.

constexpr Index INDEX_WORDS = 4;

// An index is a byte, with a bit for each -1.
ALWAYS_INLINE void put_indices(Word* to, Index column, Index, Words minus) {
    const Ints index = short_pairs(byte_pairs(minus, Words{} + 0x08040201), Shorts{} + 1) >> 1;
    store(to + column / 4, narrowed(index));
}

inline void tabulate_quads(const Word* quads, Index count, Word* tables) {
    const Halves index = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto flips = [](Halves bits) { return Words((bits & 1) * 0x00FF | (bits >> 1 & 1) * 0xFF00); };
    const Words first = flips(index), second = flips(index >> 2), ones = Words{} + 0x01010101;
    for (Index q = 0; q < count; q++) {
        const auto pair = [&](int at) INLINED { return Words(Halves{} + reinterpret_cast<const std::uint16_t*>(quads + q)[at]); };
        const Shorts entries = byte_pairs(pair(0) ^ first, ones) + byte_pairs(pair(1) ^ second, ones);
        const __m256i parts = _mm256_packus_epi16(__m256i(entries & 31), __m256i(entries >> 5));
        store(tables + q * TABLE_WORDS, _mm256_permute4x64_epi64(parts, 0xD8));
    }
}

// The sums of each part must fit 16 bits, which they do in a block of dot_codes.h.
__attribute__((noinline)) inline void look_up_tile(RowQuads a, Runs runs, const Word* indices, StripQuads b, int shift,
                                                   TileSums& out) {
    constexpr Index MOST = 255 / 31;
    const Word* rows[CODE_ROWS];
    UNROLL for (int r = 0; r < CODE_ROWS; r++) rows[r] = a.at + a.offsets[r] * TABLE_WORDS;
    Halves plain[CODE_ROWS] = {}, odd[CODE_ROWS] = {};  // the odd columns spill into `plain`, and are taken off last
    const auto add = [&](Index at, auto count) INLINED {
        Bytes parts[CODE_ROWS];
        UNROLL for (int k = 0; k < decltype(count)::value; k++, indices += INDEX_WORDS) {
            const Bytes index = load_table(reinterpret_cast<const std::uint8_t*>(indices));
            UNROLL for (int r = 0; r < CODE_ROWS; r++) {
                Bytes part = look_up(load<Bytes>(rows[r] + at + k * TABLE_WORDS), index);
                if (k) part += parts[r];
                PIN(part);
                parts[r] = part;
            }
        }
        UNROLL for (int r = 0; r < CODE_ROWS; r++) plain[r] += Halves(parts[r]), odd[r] += Halves(parts[r]) >> 8;
    };
    for (Index i = 0; i < runs.count; i++) {
        Index at = i * runs.jump * TABLE_WORDS, left = runs.quads;
        for (; left >= MOST; left -= MOST, at += MOST * TABLE_WORDS) add(at, std::integral_constant<int, MOST>{});
        for (; left > 0; left -= 2, at += 2 * TABLE_WORDS) add(at, std::integral_constant<int, 2>{});
    }
    Ints start[2];
    UNROLL for (int v = 0; v < 2; v++) {
        const Ints sums = Ints(b.vector(v)), minuses = (int(4 * runs.count * runs.quads) - sums) >> 1;
        start[v] = sums * shift - 255 * minuses;
    }
    UNROLL for (int r = 0; r < CODE_ROWS; r++) {
        const __m256i even = __m256i(plain[r] - (odd[r] << 8));
        const __m256i columns[2] = {_mm256_unpacklo_epi16(even, __m256i(odd[r])), _mm256_unpackhi_epi16(even, __m256i(odd[r]))};
        UNROLL for (int v = 0; v < 2; v++) {
            const Ints low = Ints(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(columns[v])));
            const Ints high = Ints(_mm256_cvtepu16_epi32(_mm256_extracti128_si256(columns[v], 1)));
            store(out[r] + v * LANES, start[v] + low + (high << 5));
        }
    }
}
