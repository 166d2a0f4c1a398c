// Packing and unpacking. reference/bits.py defines each kernel.

FORMULA bool packed_bit(float x, const float* threshold, i64 k, bool strict) {
    return above(x, threshold ? threshold[k] : 0.0f, strict);
}
FORMULA bool within_one(float x) { return (bits_of(x) & 0x7FFFFFFFu) <= bits_of(1.0f); }
FORMULA float flag_of(bool has_nan) { return has_nan ? float_of(0x7FC00000u) : 1.0f; }

// A warp packs a row: its lanes read neighbouring elements, and a ballot makes the word.
KERNEL void pack_along_rows(const float* __restrict__ x, Strides step, OPTIONAL const float* threshold,
                            bool strict, u32* __restrict__ words, float* nan_flags,
                            OPTIONAL u32* __restrict__ mask, i64 all_rows, i64 rows, i64 length) {
    const i64 width = (length + 31) / 32;
    FOR_EACH_WARP(row, all_rows) {
        const float* source = x + row / rows * step.s0 + row % rows * step.s1;
        bool has_nan = false;
#pragma unroll 4
        for (i64 w = 0; w < width; ++w) {
            const i64 k = 32 * w + lane();
            const bool inside = k < length;
            const float value = inside ? source[k * step.s2] : 0.0f;
            has_nan |= is_nan(value);
            const u32 word = __ballot_sync(ALL_LANES, inside && packed_bit(value, threshold, k, strict));
            if (lane() == 0) words[row * width + w] = word;
            if (mask) {
                const u32 small = __ballot_sync(ALL_LANES, inside && within_one(value));
                if (lane() == 0) mask[row * width + w] = small;
            }
        }
        has_nan = __ballot_sync(ALL_LANES, has_nan);
        if (lane() == 0) nan_flags[row] = flag_of(has_nan);
    }
}

// For a transposed matrix. A thread packs a row, so that neighbouring lanes still read neighbouring elements.
KERNEL void pack_across_rows(const float* __restrict__ x, Strides step, OPTIONAL const float* threshold,
                             bool strict, u32* __restrict__ words, float* nan_flags,
                             OPTIONAL u32* __restrict__ mask, i64 all_rows, i64 rows, i64 length) {
    const i64 width = (length + 31) / 32;
    FOR_EACH(row, all_rows) {
        const float* source = x + row / rows * step.s0 + row % rows * step.s1;
        bool has_nan = false;
        for (i64 w = 0; w < width; ++w) {
            u32 word = 0, small = 0;
#pragma unroll 8
            for (int bit = 0; bit < 32; ++bit) {
                const i64 k = 32 * w + bit;
                const bool inside = k < length;
                const float value = inside ? source[k * step.s2] : 0.0f;
                has_nan |= is_nan(value);
                word |= (u32)(inside && packed_bit(value, threshold, k, strict)) << bit;
                small |= (u32)(inside && within_one(value)) << bit;
            }
            words[row * width + w] = word;
            if (mask) mask[row * width + w] = small;
        }
        nan_flags[row] = flag_of(has_nan);
    }
}

FORMULA bool bit_at(const u32* row, i64 k) { return row[k / 32] >> k % 32 & 1; }

KERNEL void unpack(const u32* words, bool is_signed, const float* factor, float* out, i64 size, i64 length,
                   i64 width) {
    FOR_EACH(i, size) {
        const i64 row = i / length;
        out[i] = (bit_at(words + row * width, i % length) ? 1.0f : is_signed ? -1.0f : 0.0f) * factor[row];
    }
}

KERNEL void mask_gradient(const u32* mask, float* g, Strides step, i64 size, i64 length, i64 width) {
    FOR_EACH(i, size) {
        const i64 row = i / length, k = i % length;
        if (!bit_at(mask + row * width, k)) g[row * step.s0 + k * step.s1] = 0.0f;
    }
}

// A warp transposes 32 x 32 bits, a row in each lane, by swapping ever smaller off-diagonal blocks.
KERNEL void transpose_bits(const u32* words, u32* out, i64 squares, i64 rows, i64 width) {
    const i64 bands = (rows + 31) / 32;
    FOR_EACH_WARP(square, squares) {
        const i64 batch = square / width / bands, row = square / width % bands * 32 + lane();
        u32 word = row < rows ? words[(batch * rows + row) * width + square % width] : 0;
        u32 low = 0x0000FFFFu;
        for (int size = 16; size; size /= 2, low ^= low << size) {
            const u32 other = __shfl_xor_sync(ALL_LANES, word, size);
            word =
                lane() & size ? (word & ~low) | (other & ~low) >> size : (word & low) | (other & low) << size;
        }
        out[square * 32 + lane()] = word;
    }
}
