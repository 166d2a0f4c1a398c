// Sums and copies, the fused passes of PReLU and the optimiser, and the counter-based generator.

template <class Operation>
inline void pairwise(In<1> a, In<1> b, Out<1> out, Operation operation) {
    expect("a", a, a.shape);
    expect("b", b, a.shape);
    expect("out", out, a.shape);
    parallel_runs(ceil_div(a.size(), 16), 0.5 * a.size(), [=](Index begin, Index end) {
        const float *first = a.data, *second = b.data;
        float* target = out.data;
        for (Index i = 16 * begin, last = std::min(a.size(), 16 * end); i < last; i += LANES)
            store_first(target + i, operation(load_first(first + i, last - i), load_first(second + i, last - i)), last - i);
    });
}

inline void add(In<1> a, In<1> b, Out<1> out) {
    pairwise(a, b, out, [](Floats x, Floats y) INLINED { return x + y; });
}

inline void multiply(In<1> a, In<1> b, Out<1> out) {
    pairwise(a, b, out, [](Floats x, Floats y) INLINED { return x * y; });
}

inline void divide(Out<2> x, In<1> divisor) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("divisor", divisor, {R});
    parallel_runs(R, 0.5 * x.size(), [=](Index begin, Index end) {
        for (Index r = begin; r < end; r++) {
            float *row = x.at(r), by = divisor.data[r];
            for (Index c = 0, columns = C; c < columns; c++) row[c] /= by;
        }
    });
}

// Rows that are too short for vectors. With their length as a constant, the compiler still makes good code.
template <int C>
inline void copy_short_rows(const float* x, Index down, Index across, Index rows, Index columns, float* __restrict out, Index pitch) {
    if constexpr (C > 1)
        if (columns < C) return copy_short_rows<C - 1>(x, down, across, rows, columns, out, pitch);
    for (Index r = 0; r < rows; r++, x += down, out += pitch)
        UNROLL for (int c = 0; c < C; c++) out[c] = x[c * across];
}

inline void gather(In<4> x, Out<4> out) {
    constexpr Index BAND = 256;  // rows, which are finished while they are in the cache
    const Index J = x.shape[1], R = x.shape[2], C = x.shape[3], bands = ceil_div(R, BAND);
    expect("out", out, x.shape, ROWS);
    parallel_runs(C ? x.shape[0] * J * bands : 0, x.size(), [=](Index begin, Index end) {
        for (Index n = begin; n < end; n++) {
            const Index i = n / bands / J, j = n / bands % J, top = n % bands * BAND;
            const auto copy = C < 16 ? copy_short_rows<15> : copy_matrix<float>;
            copy(x.at(i, j, top), x.stride[2], x.stride[3], std::min(BAND, R - top), C, out.at(i, j, top), out.stride[2]);
        }
    });
}

inline void prelu(In<2> x, In<1> slope, In<1> shift_in, In<1> shift_out, Out<2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("slope", slope, {C});
    expect("shift_in", shift_in, {C});
    expect("shift_out", shift_out, {C});
    expect("out", out, {R, C});
    each_vector(R, C, 0.5 * x.size(), [=](Index at, Index c, Index n) INLINED {
        const Floats u = load_first(x.data + at, n) - load_first(shift_in.data + c, n);
        const Floats y = select(u > 0, u, load_first(slope.data + c, n) * u);
        store_first(out.data + at, y + load_first(shift_out.data + c, n), n);
    });
}

inline void prelu_gradient(In<2> x, In<2> g, In<1> slope, In<1> shift_in, bool strict, Out<2> gx, View<double, 2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("g", g, {R, C});
    expect("slope", slope, {C});
    expect("shift_in", shift_in, {C});
    expect("gx", gx, {R, C});
    expect("sums", out, {3, C});
    const Floats least = splat(strict ? float_of(1) : 0.0f);  // the first value above the kink
    sum_in_runs(R, 0.6 * x.size(), out, [&](Index top, Index end, float* sums) {
        sum_strips<3>(top, end, C, sums, [&](Index c, Index n) INLINED {
            const Floats factor = load_first(slope.data + c, n), shift = load_first(shift_in.data + c, n);
            return [=, values = x.data, weights = g.data, target = gx.data](Index at, Index ahead, Floats* sum) INLINED {
                prefetch(values, ahead), prefetch(weights, ahead), prefetch(target, ahead);
                const Floats u = load_first(values + at, n) - shift, weight = load_first(weights + at, n);
                const Floats y = select(u >= least, weight, factor * weight);
                store_first(target + at, y, n);
                sum[0] += select(u >= least, Floats{}, weight * u), sum[1] -= y, sum[2] += weight;
            };
        });
    });
}

inline void adam_run(AdamStep step, Index count, const float* __restrict g, float* __restrict p, float* __restrict m,
                     float* __restrict v) {
    for (Index i = 0; i < count; i++) adam_update(step, g[i], p[i], m[i], v[i]);
}

inline void adam(Out<1> p, In<1> g, Out<1> m, Out<1> v, float step_size, float rate1, float rate2, float eps,
                 float decay, float low, float high) {
    expect("p", p, p.shape);
    expect("g", g, p.shape);
    expect("m", m, p.shape);
    expect("v", v, p.shape);
    const AdamStep step{step_size, rate1, rate2, eps, decay, low, high};
    parallel_runs(p.size(), 2.0 * p.size(), [&](Index begin, Index end) {
        adam_run(step, end - begin, g.data + begin, p.data + begin, m.data + begin, v.data + begin);
    });
}

inline void uniform(Key key, Out<1> out) {
    expect("out", out, out.shape);
    parallel_runs(out.size(), out.size(), [=](Index begin, Index end) {
        for (Index i = begin; i < end; i++) out.data[i] = uniform_at(key, i);
    });
}
