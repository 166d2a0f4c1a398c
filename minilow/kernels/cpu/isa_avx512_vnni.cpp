// The AVX-512 family for CPUs that also have VNNI, which adds four products of bytes to each lane.
// Only the integer products gain from that, so the other kernels are avx512's.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

namespace minilow::avx512 { Family family(); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi2,popcnt")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics
#endif

namespace minilow::avx512_vnni {

constexpr const char* NAME = "avx512_vnni";
#define QUAD_PRODUCTS
#include "isa_avx512.h"
#include "helpers.h"
#include "integer_products.h"

Family family() { return with_own_integer_products(avx512::family()); }

}  // namespace minilow::avx512_vnni

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
