// depthwise.h for images of bytes. Their sums are exact in float32, so products may be fused and added in any order.
// A 3x3 window with a stride of 1 or 2 slides over the bytes. Any other runs depthwise.h on bands that are widened
// into the cache.

inline bool codes_slide(const Window& w, Index channels) {
    const bool plain = w.h.stride <= 2 && w.h.dilate == 1 && w.h.spread == 1 && w.v.spread == 1;
    return plain && w.v.ksize == 3 && w.h.ksize == 3 && channels >= LANES;
}

// Call body(STRIDE, PLAIN) with those as constants.
template <class Body>
ALWAYS_INLINE void with_sliding(const Window& w, const CodeReader& reader, const Body& body) {
    specialized(w.h.stride == 2, [&](auto strided) {
        specialized(reader.is_plain, [&](auto plain) { body(std::integral_constant<int, strided ? 2 : 1>{}, plain); });
    });
}

// The three lines that one row of windows reads. Those beyond the image are a line of zero points.
template <bool PLAIN>
struct CodeRows {
    CodeReader reader;
    const std::uint8_t* lines[3];
    Index C, size;

    ALWAYS_INLINE CodeRows(const CodesIn<4>& x, const CodeReader& reader, const Window& w, Index i, Index row,
                           const std::uint8_t* blank)
        : reader(reader), C(x.shape[3]), size(w.h.size) {
        UNROLL for (int u = 0; u < 3; u++) {
            const Index y = place(w.v, row, u);
            lines[u] = y < 0 ? blank : x.at(i, y);
        }
    }

    // Call body(u, values) on the vector of channels at c in each line, unless this pixel is padding.
    template <class Body>
    ALWAYS_INLINE void each(Index pixel, Index c, const Body& body) const {
        if (__builtin_expect(std::uint64_t(pixel) < std::uint64_t(size), 1))
            UNROLL for (int u = 0; u < 3; u++) body(u, reader.read<PLAIN>(lines[u] + pixel * C + c));
    }
};

// If C is no multiple of LANES, the last vector overlaps the one before.
template <int STRIDE, bool PLAIN, bool UNSCALED>
__attribute__((noinline)) void filter_codes(CodeRows<PLAIN> rows, Index pad, Filters filters, Span columns,
                                            Index out_line, float* out) {
    const Index C = rows.C;
    const Floats image_scale = splat(filters.image_scale);
    Index ahead = out_line + columns.begin * C;
    for (Index next = 0; next < C; next += LANES) {
        const Index c = std::min(next, C - LANES);
        Floats w[3][3];
        UNROLL for (int t = 0; t < 9; t++) w[t / 3][t % 3] = load(filters.taps + t * C + c);
        const Floats scale = filters.scale ? load(filters.scale + c) : splat(1);
        const Floats bias = filters.bias ? load(filters.bias + c) : splat(-0.0f);
        const Floats start = filters.first(c, LANES);
        // The sums of the windows that lack their last column, and with a stride of 1 their last two.
        Floats nearer = start, farther = start;
        Index pixel = columns.begin * STRIDE - pad;
        rows.each(pixel++, c, [&](int u, Floats v) INLINED { nearer = plus_product(nearer, v, w[u][0]); });
        if (STRIDE == 1)
            rows.each(pixel++, c, [&](int u, Floats v) INLINED {
                nearer = plus_product(nearer, v, w[u][1]);
                farther = plus_product(farther, v, w[u][0]);
            });
        for (Index column = columns.begin; column < columns.end; column++) {
            if (STRIDE == 2)
                rows.each(pixel++, c, [&](int u, Floats v) INLINED { nearer = plus_product(nearer, v, w[u][1]); });
            Floats sum = nearer;
            nearer = farther, farther = start;
            rows.each(pixel++, c, [&](int u, Floats v) INLINED {
                sum = plus_product(sum, v, w[u][2]);
                nearer = plus_product(nearer, v, w[u][STRIDE == 1]);
                if (STRIDE == 1) farther = plus_product(farther, v, w[u][0]);
            });
            store(out + column * C + c, UNSCALED ? sum : sum * image_scale * scale + bias);
            prefetch(out, ahead), ahead += LANES;
        }
    }
}

