// Softmax, normalisation and rotation along the rows of a matrix. A row stays in the cache between its passes.

// The sum of term(k) over a row's vectors, whose lanes past the end do not count.
template <class Term>
ALWAYS_INLINE float row_sum(Index K, const Term& term) {
    Sum16 sum;
    Index k = 0;
    for (; k + 16 <= K; k += 16)
        UNROLL for (int j = 0; j < 16; j += LANES) sum.parts[j / LANES] += term(k + j, LANES);
    UNROLL for (int j = 0; j < 16; j += LANES)
        if (const Index n = K - k - j; n > 0)
            sum.parts[j / LANES] += select(lane_mask((Word(1) << n) - 1), term(k + j, n), Floats{});
    return sum.total();
}

inline float row_total(const float* x, Index K) {
    return row_sum(K, [=](Index k, Index n) INLINED { return load_first(x + k, n); });
}

// NaN is passed over.
inline float row_maximum(const float* x, Index K) {
    Floats tops = splat(-INFINITY);
    for (Index k = 0; k < K; k += LANES) {
        const Floats values = load_first(x + k, K - k);
        tops = select((values > tops) & lane_mask(K - k < LANES ? (Word(1) << (K - k)) - 1 : ~Word(0)), values, tops);
    }
    float top = -INFINITY;
    UNROLL for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    return top;
}

inline void decay_in_place(float* x, Index count) {
    for (Index i = 0; i < count; i++) x[i] = decay(x[i]);
}

// Call body(top, end) on groups of rows. A group is long enough for one loop over all of it to fill its vectors.
template <class Body>
inline void in_row_groups(Index R, Index K, const Body& body) {
    const Index rows = ceil_div(1024, K + 1);
    parallel_runs(R, 2.0 * R * (K + 16), [&](Index begin, Index end) {
        for (Index top = begin; top < end; top += rows) body(top, std::min(end, top + rows));
    });
}

// Write a row, whose vector at k is change(k, how many elements are left).
template <class Change>
ALWAYS_INLINE void map_row(Index K, float* out, const Change& change) {
    for (Index k = 0; k < K; k += LANES) store_first(out + k, change(k, K - k), K - k);
}

inline void softmax(In<2> x, bool logarithm, Out<2> out) {
    const Index K = x.shape[1];
    expect("x", x, x.shape);
    expect("out", out, x.shape);
    in_row_groups(x.shape[0], K, [=](Index top, Index end) {
        float* powers = logarithm ? static_cast<float*>(scratch((end - top) * K * sizeof(float))) : out.data + top * K;
        for (Index r = top; r < end; r++) {
            const float *row = x.data + r * K, greatest = row_maximum(row, K);
            map_row(K, out.data + r * K, [=](Index k, Index n) INLINED { return load_first(row + k, n) - greatest; });
        }
        if (logarithm) std::copy(out.data + top * K, out.data + end * K, powers);
        decay_in_place(powers, (end - top) * K);
        for (Index r = top; r < end; r++) {
            float* row = out.data + r * K;
            const float total = row_total(powers + (r - top) * K, K), shift = logarithm ? log_of_total(total) : 0;
            map_row(K, row, [=](Index k, Index n) INLINED {
                return logarithm ? load_first(row + k, n) - shift : load_first(row + k, n) / total;
            });
        }
    });
}

inline void softmax_gradient(In<2> y, In<2> g, bool logarithm, Out<2> out) {
    const Index K = y.shape[1];
    expect("y", y, y.shape);
    expect("g", g, y.shape);
    expect("out", out, y.shape);
    in_row_groups(y.shape[0], K, [=](Index top, Index end) {
        if (logarithm) {
            std::copy(y.data + top * K, y.data + end * K, out.data + top * K);
            decay_in_place(out.data + top * K, (end - top) * K);
        }
        for (Index r = top; r < end; r++) {
            const float *p = (logarithm ? out.data : y.data) + r * K, *w = g.data + r * K;
            const float total = logarithm ? row_total(w, K) : row_sum(K, [=](Index k, Index n) INLINED {
                return load_first(w + k, n) * load_first(p + k, n);
            });
            map_row(K, out.data + r * K, [=](Index k, Index n) INLINED {
                const Floats chance = load_first(p + k, n), weight = load_first(w + k, n);
                return logarithm ? weight - chance * total : chance * (weight - total);
            });
        }
    });
}

