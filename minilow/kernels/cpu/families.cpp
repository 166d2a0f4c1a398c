#include "family.h"

namespace minilow {

namespace portable { extern const Family family; }
namespace avx2 { extern const Family family; }

std::vector<const Family*> available_families() {
    std::vector<const Family*> families;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))
        families.push_back(&avx2::family);
#endif
    families.push_back(&portable::family);
    return families;
}

}  // namespace minilow
