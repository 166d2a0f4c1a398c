// The gate arithmetic of one time step. reference/cells.py defines each kernel.
#include "../formulas/cells.h"

FORMULA i64 first_gate(int cell, i64 unit, i64 H) { return unit + unit / H * (gate_count(cell) - 1) * H; }

KERNEL void cell_forward(int cell, float* gates, const float* k, OPTIONAL const float* bx, OPTIONAL const float* bh,
                         const float* previous, float* memory, float* h, i64 size, i64 H) {
    FOR_EACH(i, size) {
        const i64 at = first_gate(cell, i, H);
        float a = 0, recurrent = 0;
        for (int gate = 0; gate < gate_count(cell); ++gate) {
            a = gates[at + gate * H], recurrent = k[at + gate * H];
            if (bx) a += bx[i % H + gate * H], recurrent += bh[i % H + gate * H];
            if (gate < simple_gates(cell)) gates[at + gate * H] = simple_gate(cell, gate, a + recurrent);
        }
        unit_forward(cell, H, gates + at, a, recurrent, previous[i], memory[i], h[i]);
    }
}

KERNEL void cell_backward(int cell, const float* gates, const float* previous, const float* memory, const float* gy,
                          const float* gh, float* carry, float* ga, OPTIONAL float* gk, i64 size, i64 H) {
    FOR_EACH(i, size) {
        const i64 at = first_gate(cell, i, H);
        unit_backward(cell, H, gates + at, previous[i], memory[i], gy[i] + gh[i], carry[i], ga + at,
                      (gk ? gk : ga) + at);
    }
}
