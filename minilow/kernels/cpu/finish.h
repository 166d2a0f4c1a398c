// All that follows a product in a frozen model, in one pass. The stages run on several rows at a time, in registers, so
// that choosing the next one costs little.

enum Stage { ADD, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST, LEAK, NEAREST, ADD_OTHER, MULTIPLY_OTHER, TO_FLOATS, TO_BITS, TO_CODES };

struct Finisher {
    In<2> x;
    View<const std::int32_t, 1> stages;
    In<2> terms;
    MaybeIn<2> other;
    Maybe<float, 2> floats;
    Maybe<Word, 2> words;
    Maybe<std::uint8_t, 2> codes;

    // Rows from `top` to `end`, R at a time. Returns whether a NaN may have been rounded or compared.
    template <int R>
    __attribute__((noinline)) bool rows(Index top, Index end) const {
        const Finisher local = *this;  // a copy that no store can alias
        const Index C = x.shape[1];
        Floats seen = {};
        for (; top < end; top += R) {
            if (local.words && C % 32) UNROLL for (int r = 0; r < R; r++) local.words.at(top + r)[C / 32] = 0;
            Index c = 0;
            for (; c + LANES <= C; c += LANES) seen += local.columns<R>(top, c, LANES);
            if (c < C) seen += select(lane_mask((1u << (C - c)) - 1), local.columns<R>(top, c, C - c), Floats{});
        }
        return lane_bits(seen != seen);
    }

    // n columns from c on. Returns the sum of all that was rounded or compared.
    template <int R>
    ALWAYS_INLINE Floats columns(Index top, Index c, Index n) const {
        Floats y[R], seen[2] = {};
        UNROLL for (int r = 0; r < R; r++) y[r] = load_first(x.at(top + r) + c, n);
        for (Index s = 0; s < stages.shape[0]; s++) {
            const Floats t = load_first(terms.at(s) + c, n);
#define EACH_ROW(...) UNROLL for (int r = 0; r < R; r++) __VA_ARGS__; break
            switch (stages.data[s]) {
                case ADD: EACH_ROW(y[r] += t);
                case MULTIPLY: EACH_ROW(y[r] *= t);
                case DIVIDE: EACH_ROW(y[r] /= t);
                case AT_LEAST: EACH_ROW(y[r] = y[r] <= t ? t : y[r]);
                case AT_MOST: EACH_ROW(y[r] = t < y[r] ? t : y[r]);
                case LEAK: EACH_ROW(y[r] = y[r] > 0 ? y[r] : t * y[r]);
                case NEAREST: EACH_ROW(seen[r % 2] += y[r], y[r] = Floats(Words((y[r] + t) - t) | (Words(y[r]) & 0x80000000u)));
                case ADD_OTHER: EACH_ROW(y[r] += load_first(other.at(top + r) + c, n));
                case MULTIPLY_OTHER: EACH_ROW(y[r] *= load_first(other.at(top + r) + c, n));
                case TO_FLOATS: EACH_ROW(store_first(floats.at(top + r) + c, y[r], n));
                case TO_BITS: EACH_ROW(seen[r % 2] += y[r], put_bits(words.at(top + r), c, lane_bits(y[r] >= t) & ((1u << n) - 1)));
                case TO_CODES: EACH_ROW(put_digits(true, codes.at(top + r) + c, __builtin_convertvector(y[r], Ints), n));
                default: __builtin_unreachable();
            }
#undef EACH_ROW
        }
        return seen[0] + seen[1];
    }

    static ALWAYS_INLINE void put_bits(Word* row, Index c, Word bits) {
        auto* target = reinterpret_cast<std::uint8_t*>(row) + (c >> 3);
        if (LANES == 16) store(target, std::uint16_t(bits));
        else *target = c & 4 ? (*target & 15) | bits << 4 : bits;
    }
};

inline void finish(In<2> x, View<const std::int32_t, 1> stages, In<2> terms, MaybeIn<2> other, Maybe<float, 2> floats,
                   Maybe<Word, 2> words, Maybe<std::uint8_t, 2> codes, Out<1> taint) {
    constexpr int TILE = 8;
    const Index R = x.shape[0], C = x.shape[1], S = stages.shape[0];
    expect("x", x, x.shape);
    expect_range("stages", stages, 0, TO_CODES + 1);
    expect("terms", terms, {S, C});
    expect("other", other, {R, C});
    expect("floats", floats, {R, C});
    expect("words", words, {R, word_count(C)});
    expect("codes", codes, {R, C});
    expect("taint", taint, {1});
    const auto has = [&](Stage stage) { return std::count(stages.data, stages.data + S, stage) > 0; };
    require(other.given == (has(ADD_OTHER) || has(MULTIPLY_OTHER)) && floats.given == has(TO_FLOATS) &&
                words.given == has(TO_BITS) && codes.given == has(TO_CODES),
            "other, floats, words and codes must be given if a stage uses them, and only then");
    const Finisher finisher{x, stages, terms, other, floats, words, codes};
    std::atomic<bool> tainted{false};
    parallel_runs(ceil_div(R, TILE), 0.05 * x.size() * (S + 2), [&](Index begin, Index end) {
        const Index last = std::min(R, end * TILE), whole = last - last % TILE;
        if (finisher.rows<TILE>(begin * TILE, whole)) tainted = true;
        if (finisher.rows<1>(whole, last)) tainted = true;
    });
    if (tainted) *taint.data = NAN;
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
