// Attention, a band of queries at a time. The band runs across the lanes, so its scores are a panel (keys x BAND) of
// dot_ordered.h: softmax sums down the columns, and its result is ready to be the next product's operand.

constexpr Index BAND = TILE_COLUMNS;
using Allowed = Maybe<const std::uint8_t, 4>;

// out (rows x columns) = a (rows x depth, strided) times a panel, plus out if `resume`.
inline void times_panel(const float* a, Index row_stride, Index step, Index rows, const float* panel, Index depth,
                        float* out, Index out_stride = BAND, Index columns = BAND, bool resume = false) {
    constexpr Index PIECE = 128;  // of the panel, which stays in the first-level cache
    for (Index k = 0; k == 0 || k < depth; k += PIECE)
        OrderedBlock<Every>{a + k * step, {row_stride}, {step}, std::min(PIECE, depth - k), panel + k * BAND,
                            resume || k, nullptr, out, {out_stride}}
            .multiply(0, rows, std::min(columns, BAND));
}

// One call, checked. The masks have their full shapes, with strides of 0 where they broadcast.
struct Attention {
    In<4> q, k, v;
    bool causal;
    Allowed allowed;
    MaybeIn<4> bias;
    const Index A = q.shape[0], H = q.shape[1], T = q.shape[2], D = q.shape[3], S = k.shape[2], E = v.shape[3];
    const float scale = float(1 / std::sqrt(double(D)));
    const double cycles = double(A * H) * round_up(T, BAND) * S * (D + E + 16) / LANES;

    Attention(In<4> q, In<4> k, In<4> v, bool causal, Allowed allowed, MaybeIn<4> bias)
        : q(q), k(k), v(v), causal(causal), allowed(allowed), bias(bias) {
        expect("k", k, {A, H, S, D}, STRIDED);
        expect("v", v, {A, H, S, E}, STRIDED);
        require(D > 0, "q must have a width of at least 1");
        this->allowed = broadcast("allowed", allowed, {A, H, T, S});
        this->bias = broadcast("bias", bias, {A, H, T, S});
    }
};

// One matrix of the stack, in this thread's scratch memory.
class Head {
public:
    Head(const Attention& p, Index index, bool backward) : p(p), a(index / p.H), h(index % p.H) {
        const Index copies = backward ? 2 : 1, widest = std::max({D, E, BAND});
        panel = static_cast<float*>(scratch((widest * BAND + copies * S * (BAND + D + E)) * sizeof(float)));
        chances = panel + widest * BAND, keys = chances + copies * S * BAND, values = keys + S * D;
        copy_matrix(p.k.at(a, h), p.k.stride[2], p.k.stride[3], S, D, keys, D);
        copy_matrix(p.v.at(a, h), p.v.stride[2], p.v.stride[3], S, E, values, E);
    }

    void forward(Index first, Index step, Out<4> out) {
        for (top = first; top < p.T; top += step) {
            find_chances();
            write_product(values, E, chances, out);
        }
    }

    void backward(In<4> g, Out<4> gq, Out<4> gk, Out<4> gv, Maybe<float, 4> gbias) {
        float *slopes = chances + S * BAND, *of_keys = values + S * E, *of_values = of_keys + S * D;
        std::fill_n(of_keys, S * (D + E), 0.0f);
        for (top = 0; top < p.T; top += BAND) {
            find_chances();
            read_product(values, E, g, slopes);
            through_softmax(slopes);
            if (gbias) with_each(gbias, slopes, [](float& total, float slope) { total += slope; });
            for (Index i = 0, n = seen * BAND; i < n; i++) slopes[i] *= scale;
            write_product(keys, D, slopes, gq);
            add_product(slopes, p.q, of_keys);
            add_product(chances, g, of_values);
        }
        copy_matrix(of_keys, D, 1, S, D, gk.at(a, h), gk.stride[2]);
        copy_matrix(of_values, E, 1, S, E, gv.at(a, h), gv.stride[2]);
    }

private:
    const Attention& p;
    const Index a, h, S = p.S, D = p.D, E = p.E;
    const float scale = p.scale;
    float *panel, *chances, *keys, *values;
    Index top = 0, queries = 0, seen = 0;  // the band, and how many keys it may see

