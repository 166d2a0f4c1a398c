// Binarisers that return floats, and their gradients. reference/binarizers.py defines each kernel.
#include "../formulas/training.h"
#include "sums.h"

KERNEL void binarize(const float* x, const float* threshold, bool strict, const float* low, const float* high,
                     float* out, i64 size, i64 channels, i64 inner) {
    FOR_EACH_QUAD(i, size) {
        Quad y = load_quad(x, i, size);
        i64 c = i / inner % channels, place = i % inner;
        for (int k = 0; k < 4; ++k) {
            if (!is_nan(y.at[k])) y.at[k] = above(y.at[k], threshold[c], strict) ? high[c] : low[c];
            if (++place == inner) place = 0, c = c + 1 == channels ? 0 : c + 1;
        }
        store_quad(out, i, size, y);
    }
}

KERNEL void abs_sums(const float* x, float* out, i64 size, i64 runs, i64 length, i64 run_length) {
    FOR_EACH_WARP(i, size) {
        const float* row = x + i / runs * length;
        const i64 start = i % runs * run_length, stop = min(start + run_length, length);
        float sum = 0.0f;
#pragma unroll 8
        for (i64 k = start + lane(); k < stop; k += 32) sum += magnitude(row[k]);
        sum = warp_sum(sum);
        if (lane() == 0) out[i] = sum;
    }
}

KERNEL void surrogate(const float* x, const float* g, int kind, float clip, float factor, float* out,
                      i64 size) {
    FOR_EACH_QUAD(i, size) {
        const Quad value = load_quad(x, i, size);
        Quad y = load_quad(g, i, size);
        for (int k = 0; k < 4; ++k) y.at[k] = surrogate_gradient(kind, value.at[k], y.at[k], clip, factor);
        store_quad(out, i, size, y);
    }
}

KERNEL void shifted_surrogate(const float* x, const float* g, const float* threshold, int kind, float clip,
                              float factor, float* out, i64 rows, double* partial, i64 channels,
                              int breadth) {
    const i64 c = channel_of_thread(breadth);
    double sum = 0;
    if (c < channels) {
        FOR_EACH_IN_SLICE(row, rows, breadth) {
            const i64 i = row * channels + c;
            const float y = surrogate_gradient(kind, x[i] - threshold[c], g[i], clip, factor);
            out[i] = y, sum += y;
        }
    }
    store_sums({sum}, partial, channels, breadth);
}

KERNEL void threshold_gradient(const float* __restrict__ x, const float* __restrict__ g,
                               const float* threshold, const float* scale, float* __restrict__ gx, i64 outer,
                               i64 inner, double* partial, i64 channels, int breadth) {
    const i64 c = channel_of_thread(breadth);
    double first = 0, second = 0;
    if (c < channels) {
        const float s = scale[0], inverse = 1.0f / s, step_at = threshold[c];
#pragma unroll 4
        FOR_EACH_IN_SLICE(j, outer * inner, breadth) {
            const i64 i = (j / inner * channels + c) * inner + j % inner;
            const float value = x[i], gradient = g[i];
            gx[i] = above(value, 0.0f, false) && above(s, value, false) ? gradient : 0.0f;
            first +=
                gradient * (above(value, s, true) ? 1.0f : above(value, step_at, true) - value * inverse);
            if (above(value, 0.0f, true) && above(s, value, true)) second -= gradient;
        }
    }
    store_sums({first, second}, partial, channels, breadth);
}
