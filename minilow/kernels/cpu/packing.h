// Floats to bits and back, and the transpose of a bit matrix.

// Pack test(values, k), which gives a mask of lanes, for a contiguous row.
template <class Test>
ALWAYS_INLINE void pack_tests(const float* x, Index K, Word* words, const Test& test) {
    const auto pack_word = [&](Index k, Index count) __attribute__((always_inline)) {
        Word bits = 0;
        prefetch(x, k + 1024), prefetch(x, k + 1040);  // one stream alone keeps too few reads in flight
        UNROLL for (int j = 0; j < 32; j += LANES)
            if (j < count) bits |= lane_bits(test(load_first(x + k + j, count - j), k + j, count - j)) << j;
        words[k >> 5] = bits & ~Word(0) >> (32 - count);
    };
    for (Index k = 0; k + 32 <= K; k += 32) pack_word(k, 32);
    if (K % 32) pack_word(K - K % 32, K % 32);
}

// Contiguous rows, `pitch` apart. A NaN is rare, so it is looked for in all of them at once.
template <bool STRICT, bool MASKED>
__attribute__((noinline)) void pack_rows(const float* x, Index pitch, const float* threshold, Index rows, Index K, Word* words,
                                         float* nan_flags, Word* mask) {
    const Index W = word_count(K);
    Ints largest = {};  // magnitudes compare as integers, and NaN is above them all
    specialized(threshold, [&](auto has_threshold) INLINED {
        for (Index r = 0; r < rows; r++)
            pack_tests(x + r * pitch, K, words + r * W, [&](Floats v, Index k, Index count) INLINED {
                const Ints size = Ints(v) & 0x7FFFFFFF;
                largest = size > largest ? size : largest;
                const Floats limit = has_threshold ? load_first(threshold + k, count) : Floats{};
                return STRICT ? v > limit : v >= limit;
            });
    });
    const bool clipped = !lane_bits(largest > Ints(splat(1)));  // as all weights are
    for (Index r = 0; MASKED && r < rows; r++) {
        if (clipped) std::fill_n(mask + r * W, W, ~Word(0)), mask[r * W + W - 1] >>= 32 * W - K;
        else pack_tests(x + r * pitch, K, mask + r * W, [](Floats v, Index, Index) { return Floats(Ints(v) & 0x7FFFFFFF) <= 1.0f; });
    }
    std::fill_n(nan_flags, rows, 1.0f);
    for (Index r = 0, suspects = lane_bits(largest > Ints(splat(INFINITY))) ? rows : 0; r < suspects; r++)
        if (std::any_of(x + r * pitch, x + r * pitch + K, [](float v) { return v != v; })) nan_flags[r] = NAN;
}

// A block of rows with any strides. Vectors run down the rows, so a transposed matrix is read in order.
constexpr Index PACK_BLOCK = 512;

template <bool STRICT, bool MASKED, bool CONTIGUOUS>
inline void pack_columns(const float* x, Index row_stride, Index step, const float* threshold, Index rows, Index K,
                         Word* words, float* nan_flags, Word* mask) {
    const Index W = word_count(K);
    Word nan[PACK_BLOCK], above[PACK_BLOCK], inside[PACK_BLOCK];
    std::fill_n(nan, rows, 0);
    for (Index w = 0; w < W; w++) {
        std::fill_n(above, rows, 0);
        if (MASKED) std::fill_n(inside, rows, 0);
        // Four columns at a time; past the end, the last one is read again and given no bit.
        for (Index k = 32 * w; k < std::min(K, 32 * w + 32); k += 4) {
            const float* column[4];
            float limit[4];
            Word bit[4];
            UNROLL for (int j = 0; j < 4; j++) {
                const Index at = std::min(k + j, K - 1);
                column[j] = x + at * step, limit[j] = threshold ? threshold[at] : 0;
                bit[j] = Word(k + j < K) << (k + j) % 32;
            }
            for (Index r = 0; r < rows; r++) {
                Word new_above = 0, new_inside = 0, new_nan = 0;
                UNROLL for (int j = 0; j < 4; j++) {
                    const float v = column[j][CONTIGUOUS ? r : r * row_stride];
                    new_above |= (STRICT ? v > limit[j] : v >= limit[j]) ? bit[j] : 0;
                    new_inside |= magnitude(v) <= 1 ? bit[j] : 0;
                    new_nan |= v != v ? ~Word(0) : 0;
                }
                above[r] |= new_above, nan[r] |= new_nan;
                if (MASKED) inside[r] |= new_inside;
            }
        }
        for (Index r = 0; r < rows; r++) words[r * W + w] = above[r];
        for (Index r = 0; MASKED && r < rows; r++) mask[r * W + w] = inside[r];
    }
    for (Index r = 0; r < rows; r++) nan_flags[r] = nan[r] ? NAN : 1;
}

