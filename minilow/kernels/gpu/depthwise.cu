// Convolution of each channel with a filter of its own. reference/convolution.py defines each kernel.
#include "../formulas/windows.h"
#include "sums.h"

KERNEL void depthwise(const float* x, const float* weights, Axis v, Axis h, OPTIONAL const float* start,
                      OPTIONAL const float* image_scale, OPTIONAL const float* scale, OPTIONAL const float* bias,
                      float* out, i64 size, i64 channels) {
    FOR_EACH(i, size) {
        const i64 c = i % channels, column = i / channels % h.count, line = i / channels / h.count;
        const i64 row = line % v.count, image = line / v.count;
        float sum = start ? start[c] : 0.0f;
        for (i64 t = 0; t < h.ksize; t++) {
            const i64 at = place(h, column, t);
            for (i64 u = 0; at >= 0 && u < v.ksize; u++) {
                const i64 y = place(v, row, u), pixel = (image * v.size + y) * h.size + at;
                if (y >= 0) sum += x[pixel * channels + c] * weights[(u * h.ksize + t) * channels + c];
            }
        }
        if (scale) {
            const float part = sum * image_scale[image];
            sum = bits_of(part) << 1 == 0xFF000000u ? sum * scale[c] * image_scale[image] : part * scale[c];
        }
        out[i] = bias ? sum + bias[c] : sum;
    }
}

// Each of the `weights`, which are taps times channels, is a channel of sums.h.
KERNEL void depthwise_sums(const float* x, const float* g, Axis v, Axis h, i64 windows, i64 channels,
                           double* partial, i64 weights, int breadth) {
    const i64 k = channel_of_thread(breadth), c = k % channels, tap = k / channels;
    double sum[1] = {};
    if (k < weights) {
        FOR_EACH_IN_SLICE(p, windows, breadth) {
            const i64 line = p / h.count, image = line / v.count;
            const i64 y = place(v, line % v.count, tap / h.ksize), at = place(h, p % h.count, tap % h.ksize);
            const i64 pixel = (image * v.size + y) * h.size + at;
            if (y >= 0 && at >= 0) sum[0] += g[p * channels + c] * x[pixel * channels + c];
        }
    }
    store_sums(sum, partial, weights, breadth);
}