// Call body(image, rows of windows, the lines that they read as floats, their axes) on bands that cover x.
template <class Body>
inline void in_widened_bands(CodesIn<4> x, const CodeReader& reader, const Window& w, double cycles, const Body& body) {
    const Axis v = w.v, h = w.h;
    const Index C = x.shape[3], line = h.size * C, reach = (v.ksize - 1) * v.dilate;
    const Index height = std::max<Index>(4, 32768 * v.spread / v.stride / line), bands = ceil_div(v.count, height);
    parallel_runs(x.shape[0] * bands, cycles, [&](Index begin, Index end) {
        const Unsplit guard(true);
        std::vector<float> floats;
        for (Index n = begin; n < end; n++) {
            const Span rows = {n % bands * height, std::min(v.count, (n % bands + 1) * height)};
            const Index top = rows.begin * v.stride - v.pad, bottom = (rows.end - 1) * v.stride - v.pad;
            const Index first = std::clamp<Index>((top + std::min<Index>(reach, 0)) / v.spread, 0, v.size - 1);
            const Index last = std::clamp<Index>((bottom + std::max<Index>(reach, 0)) / v.spread, first, v.size - 1);
            const Index lines = last - first + 1;
            floats.resize(lines * line);
            reader.widen(x.at(n / bands, first), lines * line, 1, floats.data());
            const Axes axes = {{lines, v.ksize, v.stride, first * v.spread - top, v.dilate, rows.end - rows.begin, v.spread},
                               {h.size, h.ksize, h.stride, h.pad, h.dilate, h.count, h.spread}};
            body(n / bands, rows, In<4>{floats.data(), {1, lines, h.size, C}, {0, line, C, 1}}, axes);
        }
    });
}

inline void depthwise_codes(CodesIn<4> x, SpanFields span, int zero, In<2> weights, Axes axes, MaybeIn<1> start,
                            MaybeIn<1> image_scale, MaybeIn<1> scale, MaybeIn<1> bias, Out<4> out) {
    const Window w(axes, true);
    const Index B = x.shape[0], C = x.shape[3];
    const CodeReader reader(span, zero);
    expect("x", x, {B, w.v.size, w.h.size, C});
    check_filters(w, B, C, weights, start, image_scale, scale, bias, out);
    if (out.size() == 0) return;
    const double cycles = 0.7 * B * w.count * ceil_div(C, LANES) * (2 + double(w.taps) / w.v.spread / w.h.spread);
    bool slide = codes_slide(w, C);
    for (Index i = 0; scale && i < B; i++) slide &= !(std::abs(*image_scale.at(i)) >= VAST);
    if (!slide)
        return in_widened_bands(x, reader, w, cycles, [&](Index i, Span rows, In<4> lines, Axes part) {
            const MaybeIn<1> own = {{scale ? image_scale.at(i) : nullptr, {1}, {1}}, scale.given};
            const Out<4> band = {out.at(i, rows.begin), {1, rows.end - rows.begin, w.h.count, C}, {0, w.h.count * C, C, 1}};
            depthwise(lines, weights, part, start, own, scale, bias, band);
        });
    const std::vector<std::uint8_t> blank(w.h.size * C, reader.padding);
    with_sliding(w, reader, [&](auto stride, auto plain) {
        constexpr int STRIDE = decltype(stride)::value;
        constexpr bool PLAIN = decltype(plain)::value;
        const auto filter = scale || bias ? filter_codes<STRIDE, PLAIN, false> : filter_codes<STRIDE, PLAIN, true>;
        w.each_run(B, longest_slide(C), cycles, [&](Index i, Index row, Index first, Index end) {
            const Filters filters = {weights.data, start.data, scale.data, bias.data, scale ? *image_scale.at(i) : 1};
            filter({x, reader, w, i, row, blank.data()}, w.h.pad, filters, {first, end}, w.h.count * C, out.at(i, row));
        });
    });
}

