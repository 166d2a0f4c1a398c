// The matrix product with a fixed order of summation. reference/ordered.py defines it.
//
// A block computes 64 x 64 results, and a thread 4 x 4 of them, each in one accumulator that takes k in turn.
#include "subnormals.h"

constexpr int SIDE = 64, DEPTH = 16, THREADS = 256, EACH = 4, SPAN = SIDE / EACH;

// Neighbouring threads read along whichever axis is the nearer in memory.
FORMULA void load_slice(float (*to)[SIDE + 1], const float* from, Strides strides, i64 rows, int depth) {
    const bool along_k = strides.s2 * strides.s2 <= strides.s1 * strides.s1;
    for (int i = threadIdx.x; i < SIDE * DEPTH; i += THREADS) {
        const int row = along_k ? i / DEPTH : i % SIDE, k = along_k ? i % DEPTH : i / SIDE;
        to[k][row] = row < rows && k < depth ? from[row * strides.s1 + k * strides.s2] : 0.0f;
    }
}

KERNEL void __launch_bounds__(THREADS)
    dot_ordered(const float* a, Strides as, const float* b, Strides bs, bool accumulate, float* out, Strides os,
                i64 M, i64 N, i64 K) {
    __shared__ float a_slice[DEPTH][SIDE + 1], b_slice[DEPTH][SIDE + 1];
    const i64 across = (N + SIDE - 1) / SIDE, down = (M + SIDE - 1) / SIDE, tile = blockIdx.x;
    const i64 batch = tile / (across * down), top = tile / across % down * SIDE, left = tile % across * SIDE;
    const int row = threadIdx.x / SPAN, column = threadIdx.x % SPAN;
    const bool busy = top + row < M && left + column < N;
    const i64 corner = batch * os.s0 + (top + row) * os.s1 + (left + column) * os.s2;

    float sums[EACH][EACH];
#pragma unroll
    for (int n = 0; n < EACH * EACH; ++n) {
        const int i = n / EACH * SPAN, j = n % EACH * SPAN;
        const bool inside = top + row + i < M && left + column + j < N;
        sums[n / EACH][n % EACH] = accumulate && inside ? out[corner + i * os.s1 + j * os.s2] : 0.0f;
    }
    for (i64 first = 0; first < K; first += DEPTH) {
        const int depth = (int)min(K - first, (i64)DEPTH);  // a padding term would turn -0.0 into 0
        load_slice(a_slice, a + batch * as.s0 + top * as.s1 + first * as.s2, as, M - top, depth);
        load_slice(b_slice, b + batch * bs.s0 + left * bs.s1 + first * bs.s2, bs, N - left, depth);
        __syncthreads();
        for (int k = 0; busy && k < depth; ++k)
#pragma unroll
            for (int n = 0; n < EACH * EACH; ++n) {
                const int i = n / EACH, j = n % EACH;
                sums[i][j] = ieee_fma(a_slice[k][row + i * SPAN], b_slice[k][column + j * SPAN], sums[i][j]);
            }
        __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < EACH * EACH; ++n) {
        const int i = n / EACH * SPAN, j = n % EACH * SPAN;
        if (top + row + i < M && left + column + j < N)
            out[corner + i * os.s1 + j * os.s2] = sums[n / EACH][n % EACH];
    }
}
