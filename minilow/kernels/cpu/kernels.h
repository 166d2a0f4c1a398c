// All the kernels of one family. Its isa_*.cpp includes vectors.h, defines the primitives below, includes one
// of the two bit counters (count_by_*.h), and ends with this file.
//
//   NAME, LANES
//   ORDERED_ROWS                           rows of the ordered product's tile, which is two vectors wide
//   CODE_ROWS, CODE_STRIPS                 the integer product's tile: rows, by strips of 16 columns
//   QUAD_PRODUCTS, optional                chooses multiply_quads.h over multiply_pairs.h; each names its primitives
//   Words widened(const uint8_t* p)        p[i] in lane i
//   Digits narrowed(Ints v), with NARROWED     the low byte of each lane, where the compiler's own way is slow
//   Word lane_bits(Ints mask)              bit i is set where lane i is true
//   Floats fused(Floats a, b, c)           a * b + c with one rounding
//   Floats pick(const float* four, Words i)     four[i & 3] in each lane
//   void load_columns(const float* p, Index stride, Floats (&out)[4])     out[c][r] = p[r * stride + c]
//   PIN(v), optional                       keeps the compiler from moving the computation of v

#ifndef PIN
#define PIN(v)
#endif
#ifndef NARROWED
ALWAYS_INLINE Digits narrowed(Ints v) { return __builtin_convertvector(v, Digits); }
#endif

#include "../formulas/training.h"
#include "geometry.h"
#include "stretches.h"
#include "sums.h"
#include "transpose.h"
#include "code_layout.h"
#include "code_lines.h"
#include "sum_tables.h"
#ifdef QUAD_PRODUCTS
#include "multiply_quads.h"
#else
#include "multiply_pairs.h"
#endif
// The rest depend on those above, but not on each other.
#include "binarizers.h"
#include "cells.h"
#include "code_packing.h"
#include "depthwise.h"
#include "convolve_bits.h"
#include "dot_bits.h"
#include "dot_codes.h"
#include "dot_codes_by_bits.h"
#include "dot_ordered.h"
#include "dot_real.h"
#include "dot_saturating.h"
#include "formats.h"
#include "packing.h"
#include "passes.h"
#include "windows.h"
// This one also depends on binarizers.h and formats.h.
#include "rounding.h"
// And these on dot_codes.h.
#include "convolve_code_sums.h"
#include "packed_codes.h"
// Each of these depends on the one before, and on binarizers.h or dot_ordered.h.
#include "gates.h"
#include "rows.h"
#include "attention.h"
// And these on dot_ordered.h and windows.h.
#include "convolve.h"
#include "finish.h"

#define X(kernel, ...) kernel,
extern const Family family;
const Family family = {NAME, Counter::COLUMNS, panel_words, MINILOW_KERNELS(X)};
#undef X
