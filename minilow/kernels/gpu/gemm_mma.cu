// The binary GEMM on the tensor cores of sm_80 to sm_90.
//
// A block of four warps computes 128 x 128 results, and a warp 64 x 64 of them, which keeps shared-memory
// traffic below the time of the mma instructions. Slices of 512 bits a row pass through a ring of three
// stages by asynchronous copies. Two blocks fit on a multiprocessor, so one can store while the other counts.
#include "gemm.h"

constexpr int THREADS = 128, SIDE = 128, STAGES = 3;
constexpr int CHUNKS = 4;  // 16-byte chunks in a row of a stage

#if __CUDA_ARCH__ >= 800

// With g = lane / 4 and t = lane % 4, a lane gives words t and t + 4 of rows g and g + 8 of a and of row g of
// b, and gets columns 2t and 2t + 1 of rows g and g + 8.
FORMULA void count_common_bits(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Start copying four words of a row to shared memory. Words past the row's end become zeros.
template <bool aligned> FORMULA void copy_chunk(uint4* chunk, const u32* row, int first, int width) {
    const u32 to = (u32)__cvta_generic_to_shared(chunk);
#pragma unroll
    for (int w = 0; w < (aligned ? 1 : 4); ++w) {
        const bool inside = first + w < width;
        const u32* from = row + (inside ? first + w : 0);
        if (aligned)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                         "r"(inside * 16));
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to + 4 * w), "l"(from),
                         "r"(inside * 4));
    }
}

// The rows of one operand that a tile needs. Those past the edge repeat the last; their results are dropped.
struct Operand {
    const u32* words;
    int last_row, width;

    template <bool aligned> FORMULA void copy_slice(uint4 (*to)[CHUNKS], int slice) const {
        const int chunk = threadIdx.x % CHUNKS;
#pragma unroll
        for (int i = 0; i < SIDE * CHUNKS / THREADS; ++i) {
            const int row = threadIdx.x / CHUNKS + i * (THREADS / CHUNKS);
            const u32* from = words + (i64)min(row, last_row) * width;
            copy_chunk<aligned>(&to[row][chunk], from, 4 * (CHUNKS * slice + chunk), width);
        }
    }
};
FORMULA Operand operand_of(const u32* words, i64 batch, i64 rows, i64 first_row, i64 width) {
    return {words + (batch * rows + first_row) * width, (int)min(rows - first_row, (i64)SIDE) - 1,
            (int)width};
}

// The order of the bits does not matter if a and b agree on it. So lane t takes chunk t of a row whole, in
// one load that has no bank conflict, and feeds half of it to each of two instructions.
FORMULA void count_slice(int (&counts)[4][8][4], const uint4 (*a)[CHUNKS], const uint4 (*b)[CHUNKS]) {
    const int g = lane() / 4, t = lane() % 4;
    uint4 right[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) right[j] = b[8 * j + g][t];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint4 upper = a[16 * i + g][t], lower = a[16 * i + 8 + g][t];
#pragma unroll
        for (int j = 0; j < 8; ++j)
            count_common_bits(counts[i][j], upper.x, lower.x, upper.y, lower.y, right[j].x, right[j].y);
#pragma unroll
        for (int j = 0; j < 8; ++j)
            count_common_bits(counts[i][j], upper.z, lower.z, upper.w, lower.w, right[j].z, right[j].w);
    }
}

template <bool aligned> FORMULA void count_tile(int (&counts)[4][8][4], uint4 (*ring)[2 * SIDE][CHUNKS],
                                                Operand a, Operand b, int top, int left) {
    const int slices = (a.width + 4 * CHUNKS - 1) / (4 * CHUNKS);
    for (int next = 0; next < slices + STAGES - 1; ++next) {
        const int slice = next - (STAGES - 1);
        if (slice >= 0) {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
            __syncthreads();  // the slice has arrived, and every warp has left the stage to be refilled
        }
        if (next < slices) {
            a.copy_slice<aligned>(ring[next % STAGES], next);
            b.copy_slice<aligned>(ring[next % STAGES] + SIDE, next);
        }
        asm volatile("cp.async.commit_group;");
        if (slice >= 0) count_slice(counts, ring[slice % STAGES] + top, ring[slice % STAGES] + SIDE + left);
    }
}