inline void pack(In<3> x, MaybeIn<1> threshold, bool strict, WordsOut<3> words, Out<2> nan_flags, Maybe<Word, 3> mask) {
    const Index B = x.shape[0], R = x.shape[1], K = x.shape[2], W = word_count(K);
    expect("threshold", threshold, {K});
    expect("words", words, {B, R, W});
    expect("nan_flags", nan_flags, {B, R});
    expect("mask", mask, {B, R, W});
    const bool by_rows = x.stride[2] == 1 && K >= LANES;
    const Index run = by_rows ? ceil_div(4096, K) : PACK_BLOCK, blocks = ceil_div(R, run);
    specialized(strict, [&](auto is_strict) {
        specialized(mask.given, [&](auto masked) {
            constexpr bool STRICT = decltype(is_strict)::value, MASKED = decltype(masked)::value;
            parallel(B * blocks, 0.4 * x.size(), [&](Index task) {
                const Index i = task / blocks, top = task % blocks * run, rows = std::min(run, R - top);
                const auto mask_at = [&](Index r) { return MASKED ? mask.at(i, r) : nullptr; };
                if (by_rows)
                    return pack_rows<STRICT, MASKED>(x.at(i, top), x.stride[1], threshold.data, rows, K, words.at(i, top),
                                                     nan_flags.at(i, top), mask_at(top));
                const auto kernel =
                    x.stride[1] == 1 ? pack_columns<STRICT, MASKED, true> : pack_columns<STRICT, MASKED, false>;
                kernel(x.at(i, top), x.stride[1], x.stride[2], threshold.data, rows, K, words.at(i, top),
                       nan_flags.at(i, top), mask_at(top));
            });
        });
    });
}

inline void unpack(WordsIn<2> words, bool is_signed, In<1> factor, Out<2> out) {
    const Index R = out.shape[0], K = out.shape[1];
    expect("words", words, {R, word_count(K)});
    expect("factor", factor, {R});
    expect("out", out, {R, K});
    parallel_runs(R, 0.4 * out.size(), [&](Index begin, Index end) {
        for (Index r = begin; r < end; r++) {
            const Floats high = splat(factor.data[r]), low = high * (is_signed ? -1.0f : 0.0f);
            const Word* bits = words.at(r);
            float* row = out.at(r);
            for (Index k = 0; k < K; k += LANES)
                store_first(row + k, select(lane_mask(bits[k >> 5] >> (k & 31)), high, low), K - k);
        }
    });
}

inline void mask_gradient(WordsIn<2> mask, Out<2> g) {
    const Index R = g.shape[0], K = g.shape[1];
    expect("mask", mask, {R, word_count(K)});
    expect("g", g, {R, K});
    parallel_runs(R, 0.3 * g.size(), [&](Index begin, Index end) {
        for (Index r = begin; r < end; r++)
            for (Index k = 0; k < K; k += 32) {
                const Word bits = *mask.at(r, k / 32);
                if (bits == ~Word(0)) continue;  // clipped weights: their gradient is not even read
                float* values = g.at(r, k);
                UNROLL for (int j = 0; j < 32; j += LANES) {
                    const Index count = K - k - j;
                    store_first(values + j, load_first<Ints>(values + j, count) & lane_mask(bits >> j), count);
                }
            }
    });
}

// Each lane transposes a 32 x 32 block of its own, by swapping ever smaller corners.
inline void transpose_bits(WordsIn<3> words, WordsOut<3> out) {
    const Index B = words.shape[0], R = words.shape[1], W = words.shape[2], blocks = word_count(R);
    expect("words", words, words.shape);
    expect("out", out, {B, blocks, 32 * W});
    const Word* const limit = words.data + words.size();
    parallel_runs(B * blocks, 3.0 * words.size(), [&](Index begin, Index end) {
        for (Index task = begin; task < end; task++)
            for (Index w = 0; w < W; w += LANES) {
                const Index i = task / blocks, top = task % blocks * 32;
                Words rows[32];
                for (Index r = 0; r < 32; r++) {
                    // Lanes past the end of a row read the next one, and are dropped below.
                    const Word* source = top + r < R ? words.at(i, top + r, w) : limit;
                    rows[r] = load_first<Words>(source, limit - source);
                }
                UNROLL for (int level = 0; level < 5; level++) {
                    const int half = 16 >> level;
                    const Word corner = 0xFFFFFFFFu / ((1u << half) + 1);
                    UNROLL for (int r = 0; r < 32; r++) {
                        if (r & half) continue;
                        const Words swap = ((rows[r] >> half) ^ rows[r + half]) & corner;
                        rows[r] ^= swap << half, rows[r + half] ^= swap;
                    }
                }
                alignas(64) Word block[32 * LANES];
                std::memcpy(block, rows, sizeof block);
                Word* target = out.at(i, task % blocks, 32 * w);
                copy_matrix<Word>(block, 1, LANES, std::min<Index>(LANES, W - w), 32, target, 32);
            }
    });
}
