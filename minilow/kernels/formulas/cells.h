// One hidden unit of a recurrent cell. reference/cells.py defines it. A unit's gates lie `H` floats apart.
#pragma once
#include "common.h"

enum Cell { LSTM_CELL, GRU_CELL, TANH_CELL, RELU_CELL };

FORMULA int gate_count(int cell) { return cell == LSTM_CELL ? 4 : cell == GRU_CELL ? 3 : 1; }

FORMULA float logistic(float x) { return 1.0f / (1.0f + exponential(-x)); }

FORMULA float hyperbolic_tangent(float x) {
    const float e = exponential(-2.0f * magnitude(x)), s = x * x;
    const float far = float_of(bits_of((1.0f - e) / (1.0f + e)) | (bits_of(x) & 0x80000000u));
    // Near 0 that difference cancels, so the Taylor series takes over.
    const float near = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
    return s < 0.0625f ? near : far;
}

// The GRU's last gate depends on its first. Every other one is a function of a + k alone.
FORMULA int simple_gates(int cell) { return cell == GRU_CELL ? 2 : gate_count(cell); }

FORMULA float simple_gate(int cell, int gate, float z) {
    if (cell == RELU_CELL) return z <= 0.0f ? 0.0f : z;
    return cell == TANH_CELL || gate == 2 ? hyperbolic_tangent(z) : logistic(z);
}

// Finish a unit whose simple gates are done. `an` and `kn` are the GRU's last products, with their biases.
FORMULA void unit_forward(int cell, long long H, float* gates, float an, float kn, float previous, float& memory,
                          float& h) {
    if (cell == LSTM_CELL) {
        const float c = gates[H] * previous + gates[0] * gates[2 * H];
        memory = c, h = gates[3 * H] * hyperbolic_tangent(c);
    } else if (cell == GRU_CELL) {
        const float z = gates[H], n = hyperbolic_tangent(an + gates[0] * kn);
        gates[2 * H] = n, memory = kn, h = (1.0f - z) * n + z * previous;
    } else {
        memory = h = gates[0];
    }
}

FORMULA void unit_backward(int cell, long long H, const float* gates, float previous, float memory, float gh,
                           float& carry, float* ga, float* gk) {
    if (cell == LSTM_CELL) {
        const float i = gates[0], f = gates[H], g = gates[2 * H], o = gates[3 * H];
        const float t = hyperbolic_tangent(memory), gc = carry + gh * o * (1.0f - t * t);
        ga[0] = gc * g * i * (1.0f - i);
        ga[H] = gc * previous * f * (1.0f - f);
        ga[2 * H] = gc * i * (1.0f - g * g);
        ga[3 * H] = gh * t * o * (1.0f - o);
        carry = gc * f;
    } else if (cell == GRU_CELL) {
        const float r = gates[0], z = gates[H], n = gates[2 * H], total = gh + carry;
        const float gn = total * (1.0f - z) * (1.0f - n * n);
        const float gr = gn * memory * r * (1.0f - r), gz = total * (previous - n) * z * (1.0f - z);
        ga[0] = gr, ga[H] = gz, ga[2 * H] = gn;
        gk[0] = gr, gk[H] = gz, gk[2 * H] = gn * r;
        carry = total * z;
    } else {
        ga[0] = cell == TANH_CELL ? gh * (1.0f - memory * memory) : memory <= 0.0f ? 0.0f : gh;
    }
}
