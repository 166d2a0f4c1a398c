// AArch64, where every CPU has NEON.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "family.h"

namespace minilow::neon {

constexpr const char* NAME = "neon";
#include "isa_neon.h"
#define GENERIC_PAIRS

#include "count_by_table.h"
#include "kernels.h"

Family family() { return with_all_kernels(); }

}  // namespace minilow::neon
#endif