inline void normalize_rows(In<2> x, In<1> gamma, MaybeIn<1> beta, float eps, Out<2> out, Out<2> statistics) {
    const Index R = x.shape[0], K = x.shape[1];
    expect("x", x, x.shape);
    expect("gamma", gamma, {K});
    expect("beta", beta, {K});
    expect("out", out, x.shape);
    expect("statistics", statistics, {R, 2});
    parallel_runs(R, 0.5 * x.size(), [=](Index begin, Index end) {
        const float *gain = gamma.data, *offset = beta.data;
        for (Index r = begin; r < end; r++) {
            const float* row = x.data + r * K;
            float mean = offset && K ? row[0] : 0;
            const auto centred = [&](Index k, Index n) INLINED { return load_first(row + k, n) - mean; };
            if (offset) mean += row_sum(K, centred) / K;
            const float squares = row_sum(K, [&](Index k, Index n) INLINED { return centred(k, n) * centred(k, n); });
            const float scale = 1 / square_root(squares / K + eps);
            map_row(K, out.data + r * K, [&](Index k, Index n) INLINED {
                const Floats y = centred(k, n) * scale * load_first(gain + k, n);
                return offset ? y + load_first(offset + k, n) : y;
            });
            statistics.data[2 * r] = mean, statistics.data[2 * r + 1] = scale;
        }
    });
}

inline void normalize_rows_gradient(In<2> x, In<2> g, In<1> gamma, In<2> statistics, bool centred, Out<2> gx,
                                    View<double, 2> sums) {
    const Index R = x.shape[0], K = x.shape[1];
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("gamma", gamma, {K});
    expect("statistics", statistics, {R, 2});
    expect("gx", gx, x.shape);
    expect("sums", sums, {2, K});
    sum_in_runs(R, 1.0 * x.size(), sums, [=](Index top, Index end, float* totals) {
        float *of_beta = totals, *of_gamma = totals + K;
        std::fill_n(totals, 2 * K, 0.0f);
        for (Index r = top; r < end; r++) {
            const float *row = x.data + r * K, *w = g.data + r * K, *gain = gamma.data;
            const float mean = statistics.data[2 * r], scale = statistics.data[2 * r + 1];
            const auto normal = [=](Index k, Index n) INLINED { return (load_first(row + k, n) - mean) * scale; };
            const auto inner = [=](Index k, Index n) INLINED { return load_first(w + k, n) * load_first(gain + k, n); };
            const float along = row_sum(K, [=](Index k, Index n) INLINED { return inner(k, n) * normal(k, n); }) / K;
            const float level = centred ? row_sum(K, inner) / K : 0;
            map_row(K, gx.data + r * K, [=](Index k, Index n) INLINED {
                const Floats weight = load_first(w + k, n), z = normal(k, n), total = inner(k, n);
                store_first(of_beta + k, load_first(of_beta + k, n) + weight, n);
                store_first(of_gamma + k, load_first(of_gamma + k, n) + weight * z, n);
                return (total - (level + z * along)) * scale;
            });
        }
    });
}

// Pair i of a row is its elements STEP·i and STEP·i + gap.
template <int STEP>
inline void rotate_row(const float* __restrict x, const float* __restrict cos, const float* __restrict sin, Index pairs,
                       Index gap, float* __restrict out) {
    for (Index i = 0; i < pairs; i++) {
        const float a = x[STEP * i], b = x[STEP * i + gap];
        out[STEP * i] = a * cos[i] - b * sin[i];
        out[STEP * i + gap] = b * cos[i] + a * sin[i];
    }
}

inline void rotate_pairs(In<4> x, In<3> cos, In<3> sin, bool interleaved, Out<4> out) {
    const Index B = x.shape[0], H = x.shape[1], T = x.shape[2], D = x.shape[3];
    require(D % 2 == 0, "x must have an even number of features");
    expect("x", x, x.shape, ROWS);
    expect("cos", cos, {B, T, D / 2});
    expect("sin", sin, {B, T, D / 2});
    expect("out", out, x.shape);
    parallel_runs(B * H, 0.5 * x.size(), [=](Index begin, Index end) {
        for (Index i = begin; i < end; i++)
            for (Index b = i / H, h = i % H, t = 0; t < T; t++)
                if (interleaved) rotate_row<2>(x.at(b, h, t), cos.at(b, t), sin.at(b, t), D / 2, 1, out.at(b, h, t));
                else rotate_row<1>(x.at(b, h, t), cos.at(b, t), sin.at(b, t), D / 2, D / 2, out.at(b, h, t));
    });
}

inline void rotary_angles(View<const Index, 1> positions, View<const double, 1> frequencies, Out<2> cos, Out<2> sin) {
    const Index T = positions.shape[0], pairs = frequencies.shape[0];
    expect("cos", cos, {T, pairs});
    expect("sin", sin, {T, pairs});
    for (Index t = 0; t < T; t++)
        for (Index i = 0; i < pairs; i++) {
            const double angle = double(*positions.at(t)) * *frequencies.at(i);
            *cos.at(t, i) = float(std::cos(angle)), *sin.at(t, i) = float(std::sin(angle));
        }
}
