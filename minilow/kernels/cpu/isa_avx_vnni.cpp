// The AVX2 family for CPUs that have VNNI without AVX-512, as Intel's desktop and laptop CPUs do.
// Only the integer products gain from that, so the other kernels are avx2's.
#include "family.h"

#if defined(__x86_64__) && defined(CAN_BUILD_AVX_VNNI)
#include <immintrin.h>

namespace minilow::avx2 { Family family(); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,avxvnni,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,avxvnni,fma,bmi2,popcnt")
#endif

namespace minilow::avx_vnni {

constexpr const char* NAME = "avx_vnni";
constexpr int CODE_ROWS = 6;  // twelve sums hide the instruction's latency
#include "isa_avx2.h"

#define QUAD_PRODUCTS
constexpr bool SIGNED_QUADS = false;
ALWAYS_INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

#include "helpers.h"
#include "integer_products.h"

Family family() { return with_own_integer_products(avx2::family()); }

}  // namespace minilow::avx_vnni

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
