// CUDA C++ for an ordinary compiler. Like NVRTC it has no standard headers.
#include "runtime.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __host__
#define __forceinline__  // the statics of an inline function could not join the section below
#define __constant__ static const
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// One section, so that it can be filled with junk. g++ ignores this inside a template.
#define __shared__ static __attribute__((section("shared_memory")))

typedef __SIZE_TYPE__ size_t;
extern "C" char __start_shared_memory[] __attribute__((visibility("hidden")));
extern "C" char __stop_shared_memory[] __attribute__((visibility("hidden")));
__attribute__((used)) __shared__ char section_is_never_empty;
extern "C" char* shared_start() { return __start_shared_memory; }
extern "C" long shared_bytes() { return __stop_shared_memory - __start_shared_memory; }

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(8) int2 { int x, y; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
struct __align__(16) float4 { float x, y, z, w; };

// Arithmetic

template <class To, class From> To same_bits(From x) {
    To y = {};
    __builtin_memcpy(&y, &x, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return y;
}
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
template <class T> T __ldg(const T* p) { return *p; }

#define UNARY(name)                                                  \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return name##f(x); }                \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name, Second)                                                             \
    inline float name##f(float x, Second(float) y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, Second(float) y) { return name##f(x, y); }                \
    inline double name(double x, Second(double) y) { return __builtin_##name(x, y); }
#define SAME(T) T
#define INT(T) int
namespace math {  // apart from the C library's functions, which these call
UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(cosh) UNARY(erf)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(sin) UNARY(cos)
BINARY(fmin, SAME) BINARY(fmax, SAME) BINARY(copysign, SAME) BINARY(pow, SAME) BINARY(ldexp, INT)
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
}  // namespace math
using namespace math;
#undef UNARY
#undef BINARY
#undef SAME
#undef INT

// Meeting points and atomics. Only one fiber runs at a time.

inline void __trap() { fail("__trap()"); }
inline void __syncthreads(int line = __builtin_LINE()) { barrier(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { exchange({}, mask, line); }

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const Deposit* votes = exchange({{vote}}, mask, line);
    unsigned word = 0;
    for (int lane = 0; lane < 32; ++lane) word |= votes[lane].words[0] << lane;
    return word;
}
template <class T> T __shfl_sync(unsigned mask, T x, int from, int line = __builtin_LINE()) {
    return same_bits<T>(exchange(same_bits<Deposit>(x), mask, line)[from & 31]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T x, int flip, int line = __builtin_LINE()) {
    return __shfl_sync(mask, x, lane_number() ^ flip, line);
}
template <class T> T __shfl_down_sync(unsigned mask, T x, int step, int line = __builtin_LINE()) {
    return __shfl_sync(mask, x, lane_number() + step < 32 ? lane_number() + step : lane_number(), line);
}

template <class T> T swap_in(T* p, T value) {
    T old = *p;
    *p = value;
    return old;
}
template <class T> T atomicAdd(T* p, T x) { return swap_in(p, T(*p + x)); }
template <class T> T atomicOr(T* p, T x) { return swap_in(p, T(*p | x)); }
template <class T> T atomicMax(T* p, T x) { return swap_in(p, max(*p, x)); }

// Models of PTX instructions. An `asm` statement becomes a call of the one that its text names, with the
// operands in the order of the text.

inline size_t __cvta_generic_to_shared(const void* p) { return (const char*)p - __start_shared_memory; }

inline void ptx_cp_async_ca_shared_global(unsigned to, const void* from, int size, int filled) {
    if (to + size > shared_bytes()) fail("an asynchronous copy outside shared memory");
    start_copy(__start_shared_memory + to, from, size, filled);
}
inline void ptx_cp_async_cg_shared_global(unsigned to, const void* from, int size, int filled) {
    ptx_cp_async_ca_shared_global(to, from, size, filled);
}
inline void ptx_cp_async_commit_group() { commit_copies(); }
inline void ptx_cp_async_wait_group(int groups_left) { await_copies(groups_left); }

// Without `.ftz`, these keep the subnormals that the rest of a launch flushes.
template <class Operation> float unflushed(float a, float b, float c, Operation operation) {
    volatile float x = a, y = b, z = c;  // which pins the arithmetic between the two changes of mode
#if defined(__x86_64__)
    const unsigned control = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(control & ~0x8040u);
#endif
    x = operation(x, y, z);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(control);
#endif
    return x;
}
#define UNFLUSHED(name, formula)                                                  \
    inline void ptx_##name##_rn_f32(float& d, float a, float b, float c = 0) {    \
        d = unflushed(a, b, c, [](float a, float b, float c) { return formula; }); \
    }
UNFLUSHED(add, a + b) UNFLUSHED(mul, a * b) UNFLUSHED(div, a / b) UNFLUSHED(fma, __builtin_fmaf(a, b, c))
#undef UNFLUSHED

// With g = lane / 4 and t = lane % 4: a0..a3 = A[g][t], A[g+8][t], A[g][t+4], A[g+8][t+4];
// b0, b1 = B[g][t], B[g][t+4]; c0..c3 = C[g][2t], C[g][2t+1], C[g+8][2t], C[g+8][2t+1].
__attribute__((noinline)) inline void ptx_mma_sync_aligned_m16n8k256_row_col_s32_b1_b1_s32_and_popc(
    int& d0, int& d1, int& d2, int& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
    unsigned b1, int c0, int c1, int c2, int c3) {
    const Deposit* lanes = exchange({{a0, a1, a2, a3, b0, b1}}, ~0u, -1);
    int g = lane_number() / 4, t = lane_number() % 4, c[4] = {c0, c1, c2, c3};
    for (int i = 0; i < 4; ++i)
        for (int word = 0; word < 8; ++word) {
            unsigned a = lanes[4 * g + word % 4].words[i / 2 + word / 4 * 2];
            unsigned b = lanes[4 * (2 * t + i % 2) + word % 4].words[4 + word / 4];
            c[i] += __popc(a & b);
        }
    d0 = c[0], d1 = c[1], d2 = c[2], d3 = c[3];
}

// Each kernel's true parameter types, and a way to call it with an array of pointers to its arguments.

namespace entry {

struct Type {
    int pointer, writable, kind, size;
};

template <class T> constexpr int kind() {
    if constexpr (__is_class(T)) return 'V';
    else if constexpr (__is_same(T, bool)) return 'b';
    else return T(0.5) != T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u';
}
template <class T> constexpr Type type_of = {0, 0, kind<T>(), sizeof(T)};
template <class T> constexpr Type type_of<T*> = {1, 1, kind<T>(), sizeof(T)};
template <class T> constexpr Type type_of<const T*> = {1, 0, kind<T>(), sizeof(T)};

template <class... T> int describe(void (*)(T...), Type* types) {
    ((*types++ = type_of<T>), ...);
    return sizeof...(T);
}

template <class... T> struct Call {
    Call(void (*kernel)(T...), T... values) { kernel(values...); }
};
template <class... T> void call(void (*kernel)(T...), void** arguments) {
    Call<T...>{kernel, *static_cast<T*>(*arguments++)...};  // braces evaluate from left to right
}

}  // namespace entry

#define EXPORT_KERNEL(name)                                                                  \
    extern "C" int describe_##name(entry::Type* types) { return entry::describe(name, types); } \
    extern "C" void call_##name(void** arguments) { entry::call(name, arguments); }
