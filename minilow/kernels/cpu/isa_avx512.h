// The primitives that the AVX-512 families share. Each includes this inside its namespace.

constexpr int LANES = 16;
constexpr int ORDERED_ROWS = 8, CODE_ROWS = 8, CODE_STRIPS = 2;

// Masked moves of fewer than LANES lanes, which vectors.h uses at the end of a row.
#define MASKED_MOVES
inline unsigned first_lanes(Index count) { return (1u << std::max<Index>(count, 0)) - 1; }
inline __m512 load_masked(const void* source, Index count) { return _mm512_maskz_loadu_ps(first_lanes(count), source); }
inline void store_masked(void* target, __m512 v, Index count) { _mm512_mask_storeu_ps(target, first_lanes(count), v); }
#include "vectors.h"

ALWAYS_INLINE Word lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// With the four values repeated, bits 2 and 3 of an index make no difference.
ALWAYS_INLINE Floats pick(const float* four, Words index) {
    return _mm512_permutexvar_ps(__m512i(index), _mm512_broadcast_f32x4(load<__m128>(four)));
}

#define VECTOR_FLOOR(v) _mm512_roundscale_ps(v, _MM_FROUND_FLOOR)

#define WIDE_PICK
ALWAYS_INLINE Floats pick_of_16(const float* sixteen, Words index) {
    return _mm512_permutexvar_ps(__m512i(index), load<__m512>(sixteen));
}

ALWAYS_INLINE void load_columns(const float* p, Index stride, Floats (&out)[4]) {
    __m512 rows[4];
    UNROLL for (int r = 0; r < 4; r++) {
        rows[r] = _mm512_broadcast_f32x4(load<__m128>(p + r * stride));
        UNROLL for (int q = 1; q < 4; q++)
            rows[r] = _mm512_mask_broadcast_f32x4(rows[r], 15 << 4 * q, load<__m128>(p + (r + 4 * q) * stride));
    }
    const __m512 a = _mm512_unpacklo_ps(rows[0], rows[1]), b = _mm512_unpackhi_ps(rows[0], rows[1]);
    const __m512 c = _mm512_unpacklo_ps(rows[2], rows[3]), d = _mm512_unpackhi_ps(rows[2], rows[3]);
    out[0] = _mm512_shuffle_ps(a, c, 0x44);
    out[1] = _mm512_shuffle_ps(a, c, 0xEE);
    out[2] = _mm512_shuffle_ps(b, d, 0x44);
    out[3] = _mm512_shuffle_ps(b, d, 0xEE);
}

ALWAYS_INLINE Words widened(const std::uint8_t* p) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(p))); }

#define BYTE_CONVERSIONS
ALWAYS_INLINE Ints nearest_ints(Floats v) { return Ints(_mm512_cvtps_epi32(v)); }
ALWAYS_INLINE Ints truncated(Floats v) { return Ints(_mm512_cvttps_epi32(v)); }
ALWAYS_INLINE Bytes saturated_bytes(const Ints (&v)[4], bool is_signed) {
    const __m512i first = _mm512_packs_epi32(__m512i(v[0]), __m512i(v[1]));
    const __m512i second = _mm512_packs_epi32(__m512i(v[2]), __m512i(v[3]));
    const __m512i bytes = is_signed ? _mm512_packs_epi16(first, second) : _mm512_packus_epi16(first, second);
    return Bytes(_mm512_permutexvar_epi32(__m512i(Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), bytes));
}

#ifdef QUAD_PRODUCTS
constexpr bool SIGNED_QUADS = false;
ALWAYS_INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

#define SIGN_LOOK_UPS "sign_tables_avx512.h"
ALWAYS_INLINE Shorts pick_shorts(Words table, Words indices) {
    return Shorts(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}
#else
ALWAYS_INLINE Shorts byte_pairs(Words a, Words b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
ALWAYS_INLINE Ints short_pairs(Shorts a, Shorts b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#endif

ALWAYS_INLINE Bytes load_table(const std::uint8_t* sixteen) {
    return Bytes(_mm512_broadcast_i32x4(load<__m128i>(sixteen)));
}
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes index) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}
#define PIN(v) asm("" : "+v"(v))
