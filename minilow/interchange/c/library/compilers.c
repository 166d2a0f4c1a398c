/* What the kernels ask of a compiler. They are plain C99 without it, and give the same bits. */

/* A KERNEL is compiled into its caller, and a SHARED function only once. A step stays APART to keep the stack small. */
#if defined(__GNUC__)
#if defined(__arm__) && !defined(__clang__) /* these passes reorder the sums until they no longer fit the registers */
#pragma GCC optimize("no-schedule-insns", "no-tree-reassoc", "no-tree-ter")
#endif
#define KERNEL static inline __attribute__((always_inline))
#define SHARED static __attribute__((noinline))
#define RARELY(condition) __builtin_expect(condition, 0)
#if __GNUC__ >= 8 && !defined(__clang__) /* without noipa, GCC 12 can overlook a loop's stores and drop the call */
#define APART static __attribute__((noipa))
#else
#define APART SHARED
#endif
#else
#define KERNEL static inline
#define SHARED static
#define RARELY(condition) (condition)
#define APART static
#endif

/* Has two values in registers at this point. So one instruction loads both, and a constant is not made anew each time. */
#if defined(__GNUC__) && defined(__thumb2__)
#define IN_REGISTERS(a, b) __asm__("" : "+r"(a), "+r"(b))
#else
#define IN_REGISTERS(a, b) (void)0
#endif

#if __GNUC__ >= 8 && !defined(__clang__)
#define UNROLL _Pragma("GCC unroll 16")
#else
#define UNROLL
#endif

#if defined(__ARM_FEATURE_SIMD32) && (__GNUC__ >= 10 || defined(__clang__))
#include <arm_acle.h>
#define HAS_DSP
#endif