    // out (seen x BAND) = matrix times the band of x, transposed.
    void read_product(const float* matrix, Index width, In<4> x, float* out) const {
        if (queries < BAND) std::fill_n(panel, width * BAND, 0.0f);
        copy_matrix(x.at(a, h, top), x.stride[3], x.stride[2], width, queries, panel, BAND);
        times_panel(matrix, width, 1, seen, panel, width, out);
    }

    // The band of out = weights, transposed, times matrix.
    void write_product(const float* matrix, Index width, const float* weights, Out<4> out) const {
        times_panel(matrix, 1, width, width, weights, seen, panel);
        copy_matrix(panel, 1, BAND, queries, width, out.at(a, h, top), out.stride[2]);
    }

    // totals (seen x width) += weights times the band of x.
    void add_product(const float* weights, In<4> x, float* totals) const {
        for (Index c = 0, width = x.shape[3]; c < width; c += BAND) {
            if (width - c < BAND) std::fill_n(panel, BAND * BAND, 0.0f);
            copy_matrix(x.at(a, h, top, c), x.stride[2], x.stride[3], queries, std::min(BAND, width - c), panel, BAND);
            times_panel(weights, BAND, 1, seen, panel, queries, totals + c, width, width - c, true);
        }
    }

    // Call body(element of a mask, score) for the whole band, query by query: no band's width changes that order.
    template <class Mask, class Body>
    ALWAYS_INLINE void with_each(const Mask& mask, float* scores, const Body& body) const {
        const auto first = mask.at(a, h, top);
        const Index down = mask.stride[2], across = mask.stride[3], rows = queries;
        for (Index r = 0; r < rows; r++)
            for (Index j = 0; j < seen; j++) body(first[r * down + j * across], scores[j * BAND + r]);
    }

    // The bias of a padded batch is the same for all queries. Any other is transposed through the panel.
    void add_bias() const {
        const float* const first = p.bias.at(a, h, top);
        const Index down = p.bias.stride[2], across = p.bias.stride[3];
        if (down == 0) return down_columns([&](Index i, int) INLINED { store(chances + i, load(chances + i) + first[i / BAND * across]); });
        if (queries < BAND) std::fill_n(panel, BAND * BAND, 0.0f);
        for (Index j = 0; j < seen; j += BAND) {
            const Index count = std::min(BAND, seen - j);
            copy_matrix(first + j * across, across, down, count, queries, panel, BAND);
            for (Index i = 0; i < count * BAND; i += LANES) store(chances + j * BAND + i, load(chances + j * BAND + i) + load(panel + i));
        }
    }

    void hide_keys() const {
        const std::uint8_t* const first = p.allowed.at(a, h, top);
        const Index down = p.allowed.stride[2], across = p.allowed.stride[3];
        if (down) return with_each(p.allowed, chances, [](std::uint8_t is, float& score) { score = is ? score : -INFINITY; });
        for (Index j = 0; j < seen; j++)
            if (!first[j * across]) std::fill_n(chances + j * BAND, BAND, -INFINITY);
    }

    void find_chances() {
        const Index lead = S - p.T;  // query i may see the keys up to i + lead
        queries = std::min(BAND, p.T - top);
        // The same for every family's band, so that a NaN among the hidden values spreads alike.
        seen = p.causal ? std::clamp<Index>(round_up(top + 1, 32) + lead, 0, S) : S;
        read_product(keys, D, p.q, chances);
        float *const first = chances, *const end = first + seen * BAND;
        for (float* at = first; at < end; at += LANES) store(at, load(at) * scale);
        if (p.bias) add_bias();
        if (p.allowed) hide_keys();
        for (Index j = std::max<Index>(top + lead + 1, 0); p.causal && j < seen; j++) {
            const Word hidden = Word((std::uint64_t(1) << std::min(j - lead - top, BAND)) - 1);
            UNROLL for (Index c = 0; c < BAND; c += LANES)
                store(first + j * BAND + c, select(lane_mask(hidden >> c), splat(-INFINITY), load(first + j * BAND + c)));
        }
        Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, sums[2] = {};
        down_columns([&](Index i, int v) INLINED { peaks[v] = select(load(first + i) > peaks[v], load(first + i), peaks[v]); });
        for (Floats& peak : peaks) peak = select(peak == -INFINITY, Floats{}, peak);
        down_columns([&](Index i, int v) INLINED { store(first + i, load(first + i) - peaks[v]); });
        decay_in_place(first, seen * BAND);
        down_columns([&](Index i, int v) INLINED { sums[v] += load(first + i); });
        for (Floats& sum : sums) sum = select(sum == 0, Floats{}, 1 / sum);
        down_columns([&](Index i, int v) INLINED { store(first + i, load(first + i) * sums[v]); });
    }

