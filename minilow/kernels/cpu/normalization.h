// Batch normalisation of a dense (R, C) matrix, and its gradient fused with those of what follows it.

inline void column_sums(In<2> x, In<1> center, MaybeIn<2> g, View<double, 2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("center", center, {C});
    expect("g", g, {R, C});
    expect("out", out, {2, C});
    specialized(g.given, [&](auto has_g) {
        sum_in_runs(R, 0.4 * x.size(), out, [&](Index top, Index end, float* sums) {
            sum_strips<2>(top, end, C, sums, [&](Index c, Index n) INLINED {
                const Floats middle = load_first(center.data + c, n);
                return [=, values = x.data, weights = g.data](Index at, Index ahead, Floats* sum) INLINED {
                    prefetch(values, ahead);
                    if (has_g) prefetch(weights, ahead);
                    const Index readable = n >= LANES ? LANES : R * C - at;  // spare lanes are dropped
                    const Floats d = load_first(values + at, readable) - middle;
                    const Floats weight = has_g ? load_first(weights + at, readable) : d;
                    sum[0] += weight, sum[1] += weight * d;
                };
            });
        });
    });
}

inline void affine(In<2> x, In<1> center, In<1> slope, In<1> offset, MaybeIn<2> g, MaybeIn<1> g_slope, Out<2> out) {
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
        each_vector(R, C, 0.5 * x.size(), [=](Index at, Index c, Index n) INLINED {
            Floats y = (load_first(x.data + at, n) - load_first(center.data + c, n)) * load_first(slope.data + c, n);
            y += load_first(offset.data + c, n);
            if (has_g) y += load_first(g.data + at, n) * load_first(g_slope.data + c, n);
            store_first(out.data + at, y, n);
        });
    });
}

inline void normalize_columns(In<2> x, In<1> gamma, In<1> beta, double eps, double decay, Maybe<float, 1> running_mean,
                              Maybe<float, 1> running_var, Out<1> center, View<double, 2> factors,
                              Maybe<float, 2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    require(R > 0, "x must have a row");
    expect("x", x, x.shape);
    expect("gamma", gamma, {C});
    expect("running_mean", running_mean, {C});
    expect("running_var", running_var, {C});
    expect("center", center, {C});
    const Index step = ceil_div(R, 31);
    std::fill_n(center.data, C, 0.0f);
    for (Index r = 0; r < R; r += step)
        for (Index c = 0; c < C; c++) center.data[c] += x.data[r * C + c];
    for (Index c = 0; c < C; c++) center.data[c] /= float(ceil_div(R, step));
    const In<1> centers{center.data, {C}, {1}};
    column_sums(x, centers, {}, factors);  // each column's factors then replace its sums
    double *inverse = factors.at(0), *slope = factors.at(1);
    std::vector<float> slopes(C);
    for (Index c = 0; c < C; c++) {
        const double shift = inverse[c] / R, mean = shift + center.data[c];
        const double variance = std::max(slope[c] / R - shift * shift, 0.0);  // which keeps NaN
        const auto average = [&](const Maybe<float, 1>& old, double value) {
            return old ? float(float(decay) * *old.at(c) + (1 - decay) * value) : 0.0f;
        };
        const float new_mean = average(running_mean, mean), new_var = average(running_var, variance * (R / (R - 1.0)));
        if (R > 1 && std::isfinite(new_mean) && std::isfinite(new_var)) {
            if (running_mean) *running_mean.at(c) = new_mean;
            if (running_var) *running_var.at(c) = new_var;
        }
        center.data[c] = mean;
        inverse[c] = 1 / std::sqrt(variance + eps);
        slope[c] = gamma.data[c] * inverse[c];
        slopes[c] = slope[c];
    }
    if (out) affine(x, centers, {slopes.data(), {C}, {1}}, beta, {}, {}, out);
}

// The norm's output u, worked out again from its input.
struct NormOutput {
    const float *center, *slope, *beta;

