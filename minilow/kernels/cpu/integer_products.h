// The kernels that use the family's Multiplier, and so gain from an instruction for products of bytes.

#ifdef QUAD_PRODUCTS
#include "multiply_quads.h"
#else
#include "multiply_pairs.h"
#endif
#include "dot_codes.h"
// These depend on dot_codes.h.
#include "convolve_code_sums.h"
#include "packed_codes.h"

// For a family that takes all its other kernels from `family`, and so need not compile them.
inline Family with_own_integer_products(Family family) {
    family.name = NAME;
    family.dot_codes = dot_codes;
    family.convolve_code_sums = convolve_code_sums;
    family.dot_packed = dot_packed;
    return family;
}
