// What the two binary GEMMs share: all but the counting of common bits. reference/bits.py defines dot_bits.
//
// A signed value is 2 * bit - 1, so a product is weight * popc(a & b) plus a term for each of the two rows.
#pragma once

struct Sizes {
    i64 batches, rows, columns, width;  // B, M, N and W
    i64 offset_kinds, offset_period;    // C and P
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
    const int* offset;
};

struct Column {
    i64 index;
    u32 term;
    float factor, bias, threshold;
};

// Turns counts into results. A row or column past the edge repeats the last one; the caller does not store it.
struct Epilogue {
    Sizes size;
    i64 batch;
    const u32* terms;
    const float *a_factor, *b_factor;
    const int *offset, *offset_row;
    const float *bias, *threshold;

    FORMULA Row row(i64 m) const {
        m = min(m, size.rows - 1);
        const i64 at = batch * size.rows + m;
        if (!offset) return {terms[at], a_factor[at], nullptr};
        const i64 kind = batch * size.offset_kinds + offset_row[m % size.offset_period];
        return {terms[at], a_factor[at], offset + kind * size.columns};
    }

    FORMULA Column column(i64 n) const {
        n = min(n, size.columns - 1);
        const i64 at = batch * size.columns + n;
        // Adding -0 changes nothing, not even the sign of a zero.
        return {n, terms[size.batches * size.rows + at], b_factor[at], bias ? bias[at] : -0.0f,
                threshold ? threshold[at] : 0.0f};
    }

    // Unsigned, because only the total need fit in an int32.
    FORMULA float value(int count, Row row, Column column) const {
        const u32 total = size.weight * count + row.term + column.term + (offset ? row.offset[column.index] : 0);
        return (float)(int)total * row.factor * column.factor + column.bias;
    }

    FORMULA i64 word_index(i64 m, i64 n) const {
        return (batch * size.rows + m) * ((size.columns + 31) / 32) + n / 32;
    }
};
