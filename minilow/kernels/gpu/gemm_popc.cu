// The binary GEMM for any GPU, and the row terms that both GEMMs need.
#include "gemm.h"

// terms = those of all rows of a, then those of b.
KERNEL void row_terms(const u32* a, const u32* b, u32* terms, Sizes size, u32 length, bool a_signed,
                      bool b_signed) {
    const i64 a_rows = size.batches * size.rows;
    FOR_EACH_WARP(row, a_rows + size.batches * size.columns) {
        const u32* words = row < a_rows ? a + row * size.width : b + (row - a_rows) * size.width;
        u32 count = 0;
#pragma unroll 4
        for (i64 w = lane(); w < size.width; w += 32) count += __popc(words[w]);
        count = warp_sum(count);
        if (lane() == 0)
            terms[row] = row < a_rows ? b_signed * (a_signed * length - (1 + a_signed) * count)
                                      : a_signed * (0 - (1 + b_signed) * count);
    }
}

constexpr int THREADS = 256, HEIGHT = 64, BREADTH = 128, DEPTH = 16;
constexpr int ROWS = HEIGHT / (THREADS / 32), COLUMNS = BREADTH / 32;  // of one thread

// The odd row length spreads a column over all banks.
FORMULA void load_tile(u32 (*tile)[DEPTH + 1], int count, const u32* words, i64 rows, i64 width,
                       i64 first_word) {
    for (int i = threadIdx.x; i < count * DEPTH; i += THREADS) {
        const int row = i / DEPTH, w = i % DEPTH;
        tile[row][w] = row < rows && first_word + w < width ? words[row * width + first_word + w] : 0;
    }
}

// A warp has ROWS rows of the tile, and a lane every 32nd column.
KERNEL void __launch_bounds__(THREADS)
    gemm_popc(const u32* a, const u32* b, const u32* terms, const float* a_factor, const float* b_factor,
              OPTIONAL const int* offset, OPTIONAL const int* offset_row, OPTIONAL const float* bias,
              float* out, Strides step, Sizes size) {
    __shared__ u32 a_tile[HEIGHT][DEPTH + 1];
    __shared__ u32 b_tile[BREADTH][DEPTH + 1];
    const Tile tile = tile_of_block(size, HEIGHT, BREADTH);
    const int top = threadIdx.x / 32 * ROWS;
    a += (tile.batch * size.rows + tile.row) * size.width;
    b += (tile.batch * size.columns + tile.column) * size.width;

    int counts[ROWS][COLUMNS] = {};
    for (i64 first_word = 0; first_word < size.width; first_word += DEPTH) {
        load_tile(a_tile, HEIGHT, a, size.rows - tile.row, size.width, first_word);
        load_tile(b_tile, BREADTH, b, size.columns - tile.column, size.width, first_word);
        __syncthreads();
        const int depth = min(size.width - first_word, (i64)DEPTH);
        for (int w = 0; w < depth; ++w)
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < COLUMNS; ++j)
                    counts[i][j] += __popc(a_tile[top + i][w] & b_tile[32 * j + lane()][w]);
        __syncthreads();
    }

    const Epilogue epilogue = {size, tile.batch, terms, a_factor, b_factor, offset, offset_row, bias, out, step};
    Column columns[COLUMNS];
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) columns[j] = epilogue.column(tile.column + 32 * j + lane());
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
        if (tile.row + top + i < size.rows) epilogue.store(tile.row + top + i, tile.column, counts[i], columns);
}
