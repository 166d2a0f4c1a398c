// What the kernels share. A family's isa_*.cpp first includes vectors.h and defines these primitives:
//
//   NAME, LANES
//   ORDERED_ROWS                           rows of the ordered product's tile, which is two vectors wide
//   CODE_ROWS, CODE_STRIPS                 the integer product's tile: rows, by strips of 16 columns
//   QUAD_PRODUCTS, optional                chooses multiply_quads.h over multiply_pairs.h; each names its primitives
//   Words widened(const uint8_t* p)        p[i] in lane i
//   Digits narrowed(Ints v), with NARROWED     the low byte of each lane, where the compiler's own way is slow
//   Bytes rounded_bytes(v[4], is_signed), with ROUNDED_BYTES     the nearest whole numbers, which fit bytes
//   Word lane_bits(Ints mask)              bit i is set where lane i is true
//   Floats fused(Floats a, b, c)           a * b + c with one rounding
//   Floats pick(const float* four, Words i)     four[i & 3] in each lane
//   void load_columns(const float* p, Index stride, Floats (&out)[4])     out[c][r] = p[r * stride + c]
//   VECTOR_FLOOR(v), optional              rounds each lane down
//   PIN(v), optional                       keeps the compiler from moving the computation of v

#ifndef PIN
#define PIN(v)
#endif
#ifndef NARROWED
ALWAYS_INLINE Digits narrowed(Ints v) { return __builtin_convertvector(v, Digits); }
#endif

constexpr float SHIFTER = 0x1.8p23f;  // adding it leaves the nearest whole number in the low bits, up to 2^22

#ifndef ROUNDED_BYTES
ALWAYS_INLINE Bytes rounded_bytes(const Floats (&v)[4], bool) {
    Digits parts[4];
    UNROLL for (int i = 0; i < 4; i++) parts[i] = narrowed(Ints(v[i] + SHIFTER));
    return load<Bytes>(parts);
}
#endif

// NaN stays.
ALWAYS_INLINE Floats clamped_vector(Floats v, float low, float high) {
    v = low > v ? splat(low) : v;
    return high < v ? splat(high) : v;
}

#include "../formulas/training.h"
#include "geometry.h"
#include "stretches.h"
#include "sums.h"
#include "transpose.h"
#include "code_layout.h"
#include "code_lines.h"
#include "sum_tables.h"
