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
// `peaks`. A larger one needs two: the first, without outputs, fills `peaks`, which starts as zeros. The outputs
// are `out`, or else `codes` and `steps`.
struct Blocks {
    i64 count, rows, columns, height, width, pieces, piece;
};

KERNEL void round_blocks(const float* x, Blocks blocks, Format format, u64 key, OPTIONAL int* peaks,
                         OPTIONAL float* out, OPTIONAL u8* codes, OPTIONAL float* steps) {
    const i64 down = (blocks.rows + blocks.height - 1) / blocks.height;
    const i64 across = (blocks.columns + blocks.width - 1) / blocks.width;
    FOR_EACH_WARP(task, blocks.count * blocks.pieces) {
        const i64 n = task / blocks.pieces, top = n / across % down * blocks.height, left = n % across * blocks.width;
        const i64 rows = min(blocks.height, blocks.rows - top), columns = min(blocks.width, blocks.columns - left);
        const i64 first = (n / (across * down) * blocks.rows + top) * blocks.columns + left;
        const i64 begin = task % blocks.pieces * blocks.piece, end = min(begin + blocks.piece, rows * columns);
        const auto index = [&](i64 j) { return first + j + (rows > 1 ? j / columns * (blocks.columns - columns) : 0); };
        int peak = 0;
        if (peaks && (out || codes)) {
            peak = peaks[n];
        } else {
            for (i64 j = begin + lane(); j < end; j += 32) peak = larger(peak, size_of(x[index(j)]));
            for (int step = 16; step; step /= 2) peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, step));
        }
        if (out || codes) {
            const Grid grid = grid_for(format, format.scaling, peak);
            const float step = codes ? step_of(format, grid, peak) : 0.0f;
            for (i64 j = begin + lane(); j < end; j += 32) {
                const i64 i = index(j);
                const float y = rounded_at(format, grid, x[i], key, i);
                if (out) out[i] = y;
                else codes[i] = (u8)code_of(y, step);
            }
            for (i64 r = lane(); codes && !begin && r < rows; r += 32)
                steps[(first / blocks.columns + r) * across + n % across] = step;
        } else if (lane() == 0) {
            atomicMax(peaks + n, peak);
        }
    }
}

KERNEL void scale_codes(const u8* codes, bool is_signed, const i64* edges, const float* scales, Strides strides,
                        float* out, i64 size, i64 length, i64 blocks) {
    FOR_EACH(i, size) {
        i64 j = 0;
        for (i64 end = blocks; end - j > 1;) {
            const i64 middle = (j + end) / 2;
            if (edges[middle] <= i % length) j = middle;
            else end = middle;
        }
        const int code = is_signed ? (int)(i8)codes[i] : (int)codes[i];
        out[i] = ieee_product((float)code, scales[i / length * strides.s0 + j * strides.s1]);
    }
}