    NormOutput(Index C, In<1> center, In<1> slope, In<1> beta) : center(center.data), slope(slope.data), beta(beta.data) {
        expect("center", center, {C});
        expect("slope", slope, {C});
        expect("beta", beta, {C});
    }

    ALWAYS_INLINE Floats centered(const float* x, Index c, Index n) const {
        return load_first(x, n) - load_first(center + c, n);
    }
    ALWAYS_INLINE Floats of(Floats centered, Index c, Index n) const {
        return centered * load_first(slope + c, n) + load_first(beta + c, n);
    }
};

ALWAYS_INLINE Floats kept_between(Floats g, Floats u, float low, float high) {
    return Floats(Ints(g) & (u >= low) & (u <= high));
}

inline void mask_by_norm(In<2> x, In<2> g, In<1> center, In<1> slope, In<1> beta, float low, float high, Out<2> out) {
    const Index R = x.shape[0], C = x.shape[1];
    const NormOutput norm(C, center, slope, beta);
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("out", out, x.shape);
    each_vector(R, C, 0.6 * x.size(), [=](Index at, Index c, Index n) INLINED {
        const Floats u = norm.of(norm.centered(x.data + at, c, n), c, n);
        store_first(out.data + at, kept_between(load_first(g.data + at, n), u, low, high), n);
    });
}

// The least float32 at which a predicate holds that, as its argument rises, turns true once and for all.
template <class Holds>
inline float least_where(const Holds& holds) {
    const auto at = [](Index rank) { return float_of(rank < 0 ? 0x80000000u - rank : rank); };
    Index low = -INFINITE, high = INFINITE;
    while (low < high) {
        const Index middle = low + (high - low) / 2;
        holds(at(middle)) ? high = middle : low = middle + 1;
    }
    return at(low);
}

inline void check_levels(int low, int high) {
    require(-(1 << 22) <= low && low <= high && high <= 1 << 22, "the levels must rise, within 2^22 of 0");
}

// The term of the step's gradient, as in level_gradient. `held` is the position after clamping.
ALWAYS_INLINE Floats step_term(Floats g, Floats held, Ints inside, float zero) {
    return g * (((held + SHIFTER) - SHIFTER) - select(inside, held, splat(zero)));
}

inline void step_gradient(In<2> x, In<2> g, float step, float zero, int low, int high, Out<2> gx, View<double, 2> sums) {
    check_levels(low, high);
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("gx", gx, x.shape);
    expect("sums", sums, {1, x.shape[1]});
    const float least = low, most = high;
    sum_by_rows<1>(x.shape[0], x.size(), sums, [=](Index at, Index, Index n, Floats* terms) INLINED {
        const Floats v = load_first(x.data + at, n) / step + zero, held = clamped_vector(v, least, most);
        const Floats gradient = load_first(g.data + at, n);
        terms[0] = step_term(gradient, held, held == v, zero);
        store_first(gx.data + at, Floats(Ints(gradient) & (held == v)), n);
    });
}

inline void step_gradient_by_norm(In<2> x, In<2> g, In<1> center, In<1> slope, In<1> beta, float floor, float ceiling,
                                  float step, float zero, int low, int high, Out<1> bounds, View<double, 2> sums) {
    const NormOutput norm(x.shape[1], center, slope, beta);
    check_levels(low, high);
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("bounds", bounds, {2});
    expect("sums", sums, {3, x.shape[1]});
    // The position rises with u. So the masks can be read off u, and need not wait for the division.
    const auto level = [=](float u) { return clamped(u, floor, ceiling) / step + zero; };
    const float first = bounds.data[0] = least_where([&](float u) { return level(u) >= low; });
    const float last = bounds.data[1] = -least_where([&](float u) { return level(-u) <= high; });
    const float first_open = std::max(first, std::nextafter(floor, INFINITY));
    const float last_open = std::min(last, std::nextafter(ceiling, -INFINITY));
    const float least = clamped(level(-INFINITY), low, high), most = clamped(level(INFINITY), low, high);
    specialized(zero != 0, [&](auto has_zero) {
        sum_by_rows<3>(x.shape[0], 1.2 * x.size(), sums, [=](Index at, Index c, Index n, Floats* terms) INLINED {
            const Floats d = norm.centered(x.data + at, c, n), u = norm.of(d, c, n), gradient = load_first(g.data + at, n);
            const Floats held = clamped_vector(has_zero ? u / step + zero : u / step, least, most);
            terms[0] = kept_between(gradient, u, first_open, last_open);
            terms[1] = terms[0] * d;
            terms[2] = step_term(gradient, held, (u >= first) & (u <= last), has_zero ? zero : 0);
        });
    });
}