// Add the products of some windows of one row to sums (vectors of channels, 9, LANES).
template <int STRIDE, bool PLAIN>
__attribute__((noinline)) void add_code_products(CodeRows<PLAIN> rows, Index pad, CodeReader of_g, const std::uint8_t* g,
                                                 Span columns, float* sums) {
    const Index C = rows.C;
    for (Index next = 0; next < C; next += LANES, sums += 9 * LANES) {
        const Index c = std::min(next, C - LANES);
        Floats sum[3][3];
        UNROLL for (int t = 0; t < 9; t++) sum[t / 3][t % 3] = load(sums + t * LANES);
        Index pixel = columns.begin * STRIDE - pad;
        // The next pixel is column t of the window with the gradient gs[t], for those t that `used` has a bit for.
        const auto add = [&](int used, Floats g0, Floats g1, Floats g2) INLINED {
            const Floats gs[3] = {g0, g1, g2};
            rows.each(pixel++, c, [&](int u, Floats v) INLINED {
                UNROLL for (int t = 0; t < 3; t++)
                    if (used >> t & 1) sum[u][t] = plus_product(sum[u][t], v, gs[t]);
            });
        };
        Floats last = {}, before_last = {};
        for (Index column = columns.begin; column < columns.end; column++) {
            const Floats now = of_g.read(g + column * C + c);
            if (STRIDE == 1) add(0b111, now, last, before_last);
            else add(0b101, now, now, last), add(0b010, now, now, now);
            before_last = last, last = now;
        }
        if (STRIDE == 1) add(0b110, last, last, before_last);
        add(0b100, last, last, last);
        UNROLL for (int t = 0; t < 9; t++) store(sums + t * LANES, sum[t / 3][t % 3]);
    }
}

inline void depthwise_code_sums(CodesIn<4> x, SpanFields x_span, int zero, CodesIn<4> g, SpanFields g_span, Axes axes,
                                View<double, 2> out) {
    constexpr Index RUN = 256;  // float32 holds that many products of bytes exactly
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3];
    const CodeReader of_x(x_span, zero), of_g(g_span, 0);
    expect("x", x, {B, w.v.size, w.h.size, C});
    expect("g", g, {B, w.v.count, w.h.count, C});
    expect("out", out, {w.taps, C});
    std::fill_n(out.data, out.size(), 0.0);
    if (g.size() == 0) return;
    const double cycles = 0.7 * B * w.count * ceil_div(C, LANES) * w.taps;
    std::mutex adding;
    if (!codes_slide(w, C))
        return in_widened_bands(x, of_x, w, cycles, [&](Index i, Span rows, In<4> lines, Axes part) {
            const Index line = w.h.count * C, height = rows.end - rows.begin;
            std::vector<float> floats(height * line);
            std::vector<double> sums(out.size());
            of_g.widen(g.at(i, rows.begin), height * line, 1, floats.data());
            depthwise_sums(lines, {floats.data(), {1, height, w.h.count, C}, {0, line, C, 1}}, part,
                           {sums.data(), {w.taps, C}, {C, 1}});
            const std::lock_guard guard(adding);
            for (Index at = 0; at < out.size(); at++) out.data[at] += sums[at];
        });
    const std::vector<std::uint8_t> blank(w.h.size * C, of_x.padding);
    const Index size = 9 * round_up(C, LANES);
    parallel_runs(B * w.v.count, cycles, [&](Index begin, Index end) {
        std::vector<float> sums(size);
        std::vector<double> totals(size);
        Index terms = 0;
        const auto carry = [&] {
            for (Index at = 0; at < size; at++) totals[at] += std::exchange(sums[at], 0.0f);
            terms = 0;
        };
        for (Index n = begin; n < end; n++)
            for (Index first = 0; first < w.h.count; first += RUN) {
                const Index i = n / w.v.count, row = n % w.v.count, count = std::min(RUN, w.h.count - first);
                if (terms + count > RUN) carry();
                terms += count;
                with_sliding(w, of_x, [&](auto stride, auto plain) {
                    add_code_products<decltype(stride)::value, decltype(plain)::value>(
                        {x, of_x, w, i, row, blank.data()}, w.h.pad, of_g, g.at(i, row), {first, first + count}, sums.data());
                });
            }
        carry();
        const std::lock_guard guard(adding);
        for (Index c = 0; c < C; c++) {
            const Index vector = c / LANES, lane = c - std::min(vector * LANES, C - LANES);
            for (Index t = 0; t < 9; t++) *out.at(t, c) += totals[(9 * vector + t) * LANES + lane];
        }
    });
}
