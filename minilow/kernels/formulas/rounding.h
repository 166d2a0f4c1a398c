// Rounding to a step times a whole number. reference/rounding.py defines it.
// Whoever includes this defines what formats.h asks for, nearest_whole (rint) and whole_below (floor).
#pragma once
#include "formats.h"

constexpr int OUTWARDS = STOCHASTIC + 1;

struct Levels {
    int low, high, rounding, wraps;
    float gain;
};

// Levels as they apply under one step. The thresholds are those of `round_size`.
struct Ladder {
    float low, high, gain, divisor, zero;
    int positive_threshold, negative_threshold;
};

FORMULA Ladder ladder_for(Levels levels, float step, float zero) {
    const bool outwards = levels.rounding == OUTWARDS;
    return {(float)levels.low, (float)levels.high, levels.gain, size_of(step) ? step : 1.0f, zero,
            outwards ? 0 : threshold_for(levels.rounding, UP), outwards ? 0 : threshold_for(levels.rounding, DOWN)};
}

// Element i draws `difference_of` uniform_at(key, i % DRAW_PERIOD) and uniform_at(key, DRAW_PERIOD + i / DRAW_PERIOD).
constexpr int DRAW_PERIOD = 1024;
FORMULA float difference_of(float a, float b) { return (a - b) - whole_below(a - b); }

// v = x / step + zero. Subtracting 0 keeps -0.0, where adding it would not.
FORMULA float position(float x, float step, float zero) { return ieee_sum(ieee_quotient(x, step), -(0.0f - zero)); }

FORMULA float clamped(float n, float low, float high) {
    n = n < low ? low : n;
    return n > high ? high : n;
}

FORMULA float whole_at_random(float v, float draw) {
    const float n = whole_below(v);
    return v - n > draw ? n + 1.0f : n;
}

// Any rounding but RNE and STOCHASTIC. NaN has no bits to drop, so it stays.
FORMULA float whole_by_rule(float v, Ladder ladder) {
    const unsigned sign = bits_of(v) & 0x80000000u;
    const int threshold = sign ? ladder.negative_threshold : ladder.positive_threshold;
    return float_of((unsigned)round_size(size_of(v), 0, false, 0, threshold, false) | sign);
}

// Every operation is exact, because the number of levels is a power of two. An infinity gives NaN.
FORMULA float wrapped(float n, float low, float high) {
    const float count = high - low + 1.0f, rest = n - count * nearest_whole(n / count);
    return rest + (rest < low ? count : 0.0f) - (rest > high ? count : 0.0f);
}

// The level of x, or NaN. `draw`, from [0, 1), is read if the rounding is STOCHASTIC.
FORMULA float level_of(Ladder ladder, int rounding, bool wraps, float x, float draw) {
    const float v = position(ieee_product(x, ladder.gain), ladder.divisor, ladder.zero);
    const float n = rounding == RNE          ? nearest_whole(v)
                    : rounding == STOCHASTIC ? whole_at_random(v, draw)
                                             : whole_by_rule(v, ladder);
    return wraps ? wrapped(n, ladder.low, ladder.high) : clamped(n, ladder.low, ladder.high);
}

FORMULA unsigned char code_of(float level) { return (unsigned char)(int)(level == level ? level : 0.0f); }

// The gradient of x, and its term of the step's.
struct LevelGradient {
    float of_x, of_step;
};

FORMULA LevelGradient level_gradient(float x, float g, float step, float zero, float low, float high) {
    const float v = position(x, step, zero), held = clamped(v, low, high);
    const bool inside = held == v;
    return {inside ? g : 0.0f, g * (nearest_whole(held) - (inside ? v : zero))};
}
