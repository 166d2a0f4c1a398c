// Rounding to a step times a whole number. reference/rounding.py defines each kernel.
#include "subnormals.h"
FORMULA float nearest_whole(float x) { return rintf(x); }
FORMULA float whole_below(float x) { return floorf(x); }
#include "../formulas/rounding.h"

// A warp takes a run of a row. `peaks` starts as zeros.
KERNEL void row_absmax(const float* x, int* peaks, i64 size, i64 runs, i64 length, i64 run_length) {
    FOR_EACH_WARP(i, size) {
        const float* row = x + i / runs * length;
        const i64 start = i % runs * run_length, stop = min(start + run_length, length);
        int peak = 0;
        for (i64 k = start + lane(); k < stop; k += 32) peak = larger(peak, size_of(row[k]));
        for (int step = 16; step; step /= 2) peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, step));
        if (lane() == 0) atomicMax(peaks + i / runs, peak);
    }
}

// `nan_flags` starts as the bits of 1. A row has `length` elements, and a step serves `reach`.
KERNEL void round_to_levels(const float* x, const float* step, OPTIONAL const float* zero, Levels levels, u64 key,
                            OPTIONAL float* values, OPTIONAL u8* codes, int* nan_flags, i64 size, i64 length, i64 reach) {
    FOR_EACH(i, size) {
        const float s = step[i / reach], z = zero ? zero[i / reach] : 0.0f;
        float draw = 0.0f;
        if (levels.rounding == STOCHASTIC)
            draw = difference_of(uniform_at(key, i % DRAW_PERIOD), uniform_at(key, DRAW_PERIOD + i / DRAW_PERIOD));
        const float n = level_of(ladder_for(levels, s, z), levels.rounding, levels.wraps, x[i], draw);
        if (values) values[i] = ieee_product(n - z, s);
        if (codes) codes[i] = code_of(n);
        if (is_nan(n)) atomicMax(nan_flags + i / length, QUIET_NAN);
    }
}

KERNEL void levels_gradient(const float* x, const float* g, const float* step, OPTIONAL const float* zero, float low,
                            float high, float* gx, float* sums, i64 size, i64 runs, i64 length, i64 run_length) {
    FOR_EACH_WARP(i, size) {
        const i64 row = i / runs, start = i % runs * run_length, stop = min(start + run_length, length);
        const float s = step[row], z = zero ? zero[row] : 0.0f;
        float sum = 0.0f;
        for (i64 k = row * length + start + lane(); k < row * length + stop; k += 32) {
            const LevelGradient found = level_gradient(x[k], g[k], s, z, low, high);
            gx[k] = found.of_x, sum += found.of_step;
        }
        sum = warp_sum(sum);
        if (lane() == 0) sums[i] = sum;
    }
}
