// Rounding to floating-point, block floating-point and MX formats. reference/formats.py defines it.
// It works on the integer bits, so it is exact for subnormals on a device that flushes them. Whoever includes
// this also defines ieee_sum, ieee_product and ieee_quotient, which keep subnormals.
#pragma once
#include "common.h"

enum Scaling { UNSCALED, STRETCHED, BFP_EXPONENT, MX_EXPONENT };
enum Rounding { RNE, RNAZ, RNTZ, RTZ, UP, DOWN, STOCHASTIC };
enum Overflow { SATURATE, TO_INFINITY, STAY_FINITE };

struct Format {
    int scaling, rounding, fraction, least;
    float largest;
    int overflow, daz;
    float eps;
    int half;
};

constexpr int INFINITE = 0x7F800000, QUIET_NAN = 0x7FC00000, ONE = 0x3F800000, HALF = 0x3F000000;

FORMULA int smaller(int a, int b) { return a < b ? a : b; }
FORMULA int larger(int a, int b) { return a > b ? a : b; }
FORMULA int size_of(float x) { return (int)(bits_of(x) & 0x7FFFFFFFu); }  // orders magnitudes, with NaN on top
FORMULA float power_of_two(int n) { return float_of((unsigned)(n + 127) << 23); }

// floor(log2) of the float with these bits; far below any other for 0.
FORMULA int exponent_of(int size) {
    return size >> 23 ? (size >> 23) - 127 : (int)(bits_of((float)size) >> 23) - 276;
}

// Round a magnitude to a multiple of 2^least and, if `floating`, to `fraction` bits after its leading one.
// It goes up if the bits of the dropped part, a float in [0, 1), exceed `threshold`; `even` breaks a tie.
FORMULA int round_size(int size, int least, bool floating, int fraction, int threshold, bool even) {
    const int binade = larger(size >> 23, 1), digits = size - ((binade - 1) << 23);
    int drop = least + 150 - binade;
    if (floating) drop = larger(drop, (int)(bits_of((float)digits) >> 23) - 127 - fraction);
    drop = smaller(larger(drop, 0), 64);
    const int unit = 1 << smaller(drop, 24), rest = digits & (unit - 1);
    const int dropped = (int)bits_of((float)rest * power_of_two(-drop));
    const bool up = dropped + (even & ((digits & unit) != 0)) > threshold;
    const int below = drop < 24 ? size - rest : 0, step = drop < 24 ? unit : (int)bits_of(power_of_two(least));
    return (int)((unsigned)below + (unsigned)(up ? step : 0));
}

// A format as it applies to one block. Magnitudes are held as their bits, and pairs are (positive, negative).
struct Grid {
    int fraction, least, limit, floor, infinity, poison;
    int positive_threshold, negative_threshold, positive_beyond, negative_beyond;
    bool even;
    float factor;
};

FORMULA int threshold_for(int rounding, int outwards) {
    if (rounding <= RNTZ) return HALF - (rounding == RNAZ);
    return rounding == outwards ? 0 : ONE;
}

// `peak` is the greatest size_of in the block.
FORMULA Grid grid_for(Format format, int scaling, int peak) {
    Grid grid;
    grid.factor = 1.0f;
    int shift = 0, overflow = format.overflow;
    if (scaling == STRETCHED) {
        const float factor = ieee_quotient(format.largest, float_of(peak));
        // The product with the peak may land an ulp above the largest value, which is no overflow.
        if (size_of(factor) > 0 && size_of(factor) < INFINITE) grid.factor = factor, overflow = SATURATE;
    } else if (scaling == BFP_EXPONENT) {
        peak = size_of(ieee_sum(float_of(peak), format.eps));
        const int top = format.half && peak < INFINITE ? round_size(peak, -24, true, 10, HALF, true) : peak;
        shift = top > 1 ? smaller(exponent_of(top - 1) + 1, 128) : top ? -149 : 0;
    } else if (scaling == MX_EXPONENT) {
        shift = smaller(larger(exponent_of(peak) - exponent_of(size_of(format.largest)), -127), 127);
    }
    const float limit = ieee_product(format.largest * power_of_two(shift / 2), power_of_two(shift - shift / 2));
    grid.fraction = format.fraction;
    grid.least = format.least + shift;
    grid.limit = size_of(limit);
    grid.floor = format.daz ? size_of(power_of_two(format.least + format.fraction)) : 0;
    grid.infinity = overflow == SATURATE ? grid.limit : INFINITE;
    grid.poison = peak >= INFINITE ? QUIET_NAN : 0;
    grid.even = format.rounding == RNE;
    grid.positive_threshold = threshold_for(format.rounding, UP);
    grid.negative_threshold = threshold_for(format.rounding, DOWN);
    const int beyond = overflow == TO_INFINITY ? INFINITE : grid.limit;
    grid.positive_beyond = format.rounding == RTZ || format.rounding == DOWN ? grid.limit : beyond;
    grid.negative_beyond = format.rounding == RTZ || format.rounding == UP ? grid.limit : beyond;
    return grid;
}

// `draw`, from [0, 1), is read if `stochastic`.
FORMULA float rounded(Grid grid, int scaling, bool stochastic, float x, float draw) {
    if (scaling == STRETCHED) x = ieee_product(x, grid.factor);
    const unsigned sign = bits_of(x) & 0x80000000u;
    const bool shared = scaling >= BFP_EXPONENT;
    const int size = !shared && size_of(x) < grid.floor ? 0 : size_of(x);
    // floor(z + draw) moves z > 0 outwards if the dropped part is at least 1 - draw, and z < 0 if it exceeds draw.
    const int positive = stochastic ? (int)bits_of(1.0f - draw) - 1 : grid.positive_threshold;
    const int negative = stochastic ? (int)bits_of(draw) : grid.negative_threshold;
    int y = round_size(size, grid.least, scaling != BFP_EXPONENT, grid.fraction, sign ? negative : positive,
                       !stochastic && grid.even);
    if (shared) return float_of((unsigned)(smaller(y, grid.limit) | grid.poison) | sign);
    y = y > grid.limit ? (sign ? grid.negative_beyond : grid.positive_beyond) : y;
    if (scaling == STRETCHED) {
        const int undone = size_of(ieee_quotient(float_of(y), grid.factor));
        y = y < INFINITE ? smaller(undone, INFINITE - 1) : y;
    }
    y = size == INFINITE ? grid.infinity : y;
    return float_of((unsigned)(size > INFINITE ? size : y) | sign);
}

// log2 of the least step that a block of codes may have.
FORMULA int least_step(Format format) { return format.half ? -24 : -149; }

// What one code of an evenly spaced block stands for.
FORMULA float step_of(Format format, Grid grid, int peak) {
    const int n = larger(grid.least, least_step(format));
    return float_of(grid.poison ? QUIET_NAN : !peak ? 0 : n < -126 ? 1 << (n + 149) : (n + 127) << 23);
}

// The code of a rounded value.
FORMULA int code_of(float y, float step) {
    const float z = ieee_quotient(y, step), shifter = 12582912.0f;
    return z - z == 0.0f ? (int)bits_of(z + shifter) - (int)bits_of(shifter) : 0;  // 0 unless z is finite
}
