// The AVX-512 family for CPUs that also have VNNI and VPOPCNTDQ, a popcount in every lane.
// Only the bit products gain from that, so the other kernels are avx512_vnni's.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

namespace minilow::avx512_vnni { Family family(); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vpopcntdq,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vpopcntdq,fma,bmi2,popcnt")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics
#endif

namespace minilow::avx512_vpopcnt {

constexpr const char* NAME = "avx512_vpopcnt";
#include "isa_avx512.h"

ALWAYS_INLINE Words count_ones(Words v) { return Words(_mm512_popcnt_epi32(__m512i(v))); }
ALWAYS_INLINE Words majority_with_not(Words a, Words b, Words c) {
    return Words(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), 0xD4));
}

#include "count_by_popcount.h"
#include "helpers.h"
#include "bit_products.h"

Family family() { return with_own_bit_products(avx512_vnni::family()); }

}  // namespace minilow::avx512_vpopcnt

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
