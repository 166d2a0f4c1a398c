// AArch64 with `sdot`, which adds four products of bytes to each lane. Only the code below the pragma uses it.
// Only the integer products gain from it, so the other kernels are neon's.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "family.h"

namespace minilow::neon { Family family(); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

namespace minilow::neon_dot {

constexpr const char* NAME = "neon_dot";
#include "isa_neon.h"

#define QUAD_PRODUCTS
constexpr bool SIGNED_QUADS = true;
// Clang before 16 declares the intrinsic only if the whole build may use it.
ALWAYS_INLINE Ints add_quads(Ints sums, Words a, Words b) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

#include "helpers.h"
#include "integer_products.h"

Family family() { return with_own_integer_products(neon::family()); }

}  // namespace minilow::neon_dot

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
