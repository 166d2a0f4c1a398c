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

template <int SCALING, bool RANDOM>
ALWAYS_INLINE void round_patch(const Grid grid, Key key, const float* __restrict x, float* __restrict out, Patch patch) {
    constexpr Index WORD = Index(1) << 32;
    for (Index r = 0; r < patch.rows; r++)
        for (Index at = patch.first + r * patch.stride, end = at + patch.columns; at < end;) {
            // Until the low word of the index wraps, its start can move into the key, and the loop is all 32-bit.
            const int count = int(std::min({end - at, WORD - (at & (WORD - 1)), WORD / 4}));
            const Key moved = ((key >> 32) + (Key(at) >> 32)) << 32 | Word(key + at);
            for (int i = 0; i < count; i++)
                out[at + i] = rounded(grid, SCALING, RANDOM, x[at + i], RANDOM ? uniform_at(moved, Word(i)) : 0.0f);
            at += count;
        }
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
        return Patch{(n / (across * down) * R + top) * C + left, std::min(height, R - top), std::min(width, C - left), C};
    };
    const auto finish = [=](Patch patch, int peak) __attribute__((noinline)) {
        round_patch<SCALING, RANDOM>(grid_for(format, SCALING, peak), key, x.data, out, patch);
    };
    if (SCALING == UNSCALED)
        return parallel_runs(x.size(), cycles, [&](Index begin, Index end) { finish({begin, 1, end - begin, 0}, 0); });
    if (width <= 4 * PIECE)
        return parallel_runs(blocks, cycles, [&](Index begin, Index end) {
            for (Index n = begin; n < end; n++) {
                const Patch patch = block(n);
                finish(patch, peak_of(x.data, patch));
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
