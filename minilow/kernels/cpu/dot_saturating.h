// Integers x integers in an accumulator that saturates, so that the terms must be added one by one.
// They are whole numbers held as floats, whose minimum and maximum every family has: float32 holds each sum of up to
// 24 bits, and float64 the others.

typedef double Doubles __attribute__((vector_size(4 * LANES)));
typedef float FewFloats __attribute__((vector_size(2 * LANES)));

// A Vector of T has as many lanes as one of Narrow, which holds floats.
template <class T, class Vector, class Narrow>
struct Saturating {
    using Term = T;
    static constexpr Index HEIGHT = 6, VECTORS = 2, WIDE = sizeof(Vector) / sizeof(T), WIDTH = VECTORS * WIDE;

    // out = the sums of R rows of a, each of taps x channels, by WIDTH columns of b, which has the taps innermost.
    template <int R>
    static __attribute__((noinline)) void tile(const T* a, Index channels, Index K, const float* b, Index pitch,
                                               T limit, float (*out)[WIDTH]) {
        const Vector low = Vector{} - limit, high = Vector{} + (limit - 1);
        Vector sums[R][VECTORS] = {};
        for (Index k = 0, at = 0; k < K; k++, b += pitch, at += at + channels < K ? channels : channels + 1 - K)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const Vector column = __builtin_convertvector(load<Narrow>(b + v * WIDE), Vector);
                UNROLL for (int r = 0; r < R; r++) {
                    Vector sum = sums[r][v] + a[r * K + at] * column;
                    sum = sum > low ? sum : low;
                    sums[r][v] = sum < high ? sum : high;
                }
            }
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) store(out[r] + v * WIDE, __builtin_convertvector(sums[r][v], Narrow));
    }
};

// Write what window m of matrix g reads, minus `zero`.
template <class T>
inline void read_window(const CodesIn<5>& a, const Window& w, Index g, Index m, bool is_signed, T zero, T fill, T* to) {
    const Index C = a.shape[4], row = m % w.count / w.h.count, column = m % w.h.count;
    const int flip = is_signed ? 128 : 0;
    for (Index u = 0; u < w.v.ksize; u++)
        for (Index t = 0; t < w.h.ksize; t++, to += C) {
            const Index y = place(w.v, row, u), x = place(w.h, column, t);
            if (y < 0 || x < 0) {
                std::fill_n(to, C, fill);
                continue;
            }
            const std::uint8_t* __restrict codes = a.at(g, m / w.count, y, x);
            for (Index c = 0; c < C; c++) to[c] = T((codes[c] ^ flip) - flip) - zero;
        }
}

inline void dot_saturating(CodesIn<5> a, Axes axes, int fill, SpanFields a_span, MaybeIn<1> a_zero, In<3> b, int bits,
                           In<2> a_factor, In<2> b_factor, MaybeIn<2> bias, Out<3> out) {
    const Window w(axes);
    const Index G = a.shape[0], M = a.shape[1] * w.count, K = w.taps * a.shape[4], N = out.shape[2];
    expect("a", a, {G, a.shape[1], w.v.size, w.h.size, a.shape[4]}, ROWS);
    expect("a_zero", a_zero, {1});
    expect("b", b, {G, K, round_up(N, 32)}, ROWS);
    expect("out", out, {G, M, N}, ROWS);
    require(1 <= bits && bits <= 32, "bits must be from 1 to 32");
    a_factor = broadcast("a_factor", a_factor, {G, M}), b_factor = broadcast("b_factor", b_factor, {G, N});
    bias = broadcast("bias", bias, {G, N});
    const bool is_signed = CodeSpan(a_span).low < 0;
    specialized(bits <= 24, [&](auto is_short) {
        using S = std::conditional_t<is_short, Saturating<float, Floats, Floats>, Saturating<double, Doubles, FewFloats>>;
        using T = typename S::Term;
        const T zero = a_zero ? *a_zero.data : 0, limit = T(Index(1) << (bits - 1));
        const Index down = ceil_div(M, S::HEIGHT);
        parallel_runs(G * down, 2.0 * G * M * K * ceil_div(N, S::WIDE), [&](Index begin, Index end) {
            T* rows = static_cast<T*>(scratch((S::HEIGHT * K + 2 * N) * sizeof(T)));
            float *factors = reinterpret_cast<float*>(rows + S::HEIGHT * K), *biases = factors + N;
            for (Index task = begin; task < end; task++) {
                const Index g = task / down, top = task % down * S::HEIGHT, height = std::min(S::HEIGHT, M - top);
                for (Index n = 0; (task == begin || !top) && n < N; n++)
                    factors[n] = *b_factor.at(g, n), biases[n] = bias ? *bias.at(g, n) : -0.0f;  // which changes no sum
                for (Index r = 0; r < height; r++) read_window(a, w, g, top + r, is_signed, zero, T(fill), rows + r * K);
                for (Index left = 0; left < N; left += S::WIDTH) {
                    float sums[S::HEIGHT][S::WIDTH];
                    const float* columns = b.at(g, 0, left);
                    if (height == S::HEIGHT) S::template tile<S::HEIGHT>(rows, a.shape[4], K, columns, b.stride[1], limit, sums);
                    for (Index r = 0; r < height; r++) {
                        if (height < S::HEIGHT) S::template tile<1>(rows + r * K, a.shape[4], K, columns, b.stride[1], limit, sums + r);
                        const float factor = *a_factor.at(g, top + r);
                        float* to = out.at(g, top + r, left);
                        for (Index c = 0; c < std::min(S::WIDTH, N - left); c++)
                            to[c] = times_both(float(sums[r][c]), factor, factors[left + c]) + biases[left + c];
                    }
                }
            }
        });
    });
}
