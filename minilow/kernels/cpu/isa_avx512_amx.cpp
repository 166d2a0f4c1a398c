// The family for Intel's CPUs with AMX, whose matrix unit multiplies 16 x 64 bytes by 64 x 16 in one instruction.
// Only the integer products gain from that, so the other kernels are avx512_vpopcnt's.
#if defined(__x86_64__)
#include <immintrin.h>

#include "family.h"

#ifdef CAN_BUILD_AMX
namespace minilow::avx512_vpopcnt { Family family(); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("amx-tile,amx-int8,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi2,popcnt"))), apply_to = function)
#else
#pragma GCC target("amx-tile,amx-int8,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi2,popcnt")
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics
#endif

namespace minilow::avx512_amx {

constexpr const char* NAME = "avx512_amx";
#define QUAD_PRODUCTS
#define MATRIX_UNIT
#include "isa_avx512.h"
#undef SIGN_LOOK_UPS  // they pay only on AMD's CPUs
#include "helpers.h"
#include "multiply_quads.h"
#include "dot_codes.h"

Family family() {
    Family family = avx512_vpopcnt::family();
    family.name = NAME;
    family.dot_codes = dot_codes;
    return family;
}

}  // namespace minilow::avx512_amx

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
#endif
