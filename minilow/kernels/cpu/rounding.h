// Rounding to a step times a whole number.

// SSE2 cannot round, and calls to the C library would keep the loops from vectorising.
#if defined(__x86_64__)
constexpr bool CAN_ROUND = LANES > 4;
#else
constexpr bool CAN_ROUND = true;
#endif

FORMULA float nearest_whole(float x) {
    if (CAN_ROUND) return __builtin_rintf(x);
    const float size = magnitude(x), shifter = size < 8388608.0f ? 8388608.0f : 0.0f;  // 2^23
    return float_of(bits_of((size + shifter) - shifter) | (bits_of(x) & 0x80000000u));
}
FORMULA float whole_below(float x) {
    return CAN_ROUND ? __builtin_floorf(x) : nearest_whole(x) - (nearest_whole(x) > x ? 1.0f : 0.0f);
}
#include "../formulas/rounding.h"

ALWAYS_INLINE Floats vector_below(Floats v) {
#ifdef VECTOR_FLOOR
    return VECTOR_FLOOR(v);
#else
    const Floats nearest = (v + SHIFTER) - SHIFTER;  // which is far enough, since levels are bytes
    return select(nearest > v, nearest - 1, nearest);
#endif
}

// Rows are cut into pieces, so that all the threads can work on a long one.
constexpr Index ROW_PIECE = 16384;

inline void row_absmax(In<2> x, Out<1> out) {
    const Index R = x.shape[0], K = x.shape[1], pieces = ceil_div(K, ROW_PIECE);
    expect("x", x, x.shape);
    expect("out", out, {R});
    std::vector<int> peaks(R * pieces);
    parallel_runs(R * pieces, 0.1 * x.size(), [&](Index begin, Index end) {
        for (Index n = begin; n < end; n++) {
            const Index left = n % pieces * ROW_PIECE;
            peaks[n] = absmax_of(x.data, {n / pieces * K + left, 1, std::min(ROW_PIECE, K - left), 0});
        }
    });
    for (Index r = 0; r < R; r++) {
        int peak = 0;
        for (Index n = r * pieces; n < (r + 1) * pieces; n++) peak = larger(peak, peaks[n]);
        out.data[r] = float_of(peak);
    }
}

// Round the elements from `at` to `stop`, and return whether any gave NaN. `draws` has the key's first ones.
template <int ROUNDING, bool WRAPS, class T>
__attribute__((noinline)) bool round_run(Ladder ladder, float step, Key key, const float* __restrict draws,
                                         const float* __restrict x, T* __restrict out, Index at, Index stop) {
    constexpr bool RANDOM = ROUNDING == STOCHASTIC;
    int top = 0;
    for (Index count; at < stop; at += count) {
        const Index phase = at % DRAW_PERIOD;
        const float shift = uniform_at(key, DRAW_PERIOD + at / DRAW_PERIOD);
        count = RANDOM ? std::min(stop - at, DRAW_PERIOD - phase) : stop - at;
        for (Index i = 0; i < count; i++) {
            const float draw = RANDOM ? difference_of(draws[phase + i], shift) : 0;
            const float n = level_of(ladder, ROUNDING, WRAPS, x[at + i], draw);
            top = larger(top, size_of(n));
            if constexpr (sizeof(T) == 1) out[at + i] = code_of(n);
            else out[at + i] = (n - ladder.zero) * step;
        }
    }
    return top > INFINITE;
}

template <class T, bool WRAPS = true>
inline auto round_run_for(Levels levels) {
    if constexpr (WRAPS)
        if (!levels.wraps) return round_run_for<T, false>(levels);
    if (levels.rounding == RNE) return round_run<RNE, WRAPS, T>;
    return levels.rounding == STOCHASTIC ? round_run<STOCHASTIC, WRAPS, T> : round_run<OUTWARDS, WRAPS, T>;
}

