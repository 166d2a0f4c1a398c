// Rounding to number formats. A block is scanned for its peak and then rounded while it is still in the cache.

FORMULA float ieee_sum(float a, float b) { return a + b; }
FORMULA float ieee_product(float a, float b) { return a * b; }
FORMULA float ieee_quotient(float a, float b) { return a / b; }
#include "../formulas/formats.h"

// A rectangle of a dense array, whose first element has the index `first`.
struct Patch {
    Index first, rows, columns, stride;
};

ALWAYS_INLINE int absmax_of(const float* x, Patch patch) {
    Ints peaks = {};
    for (Index r = 0; r < patch.rows; r++)
        for (Index c = 0; c < patch.columns; c += LANES) {
            const Ints sizes = load_first<Ints>(x + patch.first + r * patch.stride + c, patch.columns - c) & 0x7FFFFFFF;
            peaks = sizes > peaks ? sizes : peaks;
        }
    int peak = 0;
    UNROLL for (int i = 0; i < LANES; i++) peak = larger(peak, peaks[i]);
    return peak;
}

// Where the results go: floats, or else codes and each row's steps, of which there are `across`.
template <class T>
struct Rounded {
    static constexpr bool CODES = sizeof(T) == 1;
    T* data;
    float* steps;
    Index across;

    ALWAYS_INLINE void set_steps(Index top, Index rows, Index block, float step) const {
        for (Index r = top; CODES && r < top + rows; r++) steps[r * across + block] = step;
    }
};

// One over the step of an evenly spaced block, if every step of `ordinary` is exact for it, and else 0.
template <class T>
ALWAYS_INLINE float ordinary_scale(Format format, Grid grid, int peak) {
    const int lowest = Rounded<T>::CODES ? larger(least_step(format), -126) : -126;
    const int least = peak ? grid.least : 0, highest = format.rounding == RNE ? 126 : 0;
    const bool nearest_or_random = format.rounding == RNE || format.rounding == STOCHASTIC;
    const bool fits = nearest_or_random && !grid.poison && lowest <= least && least <= highest && grid.fraction < 22;
    return fits ? power_of_two(-least) : 0;
}

// `rounded`, or its code, in half the instructions. `scale` is one over the step, and `top` the most steps.
template <class T>
FORMULA auto ordinary(float scale, int top, bool stochastic, float x, float draw) {
    const float z = x * scale, shifter = 12582912.0f, shifted = z + shifter, rest = z - (shifted - shifter);
    // floor(z + draw) is one more than the nearest integer if rest >= 1 - draw, and one less if rest < -draw.
    const int n = int(bits_of(shifted) - bits_of(shifter)) + (stochastic ? (rest >= 1.0f - draw) - (rest < -draw) : 0);
    const int code = larger(smaller(n, top), -top);
    if constexpr (Rounded<T>::CODES) return code;
    else return float_of(bits_of(float(code) * float_of(2 * ONE - bits_of(scale))) | (bits_of(x) & 0x80000000u));
}

ALWAYS_INLINE int most_steps(Format format) {
    return format.fraction < 22 ? int(std::min(format.largest * power_of_two(-format.least), 8388608.0f)) : 0;
}

// out = round(x, its draw, its column in the patch).
template <class T, class Round>
ALWAYS_INLINE void round_patch(Key key, const float* __restrict x, T* __restrict out, Patch patch, Round round) {
    constexpr Index WORD = Index(1) << 32, MOST = Rounded<T>::CODES ? 1024 : WORD / 4;
    for (Index r = 0; r < patch.rows; r++)
        for (Index at = patch.first + r * patch.stride, end = at + patch.columns; at < end;) {
            // Until the low word of the index wraps, its start can move into the key, and the loop is all 32-bit.
            const int count = int(std::min({end - at, WORD - (at & (WORD - 1)), MOST}));
            const Key moved = ((key >> 32) + (Key(at) >> 32)) << 32 | Word(key + at);
            const Index column = at - (end - patch.columns);
            if constexpr (Rounded<T>::CODES) {
                int codes[MOST];  // a loop that wrote bytes would take four vectors at a time, and leave a long tail
                for (int i = 0; i < count; i++) codes[i] = round(x[at + i], uniform_at(moved, Word(i)), column + i);
                for (int i = 0; i < count; i++) out[at + i] = T(codes[i]);
            } else {
                for (int i = 0; i < count; i++) out[at + i] = round(x[at + i], uniform_at(moved, Word(i)), column + i);
            }
            at += count;
        }
}

