// All the kernels of one family. Its isa_*.cpp includes vectors.h, defines the primitives below, includes one
// of the two bit counters (count_by_*.h), and ends with this file.
//
//   NAME, LANES
//   ORDERED_ROWS                           rows of the ordered product's tile, which is two vectors wide
//   Word lane_bits(Ints mask)              bit i is set where lane i is true
//   Floats fused(Floats a, b, c)           a * b + c with one rounding
//   Floats pick(const float* four, Words i)     four[i & 3] in each lane
//   void load_columns(const float* p, Index stride, Floats (&out)[4])     out[c][r] = p[r * stride + c]
//   PIN(v), optional                       keeps the compiler from moving the computation of v

#ifndef PIN
#define PIN(v)
#endif

#include "../formulas/training.h"
#include "geometry.h"
#include "sums.h"
#include "transpose.h"
// The rest depend on those above, but not on each other.
#include "binarizers.h"
#include "cells.h"
#include "dot_bits.h"
#include "dot_ordered.h"
#include "dot_real.h"
#include "formats.h"
#include "packing.h"
#include "passes.h"
#include "windows.h"

#define X(kernel, ...) kernel,
extern const Family family;
const Family family = {NAME, Counter::COLUMNS, panel_words, MINILOW_KERNELS(X)};
#undef X
