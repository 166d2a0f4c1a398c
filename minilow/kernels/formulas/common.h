// Scalar formulas that the C++ and the CUDA kernels share, so that both devices give the same bits.
// They are branch-free, so that C++ loops over them vectorise, and they include no system header.
// Whoever includes them turns off the contraction of a * b + c and defines:
//   FORMULA                          how a function is marked
//   unsigned bits_of(float)          and its inverse, float float_of(unsigned)
//   float square_root(float)         correctly rounded
#pragma once

FORMULA float magnitude(float x) { return float_of(bits_of(x) & 0x7FFFFFFFu); }

// e^x within 2 ulp for |x| <= 87, and the value at the nearer of those ends beyond. NaN stays NaN.
FORMULA float exponential(float x) {
    x = x < -87.0f ? -87.0f : x;
    x = x > 87.0f ? 87.0f : x;
    const float shifter = 12582912.0f;  // 1.5 * 2^23: adding it leaves round(x / ln 2) in the low bits
    const float shifted = x * 1.44269504f + shifter;
    const float n = shifted - shifter;
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
    const float r2 = r * r;
    const float tail = (1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040));
    const float series = 1.0f + (r + r2 * ((0.5f + r * (1.0f / 6)) + r2 * tail));
    return series * float_of((bits_of(shifted) + 127u) << 23);
}

// The finaliser of MurmurHash3 (Austin Appleby).
FORMULA unsigned mix(unsigned h) {
    h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
    h = (h ^ (h >> 13)) * 0xC2B2AE35u;
    return h ^ (h >> 16);
}

// Draw number `index` of the stream `key`: a multiple of 2^-24 in [0, 1).
FORMULA float uniform_at(unsigned long long key, unsigned long long index) {
    const unsigned low = mix((unsigned)index + (unsigned)key);
    const unsigned bits = mix(low ^ ((unsigned)(index >> 32) + (unsigned)(key >> 32)));
    return (float)(int)(bits >> 8) * (1.0f / 16777216.0f);
}
