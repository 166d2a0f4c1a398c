// Batch normalisation, PReLU, Adam and the generator. reference/passes.py defines each kernel.
#include "../formulas/training.h"
#include "subnormals.h"
#include "sums.h"

KERNEL void column_sums(const float* x, const float* center, OPTIONAL const float* g, i64 rows,
                        double* partial, i64 channels, int breadth) {
    const i64 c = channel_of_thread(breadth);
    double first = 0, second = 0;
    if (c < channels) {
#pragma unroll 4
        FOR_EACH_IN_SLICE(row, rows, breadth) {
            const float d = x[row * channels + c] - center[c];
            const float weight = g ? g[row * channels + c] : d;
            first += weight;
            second += weight * d;
        }
    }
    store_sums({first, second}, partial, channels, breadth);
}

KERNEL void sum_slices(const double* partial, double* out, i64 size, int slices) {
    FOR_EACH_WARP(i, size) {
        double sum = 0;
        for (int slice = lane(); slice < slices; slice += 32) sum += partial[slice * size + i];
        sum = warp_sum(sum);
        if (lane() == 0) out[i] = sum;
    }
}

KERNEL void affine(const float* x, const float* center, const float* slope, const float* offset,
                  OPTIONAL const float* g, OPTIONAL const float* g_slope, float* out, i64 size,
                  i64 channels) {
    FOR_EACH_QUAD(i, size) {
        Quad y = load_quad(x, i, size);
        const Quad gradient = g ? load_quad(g, i, size) : y;
        i64 c = i % channels;
        for (int k = 0; k < 4; ++k) {
            y.at[k] = (y.at[k] - center[c]) * slope[c] + offset[c];
            if (g) y.at[k] += gradient.at[k] * g_slope[c];
            if (++c == channels) c = 0;
        }
        store_quad(out, i, size, y);
    }
}

KERNEL void prelu(const float* x, const float* slope, const float* shift_in, const float* shift_out,
                  float* out, i64 size, i64 channels) {
    FOR_EACH_QUAD(i, size) {
        Quad y = load_quad(x, i, size);
        i64 c = i % channels;
        for (int k = 0; k < 4; ++k) {
            const float u = ieee_sum(y.at[k], -shift_in[c]);
            y.at[k] = ieee_sum(above(u, 0.0f, true) ? u : ieee_product(slope[c], u), shift_out[c]);
            if (++c == channels) c = 0;
        }
        store_quad(out, i, size, y);
    }
}

KERNEL void prelu_gradient(const float* x, const float* g, const float* slope, const float* shift_in,
                           bool strict, float* gx, i64 rows, double* partial, i64 channels, int breadth) {
    const i64 c = channel_of_thread(breadth);
    double sums[3] = {};
    if (c < channels) {
#pragma unroll 4
        FOR_EACH_IN_SLICE(row, rows, breadth) {
            const float u = ieee_sum(x[row * channels + c], -shift_in[c]), weight = g[row * channels + c];
            const bool passes = above(u, 0.0f, strict);
            const float y = passes ? weight : slope[c] * weight;
            gx[row * channels + c] = y;
            sums[0] += passes ? 0.0f : weight * u, sums[1] -= y, sums[2] += weight;
        }
    }
    store_sums(sums, partial, channels, breadth);
}

KERNEL void adam(float* p, const float* g, float* m, float* v, i64 size, AdamStep step) {
    FOR_EACH_QUAD(i, size) {
        const Quad gradient = load_quad(g, i, size);
        Quad value = load_quad(p, i, size), mean = load_quad(m, i, size), square = load_quad(v, i, size);
        for (int k = 0; k < 4; ++k) adam_update(step, gradient.at[k], value.at[k], mean.at[k], square.at[k]);
        store_quad(p, i, size, value);
        store_quad(m, i, size, mean);
        store_quad(v, i, size, square);
    }
}

KERNEL void uniform(u64 key, float* out, i64 size) {
    FOR_EACH(i, size) out[i] = uniform_at(key, i);
}
