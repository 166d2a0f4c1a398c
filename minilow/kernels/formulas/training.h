// One element of a surrogate gradient and of an Adam step.
#pragma once
#include "common.h"

enum Surrogate { IDENTITY, CLIP, LINEAR, QUADRATIC, EXP, GAUSSIAN, SECH2 };

FORMULA float surrogate_gradient(int kind, float x, float g, float clip, float factor) {
    if (kind == IDENTITY) return g * factor;
    if (kind == CLIP) return magnitude(x) <= 1.0f ? g * factor : 0.0f;
    const float a = magnitude(x) > clip ? clip : magnitude(x);
    float slope;
    if (kind == LINEAR) {
        slope = 2.0f * (1.0f - a);
    } else if (kind == QUADRATIC) {
        slope = 1.5f * (1.0f - a * a);
    } else if (kind == SECH2) {
        const float e = exponential(-2.0f * a);
        slope = 8.0f * e / ((1.0f + e) * (1.0f + e));
    } else {
        slope = 2.0f * exponential(kind == EXP ? -a : -a * a);
    }
    return g * (factor * slope);
}

struct AdamStep {
    float step_size, rate1, rate2, eps, decay, low, high;
};

FORMULA void adam_update(AdamStep step, float g, float& p, float& m, float& v) {
    const float mean = m + step.rate1 * (g - m);
    const float square = v + step.rate2 * (g * g - v);
    float moved = p - (step.step_size * mean / (square_root(square) + step.eps) + step.decay * p);
    moved = moved < step.low ? step.low : moved;  // written so that NaN stays NaN
    p = moved > step.high ? step.high : moved;
    m = mean;
    v = square;
}
