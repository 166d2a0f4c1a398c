#include "family.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace minilow {

// Each of these is compiled for its own instruction set, so it may be called only on a CPU that has it.
namespace portable { Family family(); }
namespace avx2 { Family family(); }
namespace avx_vnni { Family family(); }
namespace avx512 { Family family(); }
namespace avx512_vnni { Family family(); }
namespace avx512_vpopcnt { Family family(); }
namespace avx512_amx { Family family(); }
namespace neon { Family family(); }
namespace neon_dot { Family family(); }

#if defined(__x86_64__) && defined(__linux__) && defined(CAN_BUILD_AMX)
// Linux lets a process use the registers of AMX only once it has asked.
static bool may_use_amx() {
    constexpr unsigned TILE_AND_INT8 = 3 << 24;
    constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    unsigned features = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return (features & TILE_AND_INT8) == TILE_AND_INT8 && syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#endif

std::vector<Family> available_families() {
    std::vector<Family> families;
#if defined(__x86_64__)
    // These also ask whether the operating system saves the wide registers.
#define HAS(feature) __builtin_cpu_supports(feature)
    const bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("bmi2");
    const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    const bool has_vnni = has_avx512 && HAS("avx512vnni");
    const bool has_vpopcnt = has_vnni && HAS("avx512vpopcntdq");
#if defined(__linux__) && defined(CAN_BUILD_AMX)
    if (has_vpopcnt && may_use_amx()) families.push_back(avx512_amx::family());
#endif
    if (has_vpopcnt) families.push_back(avx512_vpopcnt::family());
    if (has_vnni) families.push_back(avx512_vnni::family());
    if (has_avx512) families.push_back(avx512::family());
#ifdef CAN_BUILD_AVX_VNNI
    unsigned features = 0, unused;  // older versions of Clang have no name for this one
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    if (has_avx2 && (features & bit_AVXVNNI)) families.push_back(avx_vnni::family());
#endif
    if (has_avx2) families.push_back(avx2::family());
#elif defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD)  // as on all of Apple's
    families.push_back(neon_dot::family());
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) families.push_back(neon_dot::family());
#endif
    families.push_back(neon::family());
#endif
    families.push_back(portable::family());
    return families;
}

}  // namespace minilow
