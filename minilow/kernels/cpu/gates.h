// SiLU and GELU.

#include "../formulas/gates.h"

template <int GATE>
inline void gate_run(const float* __restrict x, const float* __restrict g, float* __restrict out, Index begin, Index end) {
    if (g)
        for (Index i = begin; i < end; i++) out[i] = g[i] * gated_slope(GATE, x[i]);
    else
        for (Index i = begin; i < end; i++) out[i] = gated(GATE, x[i]);
}

inline void self_gate(int gate, In<1> x, MaybeIn<1> g, Out<1> out) {
    require(SILU <= gate && gate <= TANH_GELU, "gate must be the number of a gate, from 0 to 2");
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("out", out, x.shape);
    const auto run = gate == SILU ? gate_run<SILU> : gate == GELU ? gate_run<GELU> : gate_run<TANH_GELU>;
    parallel_runs(x.size(), 1.5 * x.size(), [=](Index begin, Index end) { run(x.data, g.data, out.data, begin, end); });
}
