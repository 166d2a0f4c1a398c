#include "family.h"

namespace minilow {

namespace portable { extern const Family family; }
namespace avx2 { extern const Family family; }
namespace avx512 { extern const Family family; }
namespace avx512_vpopcnt { extern const Family family; }
namespace neon { extern const Family family; }

std::vector<const Family*> available_families() {
    std::vector<const Family*> families;
#if defined(__x86_64__)
    // These also ask whether the operating system saves the wide registers.
#define HAS(feature) __builtin_cpu_supports(feature)
    const bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("bmi2");
    const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (has_avx512 && HAS("avx512vpopcntdq")) families.push_back(&avx512_vpopcnt::family);
    if (has_avx512) families.push_back(&avx512::family);
    if (has_avx2) families.push_back(&avx2::family);
#elif defined(__aarch64__)
    families.push_back(&neon::family);
#endif
    families.push_back(&portable::family);
    return families;
}

}  // namespace minilow
