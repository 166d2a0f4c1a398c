// Rounding to number formats. reference/formats.py defines it.
#include "subnormals.h"
#include "../formulas/formats.h"

FORMULA float rounded_at(Format format, Grid grid, float x, u64 key, i64 index) {
    const bool stochastic = format.rounding == STOCHASTIC;
    return rounded(grid, format.scaling, stochastic, x, stochastic ? uniform_at(key, index) : 0.0f);
}

KERNEL void round_elements(const float* x, Format format, u64 key, float* out, i64 size) {
    const Grid grid = grid_for(format, UNSCALED, 0);
    FOR_EACH_QUAD(i, size) {
        Quad y = load_quad(x, i, size);
        for (int k = 0; k < 4; ++k) y.at[k] = rounded_at(format, grid, y.at[k], key, i + k);
        store_quad(out, i, size, y);
    }
}

// A warp takes one piece of a block. A block of one piece is scanned and rounded in a single launch, without
// `peaks`. A larger one needs two: the first, without `out`, fills `peaks`, which starts as zeros.
struct Blocks {
    i64 count, rows, columns, height, width, pieces, piece;
};

KERNEL void round_blocks(const float* x, Blocks blocks, Format format, u64 key, OPTIONAL int* peaks,
                         OPTIONAL float* out) {
    const i64 down = (blocks.rows + blocks.height - 1) / blocks.height;
    const i64 across = (blocks.columns + blocks.width - 1) / blocks.width;
    FOR_EACH_WARP(task, blocks.count * blocks.pieces) {
        const i64 n = task / blocks.pieces, top = n / across % down * blocks.height, left = n % across * blocks.width;
        const i64 rows = min(blocks.height, blocks.rows - top), columns = min(blocks.width, blocks.columns - left);
        const i64 first = (n / (across * down) * blocks.rows + top) * blocks.columns + left;
        const i64 begin = task % blocks.pieces * blocks.piece, end = min(begin + blocks.piece, rows * columns);
        const auto index = [&](i64 j) { return first + j + (rows > 1 ? j / columns * (blocks.columns - columns) : 0); };
        int peak = 0;
        if (peaks && out) {
            peak = peaks[n];
        } else {
            for (i64 j = begin + lane(); j < end; j += 32) peak = larger(peak, size_of(x[index(j)]));
            for (int step = 16; step; step /= 2) peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, step));
        }
        if (out) {
            const Grid grid = grid_for(format, format.scaling, peak);
            for (i64 j = begin + lane(); j < end; j += 32) {
                const i64 i = index(j);
                out[i] = rounded_at(format, grid, x[i], key, i);
            }
        } else if (lane() == 0) {
            atomicMax(peaks + n, peak);
        }
    }
}
