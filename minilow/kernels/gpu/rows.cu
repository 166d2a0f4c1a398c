// Activations, and softmax and normalisation with a warp for each row. reference/{activations,rows}.py define them.
#include "../formulas/activations.h"
#include "sums.h"

#define FOR_EACH_IN_ROW(k, K) STRIDE_LOOP(k, K, lane(), 32)

KERNEL void self_gate(int gate, const float* x, OPTIONAL const float* g, float* out, i64 size) {
    FOR_EACH(i, size) out[i] = g ? g[i] * gated_slope(gate, x[i]) : gated(gate, x[i]);
}

KERNEL void relu(const float* x, float top, float* out, OPTIONAL u32* mask, i64 size) {
    FOR_EACH_WARP(word, (size + 31) / 32) {
        const i64 i = 32 * word + lane();
        const float value = i < size ? x[i] : 0.0f;
        const bool open = above(value, 0.0f, true);
        const bool capped = top <= 3.4028235e38f && above(value, top, false);
        const u32 bits = __ballot_sync(ALL_LANES, open && !capped);
        if (i < size) out[i] = capped ? top : open || is_nan(value) ? value : 0.0f;
        if (mask && lane() == 0) mask[word] = bits;
    }
}

KERNEL void relu_gradient(const u32* mask, const float* g, float* out, i64 size) {
    FOR_EACH(i, size) out[i] = mask[i / 32] >> i % 32 & 1 ? g[i] : 0.0f;
}

KERNEL void softmax(const float* x, int logarithm, float* out, i64 R, i64 K) {
    FOR_EACH_WARP(r, R) {
        const float* row = x + r * K;
        float top = row[0], total = 0;
        FOR_EACH_IN_ROW(k, K) top = row[k] > top ? row[k] : top;
        for (int step = 16; step; step /= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, top, step);
            top = other > top ? other : top;
        }
        FOR_EACH_IN_ROW(k, K) total += decay(row[k] - top);
        total = warp_sum(total);
        const float shift = log_of_total(total);
        FOR_EACH_IN_ROW(k, K) out[r * K + k] = logarithm ? (row[k] - top) - shift : decay(row[k] - top) / total;
    }
}

KERNEL void softmax_gradient(const float* y, const float* g, int logarithm, float* out, i64 R, i64 K) {
    FOR_EACH_WARP(r, R) {
        const float *p = y + r * K, *w = g + r * K;
        float total = 0;
        FOR_EACH_IN_ROW(k, K) total += logarithm ? w[k] : w[k] * p[k];
        total = warp_sum(total);
        FOR_EACH_IN_ROW(k, K) out[r * K + k] = logarithm ? w[k] - decay(p[k]) * total : p[k] * (w[k] - total);
    }
}

KERNEL void normalize_rows(const float* x, const float* gamma, OPTIONAL const float* beta, float eps, float* out,
                           float* statistics, i64 R, i64 K) {
    FOR_EACH_WARP(r, R) {
        const float* row = x + r * K;
        float mean = 0, squares = 0;
        if (beta) {
            FOR_EACH_IN_ROW(k, K) mean += row[k] - row[0];
            mean = row[0] + warp_sum(mean) / K;
        }
        FOR_EACH_IN_ROW(k, K) squares += (row[k] - mean) * (row[k] - mean);
        const float scale = 1 / square_root(warp_sum(squares) / K + eps);
        FOR_EACH_IN_ROW(k, K) out[r * K + k] = (row[k] - mean) * scale * gamma[k] + (beta ? beta[k] : -0.0f);
        if (lane() == 0) statistics[2 * r] = mean, statistics[2 * r + 1] = scale;
    }
}

KERNEL void normalize_rows_gradient(const float* x, const float* g, const float* gamma, const float* statistics,
                                    int centred, float* gx, i64 R, i64 K) {
    FOR_EACH_WARP(r, R) {
        const float *row = x + r * K, *w = g + r * K, mean = statistics[2 * r], scale = statistics[2 * r + 1];
        float level = 0, along = 0;
        FOR_EACH_IN_ROW(k, K) level += w[k] * gamma[k], along += w[k] * gamma[k] * ((row[k] - mean) * scale);
        level = centred ? warp_sum(level) / K : 0.0f, along = warp_sum(along) / K;
        FOR_EACH_IN_ROW(k, K) gx[r * K + k] = (w[k] * gamma[k] - (level + (row[k] - mean) * scale * along)) * scale;
    }
}

KERNEL void normalize_rows_sums(const float* x, const float* g, const float* statistics, i64 R, double* partial, i64 K,
                                int breadth) {
    const i64 k = channel_of_thread(breadth);
    double sums[2] = {};
    if (k < K) {
        FOR_EACH_IN_SLICE(r, R, breadth) {
            sums[0] += g[r * K + k];
            sums[1] += g[r * K + k] * ((x[r * K + k] - statistics[2 * r]) * statistics[2 * r + 1]);
        }
    }
    store_sums(sums, partial, K, breadth);
}

KERNEL void rotate_pairs(const float* x, const float* cosines, const float* sines, int interleaved, float* out, i64 B,
                         i64 H, i64 T, i64 D) {
    const i64 half = D / 2;
    FOR_EACH(pair, B * H * T * half) {
        const i64 row = pair / half, i = pair % half;
        const i64 angle = (row / (H * T) * T + row % T) * half + i;
        const i64 first = row * D + (interleaved ? 2 * i : i), second = first + (interleaved ? 1 : half);
        const float a = x[first], b = x[second];
        out[first] = a * cosines[angle] - b * sines[angle];
        out[second] = b * cosines[angle] + a * sines[angle];
    }
}
