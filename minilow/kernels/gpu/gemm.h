// What the two binary GEMMs share: all but the counting of common bits. reference/bits.py defines dot_bits.
//
// A signed value is 2 * bit - 1, so a product is weight * popc(a & b) plus a term for each of the two rows.
#pragma once

struct Sizes {
    i64 batches, rows, columns, width;  // B, M, N and W
    u32 offset_kinds, offset_period;    // C and P
    u32 weight;
};

// The tile that this block computes. Tiles are numbered along the columns first.
struct Tile {
    i64 batch, row, column;
};
FORMULA Tile tile_of_block(Sizes size, int height, int breadth) {
    const u32 across = (size.columns + breadth - 1) / breadth, down = (size.rows + height - 1) / height;
    return {blockIdx.x / across / down, (i64)(blockIdx.x / across % down) * height,
            (i64)(blockIdx.x % across) * breadth};
}

struct Row {
    u32 term;
    float factor;
};

struct Column {
    u32 term;
    float factor, bias;
};

// Turns counts into results.
struct Epilogue {
    Sizes size;
    i64 batch;
    const u32* terms;
    const float *a_factor, *b_factor;
    const int *offset, *offset_row;
    const float* bias;
    float* out;
    Strides step;

    FORMULA Row row(i64 m) const {
        const i64 at = batch * size.rows + m;
        return {__ldg(terms + at), __ldg(a_factor + at)};
    }

    // A column past the edge repeats the last one.
    FORMULA Column column(i64 n) const {
        const i64 at = batch * size.columns + min(n, size.columns - 1);
        // Adding -0 changes nothing, not even the sign of a zero.
        return {__ldg(terms + size.batches * size.rows + at), __ldg(b_factor + at),
                bias ? __ldg(bias + at) : -0.0f};
    }

    // Unsigned, because only the total need fit in an int32.
    FORMULA float value(int count, Row row, Column column, int extra = 0) const {
        const u32 total = size.weight * count + row.term + column.term + extra;
        return (float)(int)total * row.factor * column.factor + column.bias;
    }

    // A whole warp stores part of row m: each lane has the columns first + lane, first + lane + 32 and so on.
    template <int COUNT>
    FORMULA void store(i64 m, i64 first, const int (&counts)[COUNT], const Column (&columns)[COUNT]) const {
        const Row left = row(m);
        const i64 kind = offset ? batch * size.offset_kinds + offset_row[(u32)m % size.offset_period] : 0;
#pragma unroll
        for (int j = 0; j < COUNT; ++j) {
            const i64 n = first + 32 * j + lane();
            const bool inside = n < size.columns;
            const int extra = offset && inside ? __ldg(offset + kind * size.columns + n) : 0;
            const float y = value(counts[j], left, columns[j], extra);
            if (inside) out[batch * step.s0 + m * step.s1 + n * step.s2] = y;
        }
    }
};