// The common case: 64 x 64 floats with no edge and no offset go straight from the registers, in pairs.
FORMULA void store_directly(const int (&counts)[4][8][4], const Epilogue& epilogue, i64 top, i64 left) {
    top += lane() / 4;
    left += lane() % 4 * 2;
    float2* out = (float2*)(epilogue.out + epilogue.batch * epilogue.step.s0 + top * epilogue.step.s1 + left);
    Row rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i] = epilogue.row(top + 8 * i);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const Column even = epilogue.column(left + 8 * j), odd = epilogue.column(left + 8 * j + 1);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int* pair = counts[i / 2][j] + i % 2 * 2;
            const float2 y = {epilogue.value(pair[0], rows[i], even), epilogue.value(pair[1], rows[i], odd)};
            out[4 * i * epilogue.step.s1 + 4 * j] = y;
        }
    }
}

// Any other case: 32 rows at a time pass through shared memory, so that a short loop can go down them.
typedef int Staging[32][64 + 8];  // the 8 avoids bank conflicts
FORMULA void store_staged(const int (&counts)[4][8][4], const Epilogue& epilogue, i64 top, i64 left,
                          Staging& staging) {
    const Column columns[2] = {epilogue.column(left + lane()), epilogue.column(left + lane() + 32)};
#pragma unroll
    for (int half = 0; half < 2; ++half, top += 32) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                const int* pair = counts[2 * half + i / 2][j] + i % 2 * 2;
                *(int2*)&staging[8 * i + lane() / 4][8 * j + lane() % 4 * 2] = {pair[0], pair[1]};
            }
        __syncwarp();
        const int rows = min(epilogue.size.rows - top, (i64)32);
#pragma unroll 2
        for (int i = 0; i < rows; ++i)
            epilogue.store(top + i, left, {staging[i][lane()], staging[i][lane() + 32]}, columns);
    }
}

#endif

KERNEL void __launch_bounds__(THREADS, 2)
    gemm_mma(const u32* a, const u32* b, const u32* terms, const float* a_factor, const float* b_factor,
             OPTIONAL const int* offset, OPTIONAL const int* offset_row, OPTIONAL const float* bias,
             float* out, Strides step, Sizes size) {
#if __CUDA_ARCH__ >= 800
    __shared__ uint4 ring[STAGES][2 * SIDE][CHUNKS];  // the rows of a, then those of b
    const Tile tile = tile_of_block(size, SIDE, SIDE);
    const Operand a_rows = operand_of(a, tile.batch, size.rows, tile.row, size.width);
    const Operand b_rows = operand_of(b, tile.batch, size.columns, tile.column, size.width);
    const int top = threadIdx.x / 64 * 64, left = threadIdx.x / 32 % 2 * 64;

    int counts[4][8][4] = {};
    if (((u64)a | (u64)b | 4 * size.width) % 16 == 0)
        count_tile<true>(counts, ring, a_rows, b_rows, top, left);
    else
        count_tile<false>(counts, ring, a_rows, b_rows, top, left);
    __syncthreads();  // the ring is free for staging

    const Epilogue epilogue = {size, tile.batch, terms, a_factor, b_factor, offset, offset_row, bias, out, step};
    const i64 m = tile.row + top, n = tile.column + left;
    if (m >= size.rows || n >= size.columns) return;
    const bool in_pairs = step.s2 == 1 && ((u64)out | 4 * step.s0 | 4 * step.s1) % 8 == 0;
    if (in_pairs && !offset && m + 64 <= size.rows && n + 64 <= size.columns)
        store_directly(counts, epilogue, m, n);
    else
        store_staged(counts, epilogue, m, n, ((Staging*)ring)[threadIdx.x / 32]);
#else
    __trap();
#endif
}
