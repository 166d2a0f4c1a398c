// Binarisers that return floats, and their gradients.

constexpr Index CHUNK = 4096;

// Sums run in 16 interleaved parts, whatever LANES is, so that every family gives the same bits.
struct Sum16 {
    Floats parts[16 / LANES] = {};

    ALWAYS_INLINE float total() const {
        float lanes[16];
        std::memcpy(lanes, parts, sizeof lanes);
        for (int half = 8; half; half /= 2)
            for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
        return lanes[0];
    }
};

inline void abs_sums(In<2> x, Out<2> out) {
    const Index R = x.shape[0], K = x.shape[1], chunks = ceil_div(K, CHUNK);
    expect("x", x, x.shape);
    expect("out", out, {R, chunks});
    parallel_runs(R * chunks, 0.25 * x.size(), [=](Index begin, Index end) {
        for (Index n = begin; n < end; n++) {
            const Index left = n % chunks * CHUNK, count = std::min(CHUNK, K - left);
            const float* values = x.at(n / chunks, left);
            Sum16 sum;
            for (Index k = 0; k < count; k += 16)
                UNROLL for (int j = 0; j < 16; j += LANES)
                    sum.parts[j / LANES] += Floats(load_first<Words>(values + k + j, count - k - j) & 0x7FFFFFFF);
            out.data[n] = sum.total();
        }
    });
}

template <bool STRICT>
FORMULA float binarized(float x, float threshold, float low, float high) {
    const float level = (STRICT ? x > threshold : x >= threshold) ? high : low;
    return x != x ? x : level;
}

inline void binarize(In<3> x, In<1> threshold, bool strict, In<1> low, In<1> high, Out<3> out) {
    const Index outer = x.shape[0], C = x.shape[1], inner = x.shape[2], chunks = ceil_div(inner, CHUNK);
    expect("x", x, x.shape);
    expect("threshold", threshold, {C});
    expect("low", low, {C});
    expect("high", high, {C});
    expect("out", out, x.shape);
    specialized(strict, [&](auto is_strict) {
        constexpr bool STRICT = decltype(is_strict)::value;
        parallel_runs(inner == 1 ? outer : outer * C * chunks, 0.4 * x.size(), [=](Index begin, Index end) {
            const float *values = x.data, *limits = threshold.data, *lows = low.data, *highs = high.data;
            float* __restrict target = out.data;
            for (Index n = begin; n < end; n++) {
                if (inner == 1) {  // channels last: vectors run across them
                    for (Index c = 0; c < C; c++)
                        target[n * C + c] = binarized<STRICT>(values[n * C + c], limits[c], lows[c], highs[c]);
                    continue;
                }
                const Index row = n / chunks, c = row % C, first = row * inner + n % chunks * CHUNK;
                const float limit = limits[c], below = lows[c], above = highs[c];
                for (Index i = first, last = std::min(first + CHUNK, (row + 1) * inner); i < last; i++)
                    target[i] = binarized<STRICT>(values[i], limit, below, above);
            }
        });
    });
}

template <int KIND>
inline void surrogate_run(int kind, const float* x, const float* g, float clip, float factor, float* out, Index count) {
    if constexpr (KIND > 0)
        if (kind != KIND) return surrogate_run<KIND - 1>(kind, x, g, clip, factor, out, count);
    for (Index i = 0; i < count; i++) out[i] = surrogate_gradient(KIND, x[i], g[i], clip, factor);
}

inline void surrogate(In<2> x, In<2> g, MaybeIn<1> threshold, int kind, float clip, float factor, Out<2> out,
                      Maybe<double, 2> sums) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("threshold", threshold, {C});
    expect("out", out, x.shape);
    expect("sums", sums, {1, C});
    require(threshold.given == sums.given, "threshold and sums must come together");
    require(IDENTITY <= kind && kind <= SECH2, "kind must be the number of a surrogate, from 0 to 6");
    const auto run = [&](const float* values, Index at, Index count) {
        surrogate_run<SECH2>(kind, values, g.data + at, clip, factor, out.data + at, count);
    };
    if (!threshold)
        return parallel_runs(x.size(), x.size(), [&](Index begin, Index end) { run(x.data + begin, begin, end - begin); });
    // A few rows at a time are shifted in the cache, so that one loop serves every kind and any number of columns.
    const Index height = std::clamp<Index>(2048 / (C + !C), 1, SUM_RUN);
    sum_in_runs(R, x.size(), sums, [&](Index top, Index end, float* total) {
        for (Index first = top; first < end; first += height) {
            const Index count = std::min(height, end - first) * C;
            const float *values = x.at(first), *limits = threshold.data;
            float* shifted = total + C;
            for (Index at = 0, columns = C; at < count; at += columns)
                for (Index c = 0; c < columns; c += LANES) {
                    prefetch(values, at + c + count), prefetch(g.at(first), at + c + count);
                    store(shifted + at + c, load_first(values + at + c, columns - c) - load_first(limits + c, columns - c));
                }
            run(shifted, first * C, count);
        }
        sum_strips<1>(top, end, C, total, [&](Index, Index n) INLINED {
            return [n, values = out.data](Index at, Index, Floats* sum) INLINED { *sum += load_first(values + at, n); };
        });
    }, height * C + LANES);
}

inline void threshold_gradient(In<3> x, In<3> g, In<1> threshold, In<1> scale, Out<3> gx, View<double, 2> sums) {
    const Index outer = x.shape[0], C = x.shape[1], inner = x.shape[2];
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("threshold", threshold, {C});
    expect("scale", scale, {1});
    expect("gx", gx, x.shape);
    expect("sums", sums, {2, C});
    const float s = scale.data[0], inverse = 1 / s;
    const auto step = [=](Index at, Index count, Floats limit, Floats& for_scale, Floats& for_threshold)
        __attribute__((always_inline)) {
        const Floats v = load_first(x.data + at, count), weight = load_first(g.data + at, count);
        store_first(gx.data + at, Ints(weight) & (v >= 0) & (v <= s), count);
        for_scale += weight * select(v > s, splat(1), Floats(Ints(splat(1)) & (v > limit)) - v * inverse);
        for_threshold -= Floats(Ints(weight) & (v > 0) & (v < s));
    };
    if (inner == 1)
        return sum_in_runs(outer, x.size(), sums, [&](Index top, Index end, float* totals) {
            sum_strips<2>(top, end, C, totals, [&](Index c, Index n) INLINED {
                return [=, limit = load_first(threshold.data + c, n)](Index at, Index ahead, Floats* sum) INLINED {
                    prefetch(x.data, ahead), prefetch(g.data, ahead), prefetch(gx.data, ahead);
                    step(at, n, limit, sum[0], sum[1]);
                };
            });
        });
    parallel_runs(C, x.size(), [=](Index begin, Index end) {
        const auto local_step = step;  // a copy that no store can alias
        for (Index c = begin; c < end; c++) {
            const Floats limit = splat(threshold.data[c]);
            double totals[2] = {};
            for (Index row = c; row < outer * C; row += C)
                for (Index left = 0; left < inner; left += CHUNK) {
                    const Index at = row * inner + left, count = std::min(CHUNK, inner - left);
                    Sum16 a, b;
                    for (Index k = 0; k < count; k += 16)
                        UNROLL for (int j = 0; j < 16; j += LANES)
                            local_step(at + k + j, count - k - j, limit, a.parts[j / LANES], b.parts[j / LANES]);
                    totals[0] += a.total(), totals[1] += b.total();
                }
            *sums.at(0, c) = totals[0], *sums.at(1, c) = totals[1];
        }
    });
}
