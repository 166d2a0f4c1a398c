// x86-64 with AVX-512 F, BW, DQ and VL. Only the code below the pragma uses them, so the module loads on any CPU.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi2,popcnt")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics
#endif

namespace minilow::avx512 {

constexpr const char* NAME = "avx512";
#include "isa_avx512.h"
#include "count_by_table.h"
#include "kernels.h"

Family family() { return with_all_kernels(); }

}  // namespace minilow::avx512

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
