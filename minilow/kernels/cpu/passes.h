// Fused passes of batch normalisation and the optimiser, and the counter-based generator.

inline void column_sums(In<2> x, In<1> center, MaybeIn<2> g, View<double, 2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("center", center, {C});
    expect("g", g, {R, C});
    expect("out", out, {2, C});
    specialized(g.given, [&](auto has_g) {
        sum_in_runs(R, C, 0.4 * x.size(), out, [&](Index top, Index end, float* first, float* second) {
            const float *values = x.data, *weights = g.data;
            in_strips(C, [&](Index c, auto vectors) __attribute__((always_inline)) {
                constexpr int V = decltype(vectors)::value;
                const Index n = V > 1 ? LANES : C - c;
                Floats middle[V], sums[V] = {}, moments[V] = {};
                UNROLL for (int v = 0; v < V; v++) middle[v] = load_first(center.data + c + v * LANES, n);
                // The strips go down the rows, and meanwhile fetch the next run in the order of memory.
                Index next = end * C + c * (end - top);
                for (Index r = top; r < end; r++)
                    UNROLL for (int v = 0; v < V; v++, next += LANES) {
                        const Index at = r * C + c + v * LANES;
                        prefetch(values, next);
                        if (has_g) prefetch(weights, next);
                        const Index readable = V > 1 ? LANES : R * C - at;  // spare lanes are dropped below
                        const Floats d = load_first(values + at, readable) - middle[v];
                        const Floats weight = has_g ? load_first(weights + at, readable) : d;
                        sums[v] += weight, moments[v] += weight * d;
                    }
                UNROLL for (int v = 0; v < V; v++)
                    store_first(first + c + v * LANES, sums[v], n), store_first(second + c + v * LANES, moments[v], n);
            });
        });
    });
}

inline void blend(In<2> x, In<1> center, In<1> slope, In<1> offset, MaybeIn<2> g, MaybeIn<1> g_slope, Out<2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("center", center, {C});
    expect("slope", slope, {C});
    expect("offset", offset, {C});
    expect("g", g, {R, C});
    expect("g_slope", g_slope, {C});
    require(g.given == g_slope.given, "g and g_slope must come together");
    expect("out", out, {R, C});
    specialized(g.given, [&](auto has_g) {
        parallel_runs(R, 0.5 * x.size(), [=](Index begin, Index end) {
            const float *values = x.data, *middle = center.data, *a = slope.data, *b = offset.data;
            const float *extra = g.data, *extra_slope = g_slope.data;
            float* target = out.data;
            for (Index at = begin * C, columns = C; at < end * columns; at += columns)
                for (Index c = 0; c < columns; c += LANES) {
                    const Index n = columns - c;
                    Floats y = (load_first(values + at + c, n) - load_first(middle + c, n)) * load_first(a + c, n);
                    y += load_first(b + c, n);
                    if (has_g) y += load_first(extra + at + c, n) * load_first(extra_slope + c, n);
                    store_first(target + at + c, y, n);
                }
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
