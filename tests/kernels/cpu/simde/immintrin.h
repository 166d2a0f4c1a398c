// Stands in for the compiler's header: SIMDe's portable versions of the x86 intrinsics, under their own names.
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

// SIMDe rounds the product before it adds.
#undef _mm512_fmadd_ps
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
}

#undef _mm256_fmadd_ps
inline __m256 _mm256_fmadd_ps(__m256 a, __m256 b, __m256 c) {
    for (int i = 0; i < 8; i++) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
}

// AVX-VNNI's instruction is AVX-512's under another encoding.
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// SIMDe 0.7 lacks these. Like the instructions, they touch no memory outside the mask.
#undef _mm512_maskz_loadu_ps
inline __m512 _mm512_maskz_loadu_ps(unsigned mask, const void* source) {
    __m512 v = {};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) v[i] = static_cast<const float*>(source)[i];
    return v;
}

#undef _mm512_mask_storeu_ps
inline void _mm512_mask_storeu_ps(void* target, unsigned mask, __m512 v) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) static_cast<float*>(target)[i] = v[i];
}

#undef _mm512_cvtepu8_epi32
inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
    std::int32_t lanes[16];
    for (int i = 0; i < 16; i++) lanes[i] = reinterpret_cast<const std::uint8_t*>(&bytes)[i];
    return simde_mm512_loadu_si512(lanes);
}

// Out of range, and for NaN, the instructions give the least integer.
inline __m512i converted(__m512 v, float (*round)(float)) {
    std::int32_t lanes[16];
    for (int i = 0; i < 16; i++) lanes[i] = std::abs(v[i]) < 0x1p31f ? std::int32_t(round(v[i])) : INT32_MIN;
    return simde_mm512_loadu_si512(lanes);
}
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(v) converted(v, ::nearbyintf)
#undef _mm512_cvttps_epi32
#define _mm512_cvttps_epi32(v) converted(v, ::truncf)

// SIMDe 0.7 gives this alias the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// AMX, which SIMDe lacks. These read and write just what the instructions do, so AddressSanitizer checks that too.
struct EmulatedTiles {
    struct {
        std::uint8_t palette, reserved[15];
        std::uint16_t bytes[16];
        std::uint8_t rows[16];
    } shapes;
    std::uint8_t data[8][16][64];

    void load(int tile, const void* from, long stride) {
        for (int r = 0; r < shapes.rows[tile]; r++)
            std::memcpy(data[tile][r], static_cast<const char*>(from) + r * stride, shapes.bytes[tile]);
    }

    void store(int tile, void* to, long stride) const {
        for (int r = 0; r < shapes.rows[tile]; r++)
            std::memcpy(static_cast<char*>(to) + r * stride, data[tile][r], shapes.bytes[tile]);
    }

    __attribute__((no_sanitize("address", "undefined"))) void multiply(int sums, int a, int b) {
        const bool fit = shapes.rows[sums] == shapes.rows[a] && shapes.bytes[sums] == shapes.bytes[b];
        if (shapes.palette != 1 || !fit || shapes.bytes[a] != 4 * shapes.rows[b]) std::abort();
        for (int r = 0; r < shapes.rows[sums]; r++)
            for (int c = 0; c < shapes.bytes[sums] / 4; c++) {
                std::uint32_t sum;
                std::memcpy(&sum, data[sums][r] + 4 * c, 4);
                for (int k = 0; k < shapes.bytes[a]; k++) sum += data[a][r][k] * std::int8_t(data[b][k / 4][4 * c + k % 4]);
                std::memcpy(data[sums][r] + 4 * c, &sum, 4);
            }
    }
};
inline thread_local EmulatedTiles tiles;
#define _tile_loadconfig(given) std::memcpy(&tiles.shapes, given, 64)
#define _tile_release() (tiles.shapes = {})
#define _tile_zero(tile) std::memset(tiles.data[tile], 0, sizeof tiles.data[tile])
#define _tile_loadd tiles.load
#define _tile_stored tiles.store
#define _tile_dpbusd tiles.multiply

#define asm(...)  // there is no register wide enough to pin a vector to