inline void round_to_levels(In<2> x, In<1> step, MaybeIn<1> zero, LevelFields fields, Key key, Maybe<float, 2> values,
                            Maybe<std::uint8_t, 2> codes, Out<1> nan_flags) {
    const auto [low, high, rounding, wraps, gain] = fields;
    const Levels levels{low, high, rounding, wraps, gain};
    const Index R = x.shape[0], K = x.shape[1], S = step.shape[0], pieces = ceil_div(K, ROW_PIECE);
    expect("x", x, x.shape);
    expect("step", step, step.shape);
    expect("zero", zero, step.shape);
    expect("values", values, x.shape);
    expect("codes", codes, x.shape);
    expect("nan_flags", nan_flags, {R});
    require(values.given != codes.given, "one of values and codes must be given");
    require(R == 0 || (S > 0 && R % S == 0), "the number of steps must divide that of the rows");
    require(-(1 << 24) <= low && low <= high && high <= 1 << 24, "the levels must rise, within 2^24 of 0");
    require(RNE <= rounding && rounding <= OUTWARDS, "levels.rounding must be from 0 to 7");
    float draws[DRAW_PERIOD];
    const int drawn = rounding == STOCHASTIC ? int(std::min<Index>(x.size(), DRAW_PERIOD)) : 0;
    for (int i = 0; i < drawn; i++) draws[i] = uniform_at(key, Word(i));
    const auto to_codes = round_run_for<std::uint8_t>(levels);
    const auto to_values = round_run_for<float>(levels);
    std::vector<char> saw_nan(R * pieces);
    parallel_runs(R * pieces, 0.5 * x.size(), [&](Index begin, Index end) {
        for (Index n = begin; n < end; n++) {
            const Index row = n / pieces, which = row / (R / S), at = row * K + n % pieces * ROW_PIECE;
            const Index stop = std::min(at + ROW_PIECE, (row + 1) * K);
            const float s = step.data[which];
            const Ladder ladder = ladder_for(levels, s, zero ? zero.data[which] : 0.0f);
            saw_nan[n] = codes ? to_codes(ladder, s, key, draws, x.data, codes.data, at, stop)
                               : to_values(ladder, s, key, draws, x.data, values.data, at, stop);
        }
    });
    std::fill_n(nan_flags.data, R, 1.0f);
    for (Index n = 0; n < R * pieces; n++)
        if (saw_nan[n]) nan_flags.data[n / pieces] = float_of(QUIET_NAN);
}

// Round x * (a * factors) to the levels within `high` of 0.
template <bool RANDOM>
__attribute__((noinline)) void round_products(const float* x, float a, const float* factors, float step, int high,
                                              const float* draws, float shift, std::uint8_t* codes, Index count) {
    constexpr int ROUNDING = RANDOM ? STOCHASTIC : RNE;
    const Ladder ladder = ladder_for({-high, high, ROUNDING, false, 1}, step, 0);
    Index at = 0;
    for (const bool finite = size_of(step) < INFINITE; finite && at + 4 * LANES <= count; at += 4 * LANES) {
        Floats levels[4];
        UNROLL for (int j = 0; j < 4; j++) {
            const Index i = at + j * LANES;
            Floats v = load(x + i) * (a * load(factors + i)) / ladder.divisor;
            if (RANDOM) {
                const Floats whole = vector_below(v), draw = load(draws + i) - shift;
                v = whole + Floats(Ints(splat(1)) & (v - whole > draw - vector_below(draw)));
            }
            levels[j] = clamped_vector(v, ladder.low, ladder.high);
        }
        store(codes + at, rounded_bytes(levels, true));
    }
    for (; at < count; at++)
        codes[at] = code_of(level_of(ladder, ROUNDING, false, x[at] * (a * factors[at]), difference_of(draws[at], shift)));
}

