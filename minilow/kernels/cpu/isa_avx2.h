// The primitives that the AVX2 families share. Each includes this inside its namespace.

constexpr int LANES = 8;
constexpr int ORDERED_ROWS = 6, CODE_STRIPS = 1;
#include "vectors.h"

ALWAYS_INLINE Word lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ALWAYS_INLINE Floats pick(const float* four, Words index) {
    return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(four)), __m256i(index));
}

ALWAYS_INLINE void load_columns(const float* p, Index stride, Floats (&out)[4]) {
    __m256 rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = _mm256_loadu2_m128(p + (r + 4) * stride, p + r * stride);
    const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 c = _mm256_unpacklo_ps(rows[2], rows[3]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
    out[0] = _mm256_shuffle_ps(a, c, 0x44);
    out[1] = _mm256_shuffle_ps(a, c, 0xEE);
    out[2] = _mm256_shuffle_ps(b, d, 0x44);
    out[3] = _mm256_shuffle_ps(b, d, 0xEE);
}

ALWAYS_INLINE Words widened(const std::uint8_t* p) { return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(p)))); }
#define NARROWED
ALWAYS_INLINE Digits narrowed(Ints v) {
    const __m256i fours = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0C080400));
    return Digits(_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))));
}
#define VECTOR_FLOOR(v) _mm256_floor_ps(v)
#define BYTE_CONVERSIONS
ALWAYS_INLINE Ints nearest_ints(Floats v) { return Ints(_mm256_cvtps_epi32(v)); }
ALWAYS_INLINE Ints truncated(Floats v) { return Ints(_mm256_cvttps_epi32(v)); }
ALWAYS_INLINE Bytes saturated_bytes(const Ints (&v)[4], bool is_signed) {
    const __m256i first = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1]));
    const __m256i second = _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3]));
    const __m256i bytes = is_signed ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second);
    return Bytes(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

ALWAYS_INLINE Shorts byte_pairs(Words a, Words b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
ALWAYS_INLINE Ints short_pairs(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

ALWAYS_INLINE Bytes load_table(const std::uint8_t* sixteen) {
    return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(sixteen)));
}
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes index) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}
// An empty instruction that pins a value to a register, which stops the compiler from reordering sums.
#define PIN(v) asm("" : "+x"(v))
