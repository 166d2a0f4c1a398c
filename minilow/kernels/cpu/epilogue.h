// The elementwise work that follows a product, in one pass. The stages run on several rows at a time, in registers, so
// that choosing the next one costs little.

enum Stage { ADD, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST, LEAK, NEAREST, ADD_OTHER, MULTIPLY_OTHER, TO_FLOATS, TO_BITS, TO_CODES };

struct Epilogue {
    static constexpr int TILE = 8;  // vectors
    In<2> x;
    View<const std::int32_t, 1> stages;
    In<2> terms;
    MaybeIn<2> other;
    Maybe<float, 2> floats;
    Maybe<Word, 2> words;
    Maybe<std::uint8_t, 2> codes;
    float low, high;  // of the codes

    // Rows from `top` to `end`, in tiles of R rows by V vectors. Only lone vectors may leave a rest of a row.
    // Returns whether a NaN may have been rounded or compared.
    template <int R, int V>
    __attribute__((noinline)) bool rows(Index top, Index end) const {
        const Epilogue local = *this;  // a copy that no store can alias
        const Index C = x.shape[1];
        Floats seen = {};
        for (; top < end; top += R) {
            if (local.words && C % 32) UNROLL for (int r = 0; r < R; r++) local.words.at(top + r)[C / 32] = 0;
            Index c = 0;
            for (; c + V * LANES <= C; c += V * LANES) seen += local.columns<R, V>(top, c, LANES);
            if (V == 1 && c < C) seen += select(lane_mask((1u << (C - c)) - 1), local.columns<R, 1>(top, c, C - c), Floats{});
        }
        return lane_bits(seen != seen);
    }

    template <int V>
    bool all_rows(Index top, Index end) const {
        const Index whole = end - (end - top) % (TILE / V);
        const bool seen = rows<TILE / V, V>(top, whole);
        return rows<1, V>(whole, end) || seen;
    }

    // The tile at column c, with n lanes in each vector. Returns the sum of all that was rounded or compared.
    template <int R, int V>
    ALWAYS_INLINE Floats columns(Index top, Index c, Index n) const {
#define EACH(...) UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) { Floats& y = tile[r][v]; __VA_ARGS__; }
        Floats tile[R][V], seen[2] = {};
        const Index C = x.shape[1], first = top * C + c;
        const auto at = [=](int r, int v) INLINED { return first + r * C + v * LANES; };
        EACH(y = load_first(x.data + at(r, v), n));
        for (Index s = 0; s < stages.shape[0]; s++) {
            Floats t[V];
            UNROLL for (int v = 0; v < V; v++) t[v] = load_first(terms.data + s * C + c + v * LANES, n);
            switch (stages.data[s]) {
                case ADD: EACH(y += t[v]); break;
                case MULTIPLY: EACH(y *= t[v]); break;
                case DIVIDE: EACH(y /= t[v]); break;
                case AT_LEAST: EACH(y = y <= t[v] ? t[v] : y); break;
                case AT_MOST: EACH(y = t[v] < y ? t[v] : y); break;
                case LEAK: EACH(y = y > 0 ? y : t[v] * y); break;
                case NEAREST: EACH(seen[r % 2] += y, y = Floats(Words((y + t[v]) - t[v]) | (Words(y) & 0x80000000u))); break;
                case ADD_OTHER: EACH(y += load_first(other.data + at(r, v), n)); break;
                case MULTIPLY_OTHER: EACH(y *= load_first(other.data + at(r, v), n)); break;
                case TO_FLOATS: EACH(store_first(floats.data + at(r, v), y, n)); break;
                case TO_BITS:
                    EACH(seen[r % 2] += y, put_bits(words.at(top + r), c, v, lane_bits(y >= t[v]) & ((1u << n) - 1)));
                    break;
                case TO_CODES:
                    EACH(seen[r % 2] += y, y = y > low ? y : splat(low), y = y < high ? y : splat(high));
                    if constexpr (R * V == TILE)
                        if (n == LANES) {
                            put_tile_codes(tile, codes.data + first, C);
                            break;
                        }
                    EACH(put_digits(true, codes.data + at(r, v), Ints(y + SHIFTER), n));
                    break;
                default: __builtin_unreachable();
            }
        }
#undef EACH
        return seen[0] + seen[1];
    }