inline void round_product(In<2> x, In<1> outer, In<1> inner, MaybeIn<1> absmax, int high, bool stochastic, Key key,
                          CodesOut<2> codes, Out<1> step) {
    constexpr Index PIECE = DRAW_PERIOD;
    const Index R = x.shape[0], C = x.shape[1], size = x.size(), pieces = ceil_div(size, PIECE);
    expect("x", x, x.shape);
    expect("outer", outer, outer.shape);
    inner = broadcast("inner", inner, {C});
    expect("codes", codes, x.shape);
    expect("absmax", absmax, {C});
    expect("step", step, {1});
    require(size > 0 && outer.size() > 0 && R % outer.size() == 0, "x must not be empty, and outer must divide its rows");
    require(0 < high && high < 128, "high must be from 1 to 127");
    std::vector<float> repeated(C + PIECE + LANES);  // so that a piece may start in any column
    for (Index i = 0, c = 0; i < C + PIECE; i++, c = c + 1 == C ? 0 : c + 1) repeated[i] = *inner.at(c);
    // Call take(first element, how many, their outer factor, their inner ones) on the runs of some pieces.
    const auto each_run = [&, reach = size / outer.size()](Index begin, Index end, const auto& take) INLINED {
        for (Index at = begin * PIECE, count; at < std::min(size, end * PIECE); at += count) {
            count = std::min(PIECE - at % PIECE, reach - at % reach);
            take(at, count, outer.data[at / reach], repeated.data() + at % C);
        }
    };
    std::vector<int> sizes(pieces);
    if (absmax && outer.size() == 1)
        for (Index c = 0; c < C; c++) sizes[0] = larger(sizes[0], size_of(absmax.data[c] * (*outer.data * repeated[c])));
    else
        parallel_runs(pieces, 0.15 * size, [&](Index begin, Index end) {
            each_run(begin, end, [&](Index at, Index count, float a, const float* factors) INLINED {
                int most = sizes[begin];
                for (Index i = 0; i < count; i++) most = larger(most, size_of(x.data[at + i] * (a * factors[i])));
                sizes[begin] = most;
            });
        });
    const float s = *step.data = float_of(*std::max_element(sizes.begin(), sizes.end())) / float(high);
    float draws[PIECE];
    for (int i = 0; i < PIECE; i++) draws[i] = uniform_at(key, Word(i));
    specialized(stochastic, [&](auto random) {
        parallel_runs(pieces, 0.5 * size, [&](Index begin, Index end) {
            each_run(begin, end, [&](Index at, Index count, float a, const float* factors) INLINED {
                const float shift = uniform_at(key, DRAW_PERIOD + at / PIECE);
                round_products<random>(x.data + at, a, factors, s, high, draws + at % PIECE, shift, codes.data + at, count);
            });
        });
    });
}

inline void levels_gradient(In<2> x, In<2> g, In<1> step, MaybeIn<1> zero, int low, int high, Out<2> gx, Out<2> sums) {
    const Index R = x.shape[0], K = x.shape[1], chunks = ceil_div(K, CHUNK);
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("step", step, {R});
    expect("zero", zero, {R});
    expect("gx", gx, x.shape);
    expect("sums", sums, {R, chunks});
    parallel_runs(R * chunks, 0.5 * x.size(), [=](Index begin, Index end) {
        for (Index n = begin; n < end; n++) {
            const Index row = n / chunks, left = n % chunks * CHUNK, count = std::min(CHUNK, K - left);
            const float *values = x.at(row, left), *weights = g.at(row, left);
            const float s = step.data[row], z = zero ? zero.data[row] : 0.0f, lo = float(low), hi = float(high);
            float *target = gx.at(row, left), terms[CHUNK];
            for (Index k = 0; k < count; k++) {
                const LevelGradient found = level_gradient(values[k], weights[k], s, z, lo, hi);
                target[k] = found.of_x, terms[k] = found.of_step;
            }
            Sum16 sum;
            for (Index k = 0; k < count; k += 16)
    UNROLL for (int j = 0; j < 16; j += LANES) sum.parts[j / LANES] += load_first(terms + k + j, count - k - j);
            sums.data[n] = sum.total();
        }
    });
}
