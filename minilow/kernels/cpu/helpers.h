// What the kernels share. A family's isa_*.cpp first includes vectors.h and defines these primitives:
//
//   NAME, LANES
//   ORDERED_ROWS                           rows of the ordered product's tile, which is two vectors wide
//   CODE_ROWS, CODE_STRIPS                 the integer product's tile: rows, by strips of 16 columns
//   QUAD_PRODUCTS, optional                chooses multiply_quads.h over multiply_pairs.h; each names its primitives
//   Words widened(const uint8_t* p)        p[i] in lane i
//   Digits narrowed(Ints v), with NARROWED     the low byte of each lane, where the compiler's own way is slow
//   BYTE_CONVERSIONS, optional             with its own forms of the three conversions below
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

#ifndef BYTE_CONVERSIONS
// Ties go to even. v is within 2^22 of 0.
ALWAYS_INLINE Ints nearest_ints(Floats v) { return Ints(v + SHIFTER) - Ints(splat(SHIFTER)); }

// Towards 0. NaN, and all that is out of range, gives the least integer.
ALWAYS_INLINE Ints truncated(Floats v) {
    return __builtin_convertvector(select((v > -0x1p31f) & (v < 0x1p31f), v, splat(-0x1p31f)), Ints);
}

ALWAYS_INLINE Bytes saturated_bytes(const Ints (&v)[4], bool is_signed) {
    const Ints low = Ints{} + (is_signed ? -128 : 0), high = low + 255;
    Digits parts[4];
    UNROLL for (int i = 0; i < 4; i++) parts[i] = narrowed(v[i] < low ? low : v[i] > high ? high : v[i]);
    return load<Bytes>(parts);
}
#endif

// The nearest whole numbers, which must fit bytes.
ALWAYS_INLINE Bytes rounded_bytes(const Floats (&v)[4], bool is_signed) {
    return saturated_bytes({nearest_ints(v[0]), nearest_ints(v[1]), nearest_ints(v[2]), nearest_ints(v[3])}, is_signed);
}

// For sums that are exact, or estimates: one rounding or two, whichever is quicker.
ALWAYS_INLINE Floats plus_product(Floats sum, Floats a, Floats b) {
#ifdef SLOW_FUSED
    return sum + a * b;
#else
    return fused(a, b, sum);
#endif
}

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
