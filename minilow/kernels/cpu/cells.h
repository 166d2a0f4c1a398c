// The gate arithmetic of one time step.

#include "../formulas/cells.h"

// A row's gates share an array, and no compiler can tell that they do not overlap.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// Call row(cell, b, values) for each row of a matrix of any strides, with the cell as a compile-time constant and
// a copy of that row, which it may change.
template <int CELL = RELU_CELL, class Row>
inline void each_row(int cell, In<2> matrix, double cycles, const Row& row) {
    if constexpr (CELL > 0)
        if (cell != CELL) return each_row<CELL - 1>(cell, matrix, cycles, row);
    constexpr Index GROUP = 4;  // what copy_matrix transposes at once
    const Index B = matrix.shape[0], width = matrix.shape[1], stride = width + 16;
    parallel_runs(ceil_div(B, GROUP), cycles, [&](Index begin, Index end) {
        float* copies = static_cast<float*>(scratch(GROUP * stride * sizeof(float)));
        for (Index top = begin * GROUP; top < std::min(B, end * GROUP); top += GROUP) {
            const Index rows = std::min(GROUP, B - top);
            copy_matrix(matrix.at(top), matrix.stride[0], matrix.stride[1], rows, width, copies, stride);
            for (Index r = 0; r < rows; r++) row(std::integral_constant<int, CELL>{}, top + r, copies + r * stride);
        }
    });
}

inline Index gates_width(int cell, Index H) {
    require(LSTM_CELL <= cell && cell <= RELU_CELL, "cell must be the number of a cell, from 0 to 3");
    return gate_count(cell) * H;
}

inline void cell_forward(int cell, Out<2> gates, In<2> k, MaybeIn<1> bx, MaybeIn<1> bh, In<2> previous,
                         Out<2> memory, Out<2> h) {
    const Index B = h.shape[0], H = h.shape[1], width = gates_width(cell, H);
    expect("gates", gates, {B, width});
    expect("k", k, {B, width}, STRIDED);
    expect("bx", bx, {width});
    expect("bh", bh, {width});
    require(bx.given == bh.given, "bx and bh must come together");
    expect("previous", previous, {B, H});
    expect("memory", memory, {B, H});
    expect("h", h, {B, H});
    // Short loops, one for each gate, let the CPU overlap the long chains of neighbouring vectors.
    each_row(cell, k, 3.0 * gates.size(), [=](auto kind, Index b, float* recurrent) {
        const Index units = H, count = gate_count(kind) * units, last = count - units;
        const float *before = previous.at(b), *for_a = bx.data, *for_k = bh.data;
        float *a = gates.at(b), *kept = memory.at(b), *after = h.at(b);
        if (bx) {
            INDEPENDENT for (Index j = 0; j < count; j++) a[j] += for_a[j], recurrent[j] += for_k[j];
        }
        UNROLL for (int gate = 0; gate < 4; gate++) {
            const Index end = gate < simple_gates(kind) ? (gate + 1) * units : 0;
            INDEPENDENT for (Index j = gate * units; j < end; j++) a[j] = simple_gate(kind, gate, a[j] + recurrent[j]);
        }
        INDEPENDENT for (Index j = 0; j < units; j++)
            unit_forward(kind, units, a + j, a[last + j], recurrent[last + j], before[j], kept[j], after[j]);
    });
}

inline void cell_backward(int cell, In<2> gates, In<2> previous, In<2> memory, In<2> gy, In<2> gh, Out<2> carry,
                          Out<2> ga, Maybe<float, 2> gk) {
    const Index B = gy.shape[0], H = gy.shape[1], width = gates_width(cell, H);
    expect("gates", gates, {B, width});
    expect("previous", previous, {B, H});
    expect("memory", memory, {B, H});
    expect("gy", gy, {B, H});
    expect("gh", gh, {B, H}, STRIDED);
    expect("carry", carry, {B, H});
    expect("ga", ga, {B, width});
    expect("gk", gk, {B, width});
    require(gk.given == (cell == GRU_CELL), "gk goes with the GRU, and with no other cell");
    each_row(cell, gh, 1.5 * gates.size(), [=](auto kind, Index b, const float* later) {
        const Index units = H;
        const float *saved = gates.at(b), *before = previous.at(b), *kept = memory.at(b), *above = gy.at(b);
        float *carried = carry.at(b), *for_a = ga.at(b), *for_k = gk ? gk.at(b) : for_a;
        INDEPENDENT for (Index j = 0; j < units; j++)
            unit_backward(kind, units, saved + j, before[j], kept[j], above[j] + later[j], carried[j], for_a + j,
                          for_k + j);
    });
}
