// The smooth activations x * gate(x), and the exponential and logarithm of softmax. reference/activations.py defines them.
#pragma once
#include "common.h"

enum Gate { SILU, GELU, TANH_GELU };

// e^x for x <= 0. It is 0 below -87, where it would soon be subnormal.
FORMULA float decay(float x) { return x < -87.0f ? 0.0f : exponential(x); }

// ln x for a sum of such powers, which is 1 or more. CUDA's own logarithm would round differently from the CPU's.
FORMULA float log_of_total(double x) {
    int halvings = 0;
    for (; x > 1.4142 && halvings < 128; halvings++) x *= 0.5;
    const double s = (x - 1) / (x + 1);  // ln x = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    double series = 0;
    for (int n = 17; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
    return float(halvings * 0.6931471805599453 + 2 * s * series);
}

struct Opening {
    float value, slope;
};

FORMULA Opening logistic_gate(float z) {
    const float e = decay(-magnitude(z)), upper = 1.0f / (1.0f + e), lower = e * upper;
    return {z < 0.0f ? lower : upper, lower * upper};
}

// The normal distribution. Its tail is the bell times a polynomial in t, fitted to a relative error of 3e-7.
FORMULA Opening normal_gate(float x) {
    const float bell = decay(-0.5f * x * x), t = 1.0f / (1.0f + 0.3125f * magnitude(x));
    const float rest = -0.00316819106f + t * (0.138969034f + t * (-0.135040015f + t * 0.0351543128f));
    const float tail = bell * t * (0.12466526f + t * (0.124861352f + t * (0.109918363f + t * (0.104639992f + t * rest))));
    return {x < 0.0f ? tail : 1.0f - tail, 0.398942280f * bell};
}

FORMULA Opening gate_at(int gate, float x) {
    if (gate != TANH_GELU) return gate == SILU ? logistic_gate(x) : normal_gate(x);
    const float linear = 1.59576912f, cubic = 0.0713548163f;  // (1 + tanh u) / 2 is the logistic of 2 u
    const Opening outer = logistic_gate(x * (linear + cubic * x * x));
    return {outer.value, outer.slope * (linear + 3.0f * cubic * x * x)};
}

// Beyond 100 every gate is shut or open. Stopping there keeps infinity from meeting 0.
FORMULA float not_below_shut(float x) { return x < -100.0f ? -100.0f : x; }
FORMULA float within_reach(float x) { return x > 100.0f ? 100.0f : not_below_shut(x); }

FORMULA float gated(int gate, float x) { return not_below_shut(x) * gate_at(gate, x).value; }

FORMULA float gated_slope(int gate, float x) {
    const Opening opening = gate_at(gate, within_reach(x));
    return opening.value + within_reach(x) * opening.slope;
}
