// All the kernels of one family. Its isa_*.cpp defines the primitives that helpers.h lists, includes one of the two
// bit counters (count_by_*.h) and this file, and returns with_all_kernels() from its `family()`.

#include "helpers.h"
// The rest depend on that, but not on each other.
#include "binarizers.h"
#include "cells.h"
#include "code_packing.h"
#include "code_reader.h"
#include "depthwise.h"
#include "bit_products.h"
#include "integer_products.h"
#include "dot_codes_by_bits.h"
#include "dot_ordered.h"
#include "dot_real.h"
#include "formats.h"
#include "packing.h"
#include "passes.h"
#include "windows.h"
// This one also depends on binarizers.h and formats.h.
#include "rounding.h"
// And these on integer_products.h, code_reader.h, depthwise.h or rounding.h.
#include "depthwise_codes.h"
#include "dot_saturating.h"
#include "look_ups.h"
#include "normalization.h"
// Each of these depends on the one before, and on binarizers.h or dot_ordered.h.
#include "activations.h"
#include "rows.h"
#include "attention.h"
// And these on dot_ordered.h and windows.h.
#include "convolve.h"
#include "epilogue.h"

inline Family with_all_kernels() {
#define X(kernel, ...) kernel,
    return {NAME, Counter::COLUMNS, panel_words, MINILOW_KERNELS(X)};
#undef X
}
