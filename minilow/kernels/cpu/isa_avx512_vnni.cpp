// The AVX-512 family for CPUs that also have VNNI, which adds four products of bytes to each lane.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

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
#include "count_by_table.h"
#include "kernels.h"

}  // namespace minilow::avx512_vnni

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
