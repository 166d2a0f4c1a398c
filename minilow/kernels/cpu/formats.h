// Rounding to number formats. A block is scanned for its peak and then rounded while it is still in the cache.

FORMULA float ieee_sum(float a, float b) { return a + b; }
FORMULA float ieee_product(float a, float b) { return a * b; }
FORMULA float ieee_quotient(float a, float b) { return a / b; }
#include "../formulas/formats.h"

// A rectangle of a dense array, whose first element has the index `first`.
struct Patch {
    Index first, rows, columns, stride;
};

ALWAYS_INLINE int peak_of(const float* x, Patch patch) {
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

// Whether every step of `ordinary_bfp` is exact for this block.
ALWAYS_INLINE bool is_ordinary(Format format, Grid grid) {
    const bool nearest_or_random = format.rounding == RNE || format.rounding == STOCHASTIC;
    return nearest_or_random && !grid.poison && -126 <= grid.least && grid.least <= 0 && grid.fraction < 22;
}

// `rounded` for BFP in half the instructions. `scale` is one over the step, and `top` the most steps.
FORMULA float ordinary_bfp(float scale, float top, bool stochastic, float x, float draw) {
    const float z = x * scale, shifter = 12582912.0f, nearest = (z + shifter) - shifter, rest = z - nearest;
    // floor(z + draw) is one more than `nearest` if rest >= 1 - draw, and one less if rest < -draw.
    const int n = int(nearest) + (stochastic ? (rest >= 1.0f - draw) - (rest < -draw) : 0);
    const float steps = float_of(smaller(size_of(float(n)), size_of(top)));
    return float_of(bits_of(steps * float_of(2 * ONE - bits_of(scale))) | (bits_of(x) & 0x80000000u));
}

// out = round(x, its draw, its column in the patch).
template <class Round>
ALWAYS_INLINE void round_patch(Key key, const float* __restrict x, float* __restrict out, Patch patch, Round round) {
    constexpr Index WORD = Index(1) << 32;
    for (Index r = 0; r < patch.rows; r++)
        for (Index at = patch.first + r * patch.stride, end = at + patch.columns; at < end;) {
            // Until the low word of the index wraps, its start can move into the key, and the loop is all 32-bit.
            const int count = int(std::min({end - at, WORD - (at & (WORD - 1)), WORD / 4}));
            const Key moved = ((key >> 32) + (Key(at) >> 32)) << 32 | Word(key + at);
            const Index column = at - (end - patch.columns);
            for (int i = 0; i < count; i++) out[at + i] = round(x[at + i], uniform_at(moved, Word(i)), column + i);
            at += count;
        }
}

// Round a row of BFP tiles along its whole width, which suits the caches, if they are all ordinary.
template <bool RANDOM>
inline bool round_tiles(Format format, Key key, const float* x, float* out, Patch strip, Index width) {
    int* __restrict peaks = static_cast<int*>(scratch(2 * strip.columns * sizeof(float)));
    float* __restrict scales = reinterpret_cast<float*>(peaks + strip.columns);
    std::fill_n(peaks, strip.columns, 0);
    for (Index at = strip.first, r = 0; r < strip.rows; r++, at += strip.stride)
        for (Index c = 0; c < strip.columns; c++) peaks[c] = larger(peaks[c], size_of(x[at + c]));
    for (Index left = 0; left < strip.columns; left += width) {
        const Patch tile{left, 1, std::min(width, strip.columns - left), 0};
        const Grid grid = grid_for(format, BFP_EXPONENT, peak_of(reinterpret_cast<float*>(peaks), tile));
        if (!is_ordinary(format, grid)) return false;
        std::fill_n(scales + left, tile.columns, power_of_two(-grid.least));
    }
    const float top = format.largest * power_of_two(-format.least);
    round_patch(key, x, out, strip, [=](float v, float draw, Index c) {
        return ordinary_bfp(scales[c], top, RANDOM, v, draw);
    });
    return true;
}

template <int SCALING, bool RANDOM>
inline void round_all(In<3> x, Index height, Index width, Format format, Key key, float* out) {
    if constexpr (SCALING > 0)
        if (format.scaling != SCALING) return round_all<SCALING - 1, RANDOM>(x, height, width, format, key, out);
    constexpr Index PIECE = 16384;
    const Index R = x.shape[1], C = x.shape[2], down = ceil_div(R, height), across = ceil_div(C, width);
    const Index blocks = x.shape[0] * down * across;
    const double cycles = 2.0 * x.size();
    const auto block = [=](Index n) {
        const Index top = n / across % down * height, left = n % across * width;
        const Index first = (n / (across * down) * R + top) * C + left;
        return Patch{first, std::min(height, R - top), std::min(width, C - left), C};
    };
    const auto finish = [=](Patch patch, int peak) __attribute__((noinline)) {
        const Grid grid = grid_for(format, SCALING, peak);
        const float scale = power_of_two(-grid.least), top = format.largest * power_of_two(-format.least);
        const auto ordinary = [=](float v, float draw, Index) { return ordinary_bfp(scale, top, RANDOM, v, draw); };
        const auto general = [=](float v, float draw, Index) { return rounded(grid, SCALING, RANDOM, v, draw); };
        if (SCALING == BFP_EXPONENT && is_ordinary(format, grid)) return round_patch(key, x.data, out, patch, ordinary);
        round_patch(key, x.data, out, patch, general);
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
                if (SCALING == BFP_EXPONENT && count > 1 && height > 1 &&
                    round_tiles<RANDOM>(format, key, x.data, out, strip, width))
                    continue;
                for (Index left = 0; left < strip.columns; left += width) {
                    const Patch patch{strip.first + left, strip.rows, std::min(width, strip.columns - left), C};
                    finish(patch, peak_of(x.data, patch));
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
    parallel(blocks * pieces, cycles / 8, [&](Index n) { peaks[n] = peak_of(x.data, piece(n)); });
    for (Index n = 0; n < blocks * pieces; n++) peaks[n - n % pieces] = larger(peaks[n - n % pieces], peaks[n]);
    parallel(blocks * pieces, cycles, [&](Index n) { finish(piece(n), peaks[n - n % pieces]); });
}

inline void round_blocks(In<3> x, Index height, Index width, FormatFields fields, Key key, Out<3> out) {
    const auto [scaling, rounding, fraction, least, largest, overflow, daz, eps, half] = fields;
    const Format format{scaling, rounding, fraction, least, largest, overflow, daz, eps, half};
    expect("x", x, x.shape);
    expect("out", out, x.shape);
    require(height > 0 && width > 0, "height and width must be positive");
    require(UNSCALED <= scaling && scaling <= MX_EXPONENT, "format.scaling must be from 0 to 3");
    require(RNE <= rounding && rounding <= STOCHASTIC, "format.rounding must be from 0 to 6");
    if (x.size() == 0) return;
    height = std::min(height, x.shape[1]), width = std::min(width, x.shape[2]);
    specialized(rounding == STOCHASTIC, [&](auto random) {
        round_all<MX_EXPONENT, decltype(random)::value>(x, height, width, format, key, out.data);
    });
}