// Round a row of evenly spaced blocks along its whole width, which suits the caches, if they are all ordinary.
template <int SCALING, bool RANDOM, class T>
inline bool round_tiles(Format format, Key key, const float* x, Rounded<T> out, Patch strip, Index width) {
    int* __restrict peaks = static_cast<int*>(scratch((2 * strip.columns + LANES) * sizeof(float)));
    float* __restrict scales = reinterpret_cast<float*>(peaks + strip.columns);
    for (Index c = 0; c < strip.columns; c++) peaks[c] = size_of(x[strip.first + c]);
    for (Index at = strip.first + strip.stride, r = 1; r < strip.rows; r++, at += strip.stride)
        for (Index c = 0; c < strip.columns; c++) peaks[c] = larger(peaks[c], size_of(x[at + c]));
    const Index row = strip.first / strip.stride;
    for (Index left = 0, block = strip.first % strip.stride / width; left < strip.columns; left += width, block++) {
        const Patch tile{left, 1, std::min(width, strip.columns - left), 0};
        const int peak = absmax_of(reinterpret_cast<float*>(peaks), tile);
        const Grid grid = grid_for(format, SCALING, peak);
        const float scale = ordinary_scale<T>(format, grid, peak);
        if (scale == 0) return false;
        for (Index c = 0; c < tile.columns; c += LANES) store(scales + left + c, splat(scale));
        out.set_steps(row, strip.rows, block, step_of(format, grid, peak));
    }
    const int top = most_steps(format);
    round_patch(key, x, out.data, strip, [=](float v, float draw, Index c) {
        return ordinary<T>(scales[c], top, RANDOM, v, draw);
    });
    return true;
}

template <int SCALING, bool RANDOM, class T>
inline void round_all(In<3> x, Index height, Index width, Format format, Key key, T* data, float* steps) {
    constexpr bool CODES = Rounded<T>::CODES, SHARED = SCALING >= BFP_EXPONENT;
    if constexpr (SCALING > (CODES ? BFP_EXPONENT : UNSCALED))
        if (format.scaling != SCALING) return round_all<SCALING - 1, RANDOM>(x, height, width, format, key, data, steps);
    constexpr Index PIECE = 16384;
    const bool one_row = height == 1 && x.shape[2] % width == 0;  // where the rows end makes no difference
    const Index R = one_row ? 1 : x.shape[1], C = one_row ? x.size() : x.shape[2];
    const Index down = ceil_div(R, height), across = ceil_div(C, width), blocks = x.size() / (R * C) * down * across;
    const Rounded<T> out{data, steps, across};
    // Values that all lie in the lowest binade, as MXINT8's do, are evenly spaced.
    const bool even = SCALING == BFP_EXPONENT || (SHARED && std::ldexp(format.largest, -format.least - format.fraction) < 2);
    const double cycles = 2.0 * x.size();
    const auto block = [=](Index n) {
        const Index top = n / across % down * height, left = n % across * width;
        const Index first = (n / (across * down) * R + top) * C + left;
        return Patch{first, std::min(height, R - top), std::min(width, C - left), C};
    };
    const auto finish = [=](Patch patch, int peak) __attribute__((noinline)) {
        const Grid grid = grid_for(format, SCALING, peak);
        const float scale = even ? ordinary_scale<T>(format, grid, peak) : 0, step = CODES ? step_of(format, grid, peak) : 0;
        const int top = even ? most_steps(format) : 0;
        if (CODES && patch.columns && patch.first % C % width == 0)
            out.set_steps(patch.first / C, patch.rows, patch.first % C / width, step);
        const auto quick = [=](float v, float draw, Index) { return ordinary<T>(scale, top, RANDOM, v, draw); };
        if (scale != 0) return round_patch(key, x.data, data, patch, quick);
        round_patch(key, x.data, data, patch, [=](float v, float draw, Index) {
            if constexpr (CODES) return code_of(rounded(grid, SCALING, RANDOM, v, draw), step);
            else return rounded(grid, SCALING, RANDOM, v, draw);
        });
    };
    if (SCALING == UNSCALED)
        return parallel_runs(x.size(), cycles, [&](Index begin, Index end) { finish({begin, 1, end - begin, 0}, 0); });
    if (width <= 4 * PIECE)
        return parallel_runs(blocks, cycles, [&](Index begin, Index end) {
            const Index most = std::max<Index>(1, 1024 / width);
            for (Index n = begin, count; n < end; n += count) {
                count = std::min({end - n, across - n % across, most});
                Patch strip = block(n);
                strip.columns = std::min(count * width, C - n % across * width);
                if constexpr (SHARED)
                    if (even && count > 1 && round_tiles<SCALING, RANDOM>(format, key, x.data, out, strip, width)) continue;
                for (Index left = 0; left < strip.columns; left += width) {
                    const Patch patch{strip.first + left, strip.rows, std::min(width, strip.columns - left), C};
                    finish(patch, absmax_of(x.data, patch));
                }
            }
        });
    // A long block is cut up, so that all the threads can work on it.
    const Index pieces = ceil_div(width, PIECE);
    const auto piece = [=](Index n) {
        const Patch whole = block(n / pieces);
        const Index left = n % pieces * PIECE;
        return Patch{whole.first + left, whole.rows, std::clamp<Index>(whole.columns - left, 0, PIECE), C};
    };
    std::vector<int> peaks(blocks * pieces);
    parallel(blocks * pieces, cycles / 8, [&](Index n) { peaks[n] = absmax_of(x.data, piece(n)); });
    for (Index n = 0; n < blocks * pieces; n++) peaks[n - n % pieces] = larger(peaks[n - n % pieces], peaks[n]);
    parallel(blocks * pieces, cycles, [&](Index n) { finish(piece(n), peaks[n - n % pieces]); });
}

