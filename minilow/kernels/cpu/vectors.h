// Vector types of LANES 32-bit elements, by the extension that GCC and Clang share.
// Like all kernel headers, this is included inside a family's namespace, which defines LANES first.

#define INLINED __attribute__((always_inline))  // for a lambda
#define ALWAYS_INLINE inline INLINED
#ifndef UNROLL  // the builds with sanitizers do without
#define UNROLL _Pragma("GCC unroll 32")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef std::int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef std::uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef std::int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef std::uint16_t Halves __attribute__((vector_size(4 * LANES)));
typedef std::uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef std::uint8_t Digits __attribute__((vector_size(LANES)));

template <class V = Floats>
ALWAYS_INLINE V load(const void* source) {
    V v;
    std::memcpy(&v, source, sizeof v);
    return v;
}

template <class V>
ALWAYS_INLINE void store(void* target, V v) {
    std::memcpy(target, &v, sizeof v);
}

// The same for the first `count` lanes, of which there may be more than LANES or none. The rest read as 0.
template <class V = Floats, class T>
ALWAYS_INLINE V load_first(const T* source, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return load<V>(source);
#ifdef MASKED_MOVES
    if constexpr (sizeof(T) == 4) return V(load_masked(source, count));
#endif
    T lanes[LANES] = {};
    for (Index i = 0; i < count; i++) lanes[i] = source[i];
    return load<V>(lanes);
}

template <class V, class T>
ALWAYS_INLINE void store_first(T* target, V v, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return store(target, v);
#ifdef MASKED_MOVES
    if constexpr (sizeof(T) == 4) return store_masked(target, Floats(v), count);
#endif
    T lanes[LANES];
    store(lanes, v);
    for (Index i = 0; i < count; i++) target[i] = lanes[i];
}

// The element need not exist.
template <class T>
ALWAYS_INLINE void prefetch(const T* array, Index element) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(array) + element * sizeof(T)));
}

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }  // subtracting keeps -0.0
ALWAYS_INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

// Lane i is true where bit i is set.
ALWAYS_INLINE Ints lane_mask(Word bits) {
    static constexpr Word powers[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return (load<Words>(powers) & bits) != 0;
}

inline Word count_row(const Word* row, Index words) {
    Word ones = 0;
    for (Index k = 0; k + 1 < words; k += 2) ones += __builtin_popcountll(load<std::uint64_t>(row + k));
    return ones + (words % 2 ? __builtin_popcount(row[words - 1]) : 0);
}

// Call body with `flag` as a compile-time constant, so that the loops inside have no branch.
template <class Body>
ALWAYS_INLINE void specialized(bool flag, const Body& body) {
    flag ? body(std::true_type{}) : body(std::false_type{});
}

// Call body(first element, V) on strips of V vectors that cover `count` elements. Only a lone vector may be partial.
template <class Body>
ALWAYS_INLINE void in_strips(Index count, const Body& body) {
    Index at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) body(at, std::integral_constant<int, 4>{});
    for (; at < count; at += LANES) body(at, std::integral_constant<int, 1>{});
}

// What formulas/common.h asks for.
#define FORMULA ALWAYS_INLINE
FORMULA unsigned bits_of(float x) { return load<unsigned>(&x); }
FORMULA float float_of(unsigned bits) { return load<float>(&bits); }
FORMULA float square_root(float x) { return __builtin_sqrtf(x); }