    // Turn the gradient of the chances into that of the scores.
    void through_softmax(float* slopes) const {
        const float* y = chances;
        Floats means[2] = {};
        down_columns([&](Index i, int v) INLINED { means[v] += load(y + i) * load(slopes + i); });
        down_columns([&](Index i, int v) INLINED { store(slopes + i, load(y + i) * (load(slopes + i) - means[v])); });
    }

    // Call body(place, which of the band's two vectors) on all of a panel.
    template <class Body>
    ALWAYS_INLINE void down_columns(const Body& body) const {
        for (Index i = 0, end = seen * BAND; i < end; i += BAND) body(i, 0), body(i + LANES, 1);
    }
};

// R heads that have one query each and the same keys and values, as in decoding. Those are read once, where they lie, and
// vectors run across the keys. Every sum has the order that it has in a band, so the bits are the same.
template <int R>
class LoneQueries {
public:
    LoneQueries(const Attention& p, Index a, Index h) : p(p), a(a), h(h) {}

    void forward(Out<4> out) const {
        for (Index j = 0; j < S; j += BAND) score(j);
        float sums[R] = {};
        for (int r = 0; r < R; r++) {
            float* const row = chances + r * pitch;
            const float top = row_maximum(row, S), peak = top == -INFINITY ? 0 : top;
            for (Index j = 0; j < pitch; j += LANES) store(row + j, load(row + j) - peak);
        }
        decay_in_place(chances, R * pitch);
        for (Index j = 0; j < S; j++)
            UNROLL for (int r = 0; r < R; r++) sums[r] += chances[r * pitch + j];
        for (int r = 0; r < R; r++) {
            float* const row = chances + r * pitch;
            const float share = sums[r] == 0 ? 0 : 1 / sums[r];
            for (Index j = 0; j < pitch; j += LANES) store(row + j, load(row + j) * share);
        }
        in_strips(p.E, [&](Index e, auto vectors) INLINED { mix_values<decltype(vectors)::value>(e, out); });
    }

private:
    const Attention& p;
    const Index a, h, S = p.S, D = p.D, pitch = round_up(S, BAND);
    float* const chances = static_cast<float*>(scratch((R * pitch + BAND * D) * sizeof(float)));

    // The scores of a band's width of keys. Meanwhile their values and later keys arrive.
    void score(Index first) const {
        const float *keys = p.k.at(a, h, first), *const values = p.v.at(a, h, first), *const q = p.q.at(a, h);
        Index down = p.k.stride[2];
        if (S - first < BAND) {
            float* const padded = chances + R * pitch;
            std::fill_n(padded, BAND * D, 0.0f);
            copy_matrix(keys, down, 1, S - first, D, padded, D);
            keys = padded, down = D;
        }
        Floats sums[2][R] = {};
        for (Index d = 0, next = p.q.stride[1]; d < D; d += 4) {
            UNROLL for (Index i = 0; i < 4 * BAND; i += 16) prefetch(keys, BAND * (down + d) + i), prefetch(values, BAND * d + i);
            UNROLL for (int v = 0; v < 2; v++) {
                Floats columns[4];
                load_columns(keys + v * LANES * down + d, down, columns);
                UNROLL for (int c = 0; c < 4; c++)
                    UNROLL for (int r = 0; r < R; r++) sums[v][r] = fused(splat(q[r * next + d + c]), columns[c], sums[v][r]);
            }
        }
        UNROLL for (int v = 0; v < 2; v++)
            UNROLL for (int r = 0; r < R; r++) store(chances + r * pitch + first + v * LANES, sums[v][r] * p.scale);
    }