template <class T>
inline void round_checked(In<3> x, Index height, Index width, FormatFields fields, Key key, View<T, 3> out, Out<3> steps) {
    const auto [scaling, rounding, fraction, least, largest, overflow, daz, eps, half] = fields;
    const Format format{scaling, rounding, fraction, least, largest, overflow, daz, eps, half};
    expect("x", x, x.shape);
    expect("out", out, x.shape);
    require(height > 0 && width > 0, "height and width must be positive");
    require(UNSCALED <= scaling && scaling <= MX_EXPONENT, "format.scaling must be from 0 to 3");
    require(RNE <= rounding && rounding <= STOCHASTIC, "format.rounding must be from 0 to 6");
    height = std::min(height, x.shape[1]), width = std::min(width, std::max<Index>(x.shape[2], 1));
    if (Rounded<T>::CODES) {
        expect("steps", steps, {x.shape[0], x.shape[1], ceil_div(x.shape[2], width)});
        const bool fits = -7 <= least && least < 0 && 0 < largest && std::ldexp(largest, -least) <= 127;
        require(scaling >= BFP_EXPONENT && fits, "format must be BFP or MX, with at most 127 steps");
    }
    if (x.size() == 0) return;
    specialized(rounding == STOCHASTIC, [&](auto random) {
        round_all<MX_EXPONENT, decltype(random)::value>(x, height, width, format, key, out.data, steps.data);
    });
}

inline void round_blocks(In<3> x, Index height, Index width, FormatFields format, Key key, Out<3> out) {
    round_checked(x, height, width, format, key, out, {});
}

inline void encode_blocks(In<3> x, Index height, Index width, FormatFields format, Key key, CodesOut<3> codes, Out<3> steps) {
    round_checked(x, height, width, format, key, codes, steps);
}

inline void scale_codes(CodesIn<2> codes, bool is_signed, View<const Index, 1> edges, In<2> scales, Out<2> out) {
    const Index R = out.shape[0], K = out.shape[1], J = scales.shape[1];
    expect("codes", codes, {R, K});
    expect("edges", edges, {J + 1});
    expect("scales", scales, {R, J}, STRIDED);
    expect("out", out, {R, K});
    const Index* edge = edges.data;
    require(edge[0] == 0 && edge[J] == K && std::is_sorted(edge, edge + J + 1), "edges must rise from 0 to the row's length");
    parallel_runs(R, 0.3 * out.size(), [=](Index begin, Index end) {
        float* __restrict each = static_cast<float*>(scratch((K + LANES) * sizeof(float)));
        const int sign = is_signed ? 128 : 0;
        for (Index r = begin; r < end; r++) {
            for (Index j = 0; j < J; j++)
                for (Index k = edge[j]; k < edge[j + 1]; k += LANES) store(each + k, splat(*scales.at(r, j)));
            const std::uint8_t* __restrict from = codes.at(r);
            float* __restrict to = out.at(r);
            Index k = 0;
            for (; k + LANES <= K; k += LANES)
                store(to + k, __builtin_convertvector((Ints(widened(from + k)) ^ sign) - sign, Floats) * load(each + k));
            for (; k < K; k++) to[k] = float((from[k] ^ sign) - sign) * each[k];
        }
    });
}
