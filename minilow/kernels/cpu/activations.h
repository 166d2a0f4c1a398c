// SiLU, GELU and ReLU.

#include "../formulas/activations.h"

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

// Call body(word, whole) on the words of a mask for `size` elements. Only the last may lack some of its 32.
template <class Body>
inline void in_words(Index size, const Body& body) {
    parallel_runs(size / 32, 0.3 * size, [&](Index begin, Index end) {
        const Body local = body;  // this copy stays in registers, since no store can alias it
        for (Index word = begin; word < end; word++) local(word, std::true_type{});
    });
    if (size % 32) body(size / 32, std::false_type{});
}

inline void relu(In<1> x, float top, Out<1> out, Maybe<Word, 1> mask) {
    const Index size = x.size();
    expect("x", x, x.shape);
    expect("out", out, x.shape);
    expect("mask", mask, {word_count(size)});
    const float limit = top == INFINITY ? top : std::nextafter(top, 0.0f);  // the last value that has a gradient
    in_words(size, [=, values = x.data, target = out.data, words = mask.data](Index word, auto whole) INLINED {
        Word bits = 0;
        UNROLL for (int lane = 0; lane < 32; lane += LANES) {
            const Index at = 32 * word + lane, count = whole ? LANES : size - at;
            const Floats value = load_first(values + at, count);
            store_first(target + at, select(value <= 0, Floats{}, top < value ? splat(top) : value), count);
            bits |= lane_bits((value > 0) & (value <= limit)) << lane;
        }
        if (words) words[word] = bits;
    });
}

inline void relu_gradient(WordsIn<1> mask, In<1> g, Out<1> out) {
    const Index size = g.size();
    expect("mask", mask, {word_count(size)});
    expect("g", g, g.shape);
    expect("out", out, g.shape);
    in_words(size, [size, values = g.data, target = out.data, words = mask.data](Index word, auto whole) INLINED {
        UNROLL for (int lane = 0; lane < 32; lane += LANES) {
            const Index at = 32 * word + lane, count = whole ? LANES : size - at;
            store_first(target + at, select(lane_mask(words[word] >> lane), load_first(values + at, count), Floats{}), count);
        }
    });
}
