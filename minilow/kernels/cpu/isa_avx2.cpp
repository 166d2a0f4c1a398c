// x86-64 with AVX2, FMA and BMI2. Only the code below the pragma uses them, so the module loads on any CPU.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,bmi2,popcnt")
#endif

namespace minilow::avx2 {

constexpr const char* NAME = "avx2";
constexpr int CODE_ROWS = 5;
#include "isa_avx2.h"

#define SIGN_LOOK_UPS "sign_tables_avx2.h"
#include "count_by_table.h"
#include "kernels.h"

Family family() { return with_all_kernels(); }

}  // namespace minilow::avx2

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