    // Round four vectors at a time.
    template <int R, int V>
    ALWAYS_INLINE void put_tile_codes(const Floats (&tile)[R][V], std::uint8_t* target, Index pitch) const {
        UNROLL for (int i = 0; i < TILE; i += 4) {
            Floats four[4];
            UNROLL for (int j = 0; j < 4; j++) four[j] = tile[(i + j) / V][(i + j) % V];
            const Bytes bytes = rounded_bytes(four, low < 0);
            UNROLL for (int j = 0; j < 4; j += V)
                std::memcpy(target + (i + j) / V * pitch, reinterpret_cast<const char*>(&bytes) + j * LANES, V * LANES);
        }
    }

    // The bits of vector v from column c on.
    static ALWAYS_INLINE void put_bits(Word* row, Index c, int v, Word bits) {
        auto* target = reinterpret_cast<std::uint8_t*>(row) + (c >> 3) + v * LANES / 8;
        if (LANES == 16) store(target, std::uint16_t(bits));
        else *target = LANES == 4 && (c + 4 * v) & 4 ? (*target & 15) | bits << 4 : bits;
    }
};

#include "quick_rounding.h"

inline void epilogue(In<2> x, View<const std::int32_t, 1> stages, In<2> terms, MaybeIn<2> other, Maybe<float, 2> floats,
                     Maybe<Word, 2> words, Maybe<std::uint8_t, 2> codes, SpanFields range, Out<1> nan_flags) {
    constexpr int TILE = Epilogue::TILE, HALF = 16 / LANES, WORD = LANES == 8 ? 4 : HALF;
    const Index R = x.shape[0], C = x.shape[1], S = stages.shape[0];
    expect("x", x, x.shape);
    expect_range("stages", stages, 0, TO_CODES + 1);
    expect("terms", terms, {S, C});
    expect("other", other, {R, C});
    expect("floats", floats, {R, C});
    expect("words", words, {R, word_count(C)});
    expect("codes", codes, {R, C});
    expect("nan_flags", nan_flags, {1});
    const auto has = [&](Stage stage) { return std::count(stages.data, stages.data + S, stage) > 0; };
    require(other.given == (has(ADD_OTHER) || has(MULTIPLY_OTHER)) && floats.given == has(TO_FLOATS) &&
                words.given == has(TO_BITS) && codes.given == has(TO_CODES),
            "other, floats, words and codes must be given if a stage uses them, and only then");
    const auto [low, high] = range;
    require(-128 <= low && low <= high && high <= (low < 0 ? 127 : 255), "range must rise, and fit int8 or uint8");
    const Epilogue fused{x, stages, terms, other, floats, words, codes, float(low), float(high)};
    const QuickRounding quick(fused);
    std::atomic<bool> saw_nan{false};
    parallel_runs(ceil_div(R, TILE), 0.05 * x.size() * (S + 2), [&](Index begin, Index end) {
        // Wider tiles have fewer rows to keep track of, which tells with short vectors.
        const auto run = C % 32 == 0   ? &Epilogue::all_rows<WORD>
                         : C % 16 == 0 ? &Epilogue::all_rows<HALF>
                                       : &Epilogue::all_rows<1>;
        const auto run_quickly = fused.low < 0 ? &QuickRounding::rows<true> : &QuickRounding::rows<false>;
        const Index top = begin * TILE, bottom = std::min(R, end * TILE);
        if (quick.applies() ? (quick.*run_quickly)(top, bottom) : (fused.*run)(top, bottom)) saw_nan = true;
    });
    if (saw_nan) *nan_flags.data = NAN;
}

inline void max_pool_codes(CodesIn<4> x, bool is_signed, Axes axes, CodesOut<3> out) {
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3];
    expect("x", x, {B, w.v.size, w.h.size, C}, ROWS);
    expect("out", out, {B, w.count, C}, ROWS);
    const std::uint8_t least = is_signed ? 128 : 0;  // flipping that bit puts signed codes in order
    w.each(B, 0.05 * out.size() * w.taps, [=](Index i, Index p, const Taps& taps) {
        const auto pool = [&](Index c, auto best) INLINED {
            taps.each([&](Index, Index row, Index column) {
                const decltype(best) codes = load<decltype(best)>(x.at(i, row, column) + c) ^ least;
                best = codes > best ? codes : best;
            });
            store<decltype(best)>(out.at(i, p) + c, best ^ least);
        };
        typedef std::uint8_t Sixteen __attribute__((vector_size(16)));
        Index c = 0;
        for (; c + 4 * LANES <= C; c += 4 * LANES) pool(c, Bytes{});
        for (; c + 16 <= C; c += 16) pool(c, Sixteen{});
        for (; c < C; c++) pool(c, std::uint8_t{});
    });
}
