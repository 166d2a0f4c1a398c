// What every .cu file starts with. NVRTC has no standard headers, so nothing here includes one.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__
#define OPTIONAL  // before a pointer that may be null
#define FORMULA __device__ __forceinline__

// In elements, for the array parameter before it.
struct Strides {
    i64 s0, s1, s2, s3, s4;
};

#define ALL_LANES 0xFFFFFFFFu

// Grid-stride loops: an item for each thread, four for each thread, or one for each warp.
#define STRIDE_LOOP(i, n, first, step) for (i64 i = (first); i < (n); i += (step))
#define FOR_EACH(i, n) STRIDE_LOOP(i, n, thread_number(), thread_count())
#define FOR_EACH_QUAD(i, n) STRIDE_LOOP(i, n, 4 * thread_number(), 4 * thread_count())
#define FOR_EACH_WARP(i, n) STRIDE_LOOP(i, n, thread_number() / 32, thread_count() / 32)

FORMULA i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
FORMULA i64 thread_count() { return (i64)gridDim.x * blockDim.x; }
FORMULA int lane() { return threadIdx.x % 32; }

// The primitives of formulas/common.h.
FORMULA unsigned bits_of(float x) { return __float_as_uint(x); }
FORMULA float float_of(unsigned bits) { return __uint_as_float(bits); }
FORMULA float square_root(float x) { return sqrtf(x); }

// CuPy compiles with -ftz=true, under which 1e-40f > 0 is false. So signs are decided on the bits.
FORMULA bool is_nan(float x) { return (bits_of(x) & 0x7FFFFFFFu) > 0x7F800000u; }
FORMULA int rank_of(float x) {
    const int size = bits_of(x) & 0x7FFFFFFFu;
    return bits_of(x) >> 31 ? -size : size;
}
FORMULA bool above(float x, float y, bool strict) {
    return !is_nan(x) && !is_nan(y) && rank_of(x) >= rank_of(y) + strict;
}

template <class T> FORMULA T warp_sum(T x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// Elements i to i + 3 of an array of n, moved as one 16-byte word where they can be.
struct __align__(16) Quad {
    float at[4];
};
FORMULA bool is_whole_quad(const float* x, i64 i, i64 n) { return i + 4 <= n && (u64)(x + i) % 16 == 0; }
FORMULA Quad load_quad(const float* x, i64 i, i64 n) {
    if (is_whole_quad(x, i, n)) return *(const Quad*)(x + i);
    Quad quad;
    for (int k = 0; k < 4; ++k) quad.at[k] = i + k < n ? x[i + k] : 0.0f;
    return quad;
}
FORMULA void store_quad(float* x, i64 i, i64 n, Quad quad) {
    if (is_whole_quad(x, i, n)) {
        *(Quad*)(x + i) = quad;
    } else {
        for (int k = 0; k < 4; ++k)
            if (i + k < n) x[i + k] = quad.at[k];
    }
}
