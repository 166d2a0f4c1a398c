// Any CPU: no intrinsics, and 128-bit vectors that the compiler maps to whatever the baseline offers.
#include "family.h"

namespace minilow::portable {

constexpr const char* NAME = "portable";
constexpr int LANES = 4;
constexpr int ORDERED_ROWS = 4, CODE_ROWS = 2, CODE_STRIPS = 1;
#include "vectors.h"

ALWAYS_INLINE Word lane_bits(Ints mask) {
    const Ints bits = mask & Ints{1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

// A library call where the CPU has no such instruction: slow, but the same bits.
#define SLOW_FUSED
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) {
    UNROLL for (int i = 0; i < LANES; i++) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
}

ALWAYS_INLINE Floats pick(const float* four, Words index) {
    const Ints odd = (index & 1) != 0;
    return select((index & 2) != 0, select(odd, splat(four[3]), splat(four[2])),
                  select(odd, splat(four[1]), splat(four[0])));
}

ALWAYS_INLINE void load_columns(const float* p, Index stride, Floats (&out)[4]) {
    UNROLL for (int c = 0; c < 4; c++) out[c] = Floats{p[c], p[stride + c], p[2 * stride + c], p[3 * stride + c]};
}

ALWAYS_INLINE Words widened(const std::uint8_t* p) { return Words{p[0], p[1], p[2], p[3]}; }
#define GENERIC_PAIRS

ALWAYS_INLINE Words count_ones(Words v) {
    v -= (v >> 1) & 0x55555555;
    v = (v & 0x33333333) + ((v >> 2) & 0x33333333);
    v = (v + (v >> 4)) & 0x0F0F0F0F;
    v += v >> 8;
    return (v + (v >> 16)) & 63;
}

ALWAYS_INLINE Words majority_with_not(Words a, Words b, Words c) { return (a & b) | ((a | b) & ~c); }

#include "count_by_popcount.h"
#include "kernels.h"

Family family() { return with_all_kernels(); }

}  // namespace minilow::portable
