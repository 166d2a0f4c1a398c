// Unfolding, folding and pooling of channels-last images, driven by a table of taps.

// Call body(image, row of the table) for every row of every image.
template <class Body>
inline void for_each_window(Index images, Table taps, Index pixels, double cycles, const Body& body) {
    expect_range("taps", taps, -1, pixels);
    const Index P = taps.shape[0];
    parallel_runs(images * P, cycles, [&](Index begin, Index end) {
        for (Index n = begin, i = begin / P, p = begin % P; n < end; n++) {
            body(i, p);
            if (++p == P) p = 0, i++;
        }
    });
}

// With so few channels the loops' overhead would decide, so all of an image's taps form one branch-free run.
template <Index WIDTH, class T>
inline void gather_narrow(View<const T, 3> x, Table taps, View<T, 4> out) {
    if constexpr (WIDTH > 1)
        if (x.shape[2] != WIDTH) return gather_narrow<WIDTH - 1>(x, taps, out);
    expect_range("taps", taps, -1, x.shape[1]);
    const Index count = taps.size(), total = x.shape[0] * count;
    parallel_runs(total, 2.0 * total, [=](Index begin, Index end) {
        const Index pitch = x.stride[1];
        const T zeros[WIDTH] = {};
        for (Index i = begin / count; i * count < end; i++) {
            const T* image = x.at(i);
            const std::int32_t* pixels = taps.data;
            T* target = out.at(i);
            const Index first = std::max<Index>(begin - i * count, 0), last = std::min(end - i * count, count);
            _Pragma("GCC unroll 4") for (Index n = first; n < last; n++)
                std::memcpy(target + n * WIDTH, pixels[n] < 0 ? zeros : image + pixels[n] * pitch, sizeof zeros);
        }
    });
}

template <class T>
inline void gather_taps(View<const T, 3> x, Table taps, View<T, 4> out) {
    const Index count = taps.shape[1], C = x.shape[2], pitch = x.stride[1], step = x.stride[2];
    if (C == 1 || (1 < C && C <= 4 && step == 1)) return gather_narrow<4>(x, taps, out);
    for_each_window(x.shape[0], taps, x.shape[1], x.shape[0] * taps.size() * (4 + 0.3 * C), [=](Index i, Index p) {
        const T* image = x.at(i);
        const std::int32_t* pixels = taps.at(p);
        T* __restrict target = out.at(i, p);
        for (Index t = 0; t < count; t++, target += C) {
            const Index q = pixels[t];
            if (q < 0) {
                std::fill_n(target, C, T(0));
            } else if (step != 1) {
                for (Index c = 0; c < C; c++) target[c] = image[q * pitch + c * step];
            } else {
                for (Index c = 0; c < C; c += LANES)
                    store_first(target + c, load_first(image + q * pitch + c, C - c), C - c);
            }
        }
    });
}

inline void unfold(In<3> x, Table taps, Out<4> out) {
    expect("out", out, {x.shape[0], taps.shape[0], taps.shape[1], x.shape[2]});
    gather_taps(x, taps, out);
}

inline void unfold_bits(WordsIn<3> words, In<2> taint, Table taps, WordsOut<4> out, Out<2> out_taint) {
    const Index B = words.shape[0], Q = words.shape[1], P = taps.shape[0], T = taps.shape[1];
    expect("taint", taint, {B, Q});
    expect("out", out, {B, P, T, words.shape[2]});
    expect("out_taint", out_taint, {B, P});
    gather_taps(words, taps, out);
    std::fill_n(out_taint.data, B * P, 1.0f);
    int tainted = 0;
    for (Index n = 0; n < B * Q; n++) tainted |= taint.data[n] != 1;
    if (!tainted) return;
    for_each_window(B, taps, Q, 2.0 * B * P * T, [=](Index i, Index p) {
        for (Index t = 0; t < T; t++)
            if (const Index q = *taps.at(p, t); q >= 0) *out_taint.at(i, p) *= *taint.at(i, q);
    });
}

// out[i, q] = the sum over the taps t with a source p of term(i, p, t, first channel, channels left).
template <class Term>
inline void sum_taps(Table taps, Index sources, Out<3> out, const Term& term) {
    const Index T = taps.shape[1], C = out.shape[2];
    for_each_window(out.shape[0], taps, sources, 0.2 * out.size() * T, [=](Index i, Index q) {
        float* target = out.at(i, q);
        bool first = true;
        for (Index t = 0; t < T; t++) {
            const Index p = *taps.at(q, t);
            if (p < 0) continue;
            for (Index c = 0; c < C; c += LANES) {
                const Floats before = first ? Floats{} : load_first(target + c, C - c);
                store_first(target + c, before + term(i, p, t, c, C - c), C - c);
            }
            first = false;
        }
        if (first) std::fill_n(target, C, 0.0f);
    });
}

inline void fold(In<4> columns, Table taps, Out<3> out) {
    const Index B = columns.shape[0], P = columns.shape[1], C = columns.shape[3];
    expect("columns", columns, {B, P, taps.shape[1], C}, ROWS);
    expect("out", out, {B, taps.shape[0], C});
    sum_taps(taps, P, out, [=](Index i, Index p, Index t, Index c, Index count) {
        return load_first(columns.at(i, p, t) + c, count);
    });
}

inline void max_unpool(In<3> g, View<const std::int32_t, 3> which, Table taps, Out<3> out) {
    expect("g", g, g.shape);
    expect("which", which, g.shape);
    expect("out", out, {g.shape[0], taps.shape[0], g.shape[2]});
    sum_taps(taps, g.shape[1], out, [=](Index i, Index p, Index t, Index c, Index count) {
        const Ints chosen = load_first<Ints>(which.at(i, p) + c, count) == std::int32_t(t);
        return Floats(chosen & load_first<Ints>(g.at(i, p) + c, count));
    });
}

inline void max_pool(In<3> x, Table taps, Out<3> out, View<std::int32_t, 3> which) {
    const Index B = x.shape[0], C = x.shape[2], T = taps.shape[1];
    expect("x", x, x.shape);
    expect("out", out, {B, taps.shape[0], C});
    expect("which", which, out.shape);
    for_each_window(B, taps, x.shape[1], 0.4 * out.size() * T, [=](Index i, Index p) {
        const float* image = x.at(i);
        const std::int32_t* pixels = taps.at(p);
        for (Index c = 0; c < C; c += LANES) {
            Floats best = splat(-INFINITY);
            Ints winner = {};
            for (Index t = 0; t < T; t++) {
                if (pixels[t] < 0) continue;
                const Floats v = load_first(image + pixels[t] * C + c, C - c);
                const Ints better = ~(v <= best) & (best == best);
                best = select(better, v, best);
                winner = better ? Ints{} + std::int32_t(t) : winner;
            }
            store_first(out.at(i, p) + c, best, C - c);
            store_first(which.at(i, p) + c, winner, C - c);
        }
    });
}