inline void normalize_columns_gradient(In<2> x, In<2> g, In<1> mean, View<const double, 2> factors, MaybeIn<1> beta,
                                       float low, float high, Maybe<const double, 2> known, Maybe<float, 2> gx,
                                       Maybe<float, 1> absmax, Out<1> ggamma, Out<1> gbeta) {
    const Index R = x.shape[0], C = x.shape[1];
    expect("x", x, x.shape);
    expect("g", g, x.shape);
    expect("factors", factors, {2, C});
    expect("sums", known, {2, C});
    expect("gx", gx, x.shape);
    expect("absmax", absmax, {C});
    expect("ggamma", ggamma, {C});
    expect("gbeta", gbeta, {C});
    std::vector<float> terms(3 * C);
    float *const of_x = terms.data(), *const offset = of_x + C, *const of_g = offset + C;
    std::copy_n(factors.at(1), C, of_g);
    const NormOutput norm(C, mean, {of_g, {C}, {1}}, beta ? beta : mean);

    std::vector<double> sums(2 * C);
    const View<double, 2> found = {sums.data(), {2, C}, {C, 1}};
    if (known) std::copy_n(known.data, 2 * C, sums.data());
    else if (!beta) column_sums(x, mean, {g, true}, found);
    else
        sum_by_rows<2>(R, 0.7 * x.size(), found, [=](Index at, Index c, Index n, Floats* terms) INLINED {
            const Floats d = norm.centered(x.data + at, c, n);
            terms[0] = kept_between(load_first(g.data + at, n), norm.of(d, c, n), low, high);
            terms[1] = terms[0] * d;
        });
    for (Index c = 0; c < C; c++) {
        const double inverse = *factors.at(0, c), slope = *factors.at(1, c);
        const double moment = sums[C + c] * inverse, share = slope / -double(R);
        ggamma.data[c] = moment;
        gbeta.data[c] = sums[c];
        of_x[c] = share * moment * inverse;
        offset[c] = share * sums[c];
    }
    if (!gx) return;

    if (absmax) std::fill_n(absmax.data, C, 0.0f);
    std::mutex merging;
    specialized(beta.given, [&](auto masks) {
        parallel_runs(R, 0.8 * x.size(), [&](Index begin, Index end) {
            int* const sizes = static_cast<int*>(scratch((C + LANES) * sizeof(int)));
            std::fill_n(sizes, C + LANES, 0);
            each_vector_of({begin, end}, C, [=](Index at, Index c, Index n) INLINED {
                const Floats d = norm.centered(x.data + at, c, n);
                Floats gradient = load_first(g.data + at, n);
                if (masks) gradient = kept_between(gradient, norm.of(d, c, n), low, high);
                Floats y = d * load_first(of_x + c, n) + load_first(offset + c, n);
                y += gradient * load_first(norm.slope + c, n);
                store_first(gx.data + at, y, n);
                const Ints size = Ints(y) & 0x7FFFFFFF, most = load<Ints>(sizes + c);
                store(sizes + c, size > most ? size : most);
            });
            const std::lock_guard guard(merging);
            for (Index c = 0; absmax && c < C; c++) absmax.data[c] = float_of(larger(size_of(absmax.data[c]), sizes[c]));
        });
    });
}