    template <int V>
    ALWAYS_INLINE void mix_values(Index e, Out<4> out) const {
        const Index n = V > 1 ? LANES : p.E - e, down = p.v.stride[2];
        const float* values = p.v.at(a, h, 0, e);
        Floats sums[R][V] = {};
        for (Index j = 0; j < S; j++, values += down)
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++)
                    sums[r][v] = fused(splat(chances[r * pitch + j]), load_first(values + v * LANES, n), sums[r][v]);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) store_first(out.at(a, h + r, 0, e + v * LANES), sums[r][v], n);
    }
};

inline void attend_with_lone_queries(const Attention& p, Out<4> out) {
    const bool shared = !p.k.stride[1] && !p.v.stride[1];
    const Index together = !shared ? 1 : p.H % 3 == 0 ? 3 : p.H % 2 == 0 ? 2 : 1, across = p.H / together;
    const auto run = [&](Index i) {
        const Index a = i / across, h = i % across * together;
        if (together == 3) LoneQueries<3>(p, a, h).forward(out);
        else if (together == 2) LoneQueries<2>(p, a, h).forward(out);
        else LoneQueries<1>(p, a, h).forward(out);
    };
    parallel(p.A * across, 0.4 * double(p.A * across) * p.S * (p.D + p.E), run);
}

inline void attend(In<4> q, In<4> k, In<4> v, bool causal, Allowed allowed, MaybeIn<4> bias, Out<4> out) {
    const Attention p(q, k, v, causal, allowed, bias);
    expect("out", out, {p.A, p.H, p.T, p.E}, ROWS);
    const bool has_rows = q.stride[3] == 1 && k.stride[3] == 1 && v.stride[3] == 1 && p.D % 4 == 0;
    if (p.T == 1 && has_rows && !allowed && !bias) return attend_with_lone_queries(p, out);
    // A head's parts take turns at its bands, which under a causal mask grow longer.
    const Index parts = parts_for(p.A * p.H, p.T / BAND, p.cycles);
    parallel(p.A * p.H * parts, p.cycles, [&](Index i) { Head(p, i / parts, false).forward(i % parts * BAND, parts * BAND, out); });
}

inline void attend_to_cache(In<4> q, In<3> k, In<3> v, View<const Index, 1> positions, Out<3> keys, Out<3> values, Out<4> out) {
    const Index A = q.shape[0], H = q.shape[1], T = q.shape[2], D = q.shape[3], E = v.shape[2], room = keys.shape[1];
    expect("k", k, {A, T, D}, STRIDED);
    expect("v", v, {A, T, E}, STRIDED);
    expect("positions", positions, {T});
    expect("keys", keys, {A, room, D});
    expect("values", values, {A, room, E});
    require(T > 0 && 0 <= *positions.data && *positions.data <= room - T, "the new tokens must fit the cache");
    const Index start = *positions.data;
    for (Index a = 0; a < A; a++) {
        copy_matrix(k.at(a), k.stride[1], k.stride[2], T, D, keys.at(a, start), D);
        copy_matrix(v.at(a), v.stride[1], v.stride[2], T, E, values.at(a, start), E);
    }
    const auto so_far = [&](Out<3> cache) {
        return In<4>{cache.data, {A, H, start + T, cache.shape[2]}, {cache.stride[0], 0, cache.shape[2], 1}};
    };
    attend(q, so_far(keys), so_far(values), true, {}, {}, out);
}

inline void attend_gradient(In<4> q, In<4> k, In<4> v, bool causal, Allowed allowed, MaybeIn<4> bias, In<4> g, Out<4> gq,
                            Out<4> gk, Out<4> gv, Maybe<float, 4> gbias) {
    const Attention p(q, k, v, causal, allowed, bias);
    expect("g", g, {p.A, p.H, p.T, p.E}, STRIDED);
    expect("gq", gq, q.shape, ROWS);
    expect("gk", gk, k.shape, ROWS);
    expect("gv", gv, v.shape, ROWS);
    gbias = broadcast("gbias", gbias, {p.A, p.H, p.T, p.S});
    // Heads that add to the same gbias do so in order, on one thread.
    const bool shared = gbias && ((p.A > 1 && !gbias.stride[0]) || (p.H > 1 && !gbias.stride[1]));
    parallel(p.A * p.H, shared ? 0 : 2.5 * p.cycles, [&](Index i) { Head(p, i, true).backward(g, gq, gk, gv, gbias); });
}
