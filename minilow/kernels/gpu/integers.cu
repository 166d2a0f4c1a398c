// Products of integer codes. reference/integers.py defines each kernel.
//
// Codes minus their zeros are held doubled, which makes halves whole. So a sum is four times its value.
#include "../formulas/windows.h"
#include "subnormals.h"

KERNEL void widen_bits(const u32* words, bool is_signed, u8* out, i64 size, i64 length, i64 width) {
    FOR_EACH(i, size) {
        const i64 k = i % length;
        out[i] = words[i / length * width + k / 32] >> k % 32 & 1 ? 1 : is_signed ? 255 : 0;
    }
}

FORMULA int value_of(u8 code, bool is_signed) { return is_signed ? (int)(i8)code : (int)code; }

FORMULA float times_both(float sum, float a, float b) {
    const float first = ieee_product(sum, a);
    return (bits_of(first) & 0x7FFFFFFFu) == 0x7F800000u ? ieee_product(ieee_product(sum, b), a)
                                                         : ieee_product(first, b);
}

// The images (G, B, H, W, C) of the first operand.
struct Images {
    i64 channels;
    int fill;
    bool is_signed;
};

// Twice what one tap of a window reads in one channel.
FORMULA int doubled(const u8* a, Strides as, Images x, Axis v, Axis h, int twice_zero, i64 window, i64 tap,
                    i64 channel) {
    const i64 line = window / h.count;
    const i64 row = place(v, line % v.count, tap / h.ksize), column = place(h, window % h.count, tap % h.ksize);
    if (row < 0 || column < 0) return 2 * x.fill;
    const u8 code = a[line / v.count * as.s1 + row * as.s2 + column * as.s3 + channel * as.s4];
    return 2 * value_of(code, x.is_signed) - twice_zero;
}

// G matrices of M x N sums of K terms, in `blocks` blocks.
struct Sizes {
    i64 M, N, K, blocks;
};

// A block of threads computes 32 x 32 results, and a thread 4 x 4 of them.
constexpr int SIDE = 32, DEPTH = 64, THREADS = 64, EACH = 4, SPAN = SIDE / EACH;

KERNEL void __launch_bounds__(THREADS)
    dot_codes(const u8* a, Strides as, Images x, Axis v, Axis h, bool transposed, const u8* b, Strides bs,
              bool b_signed, OPTIONAL const float* a_zero, OPTIONAL const float* b_zero, Strides zs, int wrap,
              OPTIONAL const i64* edges, OPTIONAL const float* a_blocks, Strides aks, OPTIONAL const float* b_blocks,
              Strides bks, const float* a_factor, Strides afs, const float* b_factor, Strides bfs,
              OPTIONAL const float* bias, Strides cs, float* out, Strides os, Sizes size) {
    __shared__ i16 a_slice[DEPTH][SIDE + 2], b_slice[DEPTH][SIDE + 2];
    const i64 across = (size.N + SIDE - 1) / SIDE, down = (size.M + SIDE - 1) / SIDE, tile = blockIdx.x;
    const i64 g = tile / (across * down), top = tile / across % down * SIDE, left = tile % across * SIDE;
    const int row = threadIdx.x / SPAN, column = threadIdx.x % SPAN, twice_zero = a_zero ? (int)(2 * *a_zero) : 0;
    const bool busy = top + row < size.M && left + column < size.N;

    float totals[EACH * EACH] = {};
    for (i64 j = 0; j < size.blocks; ++j) {
        const i64 end = edges ? edges[j + 1] : size.K;
        i64 sums[EACH * EACH] = {};
        for (i64 first = edges ? edges[j] : 0; first < end; first += DEPTH) {
            const int depth = (int)min(end - first, (i64)DEPTH);
            for (int i = threadIdx.x; i < SIDE * depth; i += THREADS) {
                const int r = i / depth, d = i % depth;
                const i64 k = first + d, m = top + r, n = left + r, window = transposed ? k : m,
                          at = transposed ? m : k;
                const i64 tap = at / x.channels, channel = at % x.channels;
                a_slice[d][r] = m < size.M ? doubled(a + g * as.s0, as, x, v, h, twice_zero, window, tap, channel) : 0;
                const int zero = b_zero && n < size.N ? (int)(2 * b_zero[g * zs.s0 + n * zs.s1]) : 0;
                b_slice[d][r] = n < size.N ? 2 * value_of(b[g * bs.s0 + n * bs.s1 + k * bs.s2], b_signed) - zero : 0;
            }
            __syncthreads();
            int parts[EACH * EACH] = {};
            for (int d = 0; busy && d < depth; ++d)
#pragma unroll
                for (int e = 0; e < EACH * EACH; ++e)
                    parts[e] += a_slice[d][row + e / EACH * SPAN] * b_slice[d][column + e % EACH * SPAN];
#pragma unroll
            for (int e = 0; e < EACH * EACH; ++e) sums[e] += parts[e];
            __syncthreads();
        }
#pragma unroll
        for (int e = 0; e < EACH * EACH; ++e) {
            const i64 m = top + row + e / EACH * SPAN, n = left + column + e % EACH * SPAN;
            if (m >= size.M || n >= size.N) continue;
            const int spare = wrap ? 62 - wrap : 0;
            const float sum = (float)((i64)((u64)sums[e] << spare) >> spare) * 0.25f;
            if (!edges) {
                totals[e] = sum;
                continue;
            }
            const float of_a = a_blocks[g * aks.s0 + m * aks.s1 + j * aks.s2],
                        of_b = b_blocks[g * bks.s0 + j * bks.s1 + n * bks.s2];
            totals[e] = ieee_sum(totals[e], times_both(sum, of_a, of_b));
        }
    }
#pragma unroll
    for (int e = 0; e < EACH * EACH; ++e) {
        const i64 m = top + row + e / EACH * SPAN, n = left + column + e % EACH * SPAN;
        if (m >= size.M || n >= size.N) continue;
        const float y = times_both(totals[e], a_factor[g * afs.s0 + m * afs.s1], b_factor[g * bfs.s0 + n * bfs.s1]);
        out[g * os.s0 + m * os.s1 + n * os.s2] = bias ? ieee_sum(y, bias[g * cs.s0 + n * cs.s1]) : y;
    }
}

// A thread adds up one result.
KERNEL void dot_saturating(const u8* a, Strides as, Images x, Axis v, Axis h, OPTIONAL const float* a_zero,
                           const float* b, Strides bs, i64 limit, const float* a_factor, Strides afs,
                           const float* b_factor, Strides bfs, OPTIONAL const float* bias, Strides cs, float* out,
                           Strides os, i64 G, i64 M, i64 N) {
    const int twice_zero = a_zero ? (int)(2 * *a_zero) : 0;
    FOR_EACH(i, G * M * N) {
        const i64 g = i / N / M, m = i / N % M, n = i % N;
        const float* weight = b + g * bs.s0 + n * bs.s2;
        i64 sum = 0;
        for (i64 channel = 0; channel < x.channels; ++channel)
            for (i64 tap = 0; tap < v.ksize * h.ksize; ++tap, weight += bs.s1) {
                sum += doubled(a + g * as.s0, as, x, v, h, twice_zero, m, tap, channel) / 2 * (int)*weight;
                sum = min(max(sum, -limit), limit - 1);
            }
        const float y = times_both((float)sum, a_factor[g * afs.s0 + m * afs.s1], b_factor[g * bfs.s0 + n * bfs.s1]);
        out[g * os.s0 + m * os.s1 + n * os.s2] = bias ? ieee_sum(y, bias[g * cs.s0 + n * cs.s1]) : y;
    }
}
