// Convolution of each channel with a filter of its own. Vectors run across channels, and nothing is unfolded.
// Products are rounded before they are added: the loads set the pace, and a CPU without FMA gives the same bits.

// Call body(first channel, V, whole) on strips of V vectors. A vector that is not whole runs on into the next pixel.
template <class Body>
ALWAYS_INLINE void in_channel_strips(Index begin, Index end, const Body& body) {
    Index c = begin;
    for (; c + 2 * LANES <= end; c += 2 * LANES) body(c, std::integral_constant<int, 2>{}, std::true_type{});
    if (c + LANES <= end) body(c, std::integral_constant<int, 1>{}, std::true_type{}), c += LANES;
    if (c < end) body(c, std::integral_constant<int, 1>{}, std::false_type{});
}

// Spare lanes do no harm and a partial load is slow, so only the array's end cuts a vector short.
ALWAYS_INLINE Floats load_before(bool whole, const float* source, const float* end) {
    return whole ? load(source) : load_first(source, end - source);
}

// Call body(first, R) on groups of R items, at most MOST, that cover those from `begin` to `end`.
template <int MOST, class Body>
ALWAYS_INLINE void in_groups(Index begin, Index end, const Body& body) {
    for (; begin + MOST <= end; begin += MOST) body(begin, std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) in_groups<MOST - 1>(begin, end, body);
}

// Where windows are neighbours in memory, this many narrow pixels are taken as one, to fill the vectors.
inline Index pixels_joined(const Axis& h, Index C) {
    return h.stride == 1 && h.spread == 1 && C < 64 ? 16 / std::gcd<Index>(C, 16) : 1;
}

// Return `data`, or a copy in `memory` in which each run of C of its `size` values comes several times.
inline const float* repeated(const float* data, Index size, Index C, Index times, std::vector<float>& memory) {
    if (times == 1 || !data) return data;
    for (Index i = 0; i < size / C * times; i++)
        memory.insert(memory.end(), data + i / times * C, data + (i / times + 1) * C);
    return memory.data();
}

struct Read {
    Index tap, pixel;
};

// Windows of a row, `spread` apart, in which the same taps are in the image. `reads` are those of the first.
struct Stretch {
    Index first, count;
    std::vector<Read> reads;
};

inline std::vector<Stretch> stretches_of(const Axis& h) {
    std::vector<Stretch> all;
    std::vector<Read> reads;
    const auto same_tap = [](Read a, Read b) { return a.tap == b.tap; };
    for (Index phase = 0; phase < std::min(h.spread, h.count); phase++)
        for (Index column = phase; column < h.count; column += h.spread) {
            reads.clear();
            for (Index t = 0; t < h.ksize; t++)
                if (const Index pixel = place(h, column, t); pixel >= 0) reads.push_back({t, pixel});
            Stretch* last = column == phase || all.back().count == 256 ? nullptr : &all.back();
            if (last && std::equal(reads.begin(), reads.end(), last->reads.begin(), last->reads.end(), same_tap))
                last->count++;
            else all.push_back({column, 1, reads});
        }
    return all;
}

inline void depthwise(In<4> x, In<2> weights, Axes axes, MaybeIn<1> start, MaybeIn<1> image_scale, MaybeIn<1> scale,
                      MaybeIn<1> bias, Out<4> out) {
    const Window w(axes, true);
    const Index B = x.shape[0], C = x.shape[3];
    expect("x", x, {B, w.v.size, w.h.size, C});
    expect("weights", weights, {w.taps, C});
    expect("start", start, {C});
    expect("image_scale", image_scale, {B}, STRIDED);
    expect("scale", scale, {C});
    require(image_scale.given == scale.given, "image_scale and scale must come together");
    expect("bias", bias, {C});
    expect("out", out, {B, w.v.count, w.h.count, C});
    if (out.size() == 0) return;
    const std::vector<Stretch> stretches = stretches_of(w.h);
    const Index each_row = stretches.size();

    const Index joined = pixels_joined(w.h, C);
    std::vector<float> copies[4];
    const float* all_taps = repeated(weights.data, weights.size(), C, joined, copies[0]);
    const float* all_starts = repeated(start.data, C, C, joined, copies[1]);
    const float* all_scales = repeated(scale.data, C, C, joined, copies[2]);
    const float* all_biases = repeated(bias.data, C, C, joined, copies[3]);

    // Work out `count` joined windows. `reads` holds offsets in the weights and in x.
    const auto convolve = [&](const Read* reads, const Read* reads_end, Index i, const float* pixels, Index count,
                              Index channels, float* target) __attribute__((noinline)) {
        const float *pixels_end = x.data + x.size(), *taps = all_taps, *taps_end = taps + weights.size() * joined;
        const float *starts = all_starts, *scales = all_scales, *biases = all_biases;
        const Index hop = w.h.stride * joined * C, out_hop = w.h.spread * joined * C;
        // The next row of windows is fetched meanwhile: where it writes, and the lines that it is the first to read.
        const Index line = w.h.size * C, out_line = w.h.count * C, fresh = std::min<Index>(w.v.stride, 2);
        const Index ahead = reads < reads_end ? std::max(reads->pixel, reads_end[-1].pixel) + line * w.v.stride : 0;
        const float of_image = scale ? *image_scale.at(i) : 1;
        in_groups<4>(0, count, [&](Index p, auto windows) INLINED {
            in_channel_strips(0, channels, [&](Index c, auto vectors, auto whole) INLINED {
                constexpr int R = decltype(windows)::value, V = decltype(vectors)::value;
                const Index n = whole ? LANES : channels - c;
                Floats sums[R][V];
                UNROLL for (int v = 0; v < V; v++) {
                    const Floats first = starts ? load_first(starts + c + v * LANES, n) : Floats{};
                    UNROLL for (int r = 0; r < R; r++) sums[r][v] = first;
                }
                for (const Read* read = reads; read < reads_end; read++)
                    UNROLL for (int v = 0; v < V; v++) {
                        const Floats weight = load_before(whole, taps + read->tap + c + v * LANES, taps_end);
                        const float* pixel = pixels + read->pixel + p * hop + c + v * LANES;
                        UNROLL for (int r = 0; r < R; r++)
                            sums[r][v] += load_before(whole, pixel + r * hop, pixels_end) * weight;
                    }
                UNROLL for (int r = 0; r < R; r++)
                    UNROLL for (int v = 0; v < V; v++) {
                        const Index at = ahead + (p + r) * hop + c + v * LANES;
                        prefetch(pixels, at), prefetch(target, out_line + (p + r) * out_hop + c + v * LANES);
                        if (fresh > 1) prefetch(pixels, at - line), prefetch(pixels, at - channels), prefetch(pixels, at - line - channels);
                        Floats y = sums[r][v];
                        if (scales) {
                            const Floats of_channel = load_first(scales + c + v * LANES, n), part = y * of_image;
                            const Ints overflows = (Words(part) << 1) == 0xFF000000;
                            y = select(overflows, y * of_channel * of_image, part * of_channel);
                        }
                        if (biases) y += load_first(biases + c + v * LANES, n);
                        store_first(target + (p + r) * out_hop + c + v * LANES, y, n);
                    }
            });
        });
    };

    const double cycles = 1.5 * out.size() / C * ceil_div(C, LANES) * (2 + double(w.taps) / w.v.spread / w.h.spread);
    parallel_runs(B * w.v.count * each_row, cycles, [&](Index begin, Index end) {
        Read* reads = static_cast<Read*>(scratch(w.taps * sizeof(Read)));
        for (Index n = begin; n < end; n++) {
            const Index i = n / each_row / w.v.count, row = n / each_row % w.v.count;
            const Stretch& stretch = stretches[n % each_row];
            Read* next = reads;
            for (Index u = 0; u < w.v.ksize; u++)
                if (const Index y = place(w.v, row, u); y >= 0)
                    for (const Read& read : stretch.reads)
                        *next++ = {(u * w.h.ksize + read.tap) * joined * C, (y * w.h.size + read.pixel) * C};
            const Index whole = stretch.count / joined, rest = stretch.count % joined * C, done = whole * joined * C;
            float* target = out.at(i, row, stretch.first);
            if (whole) convolve(reads, next, i, x.at(i), whole, joined * C, target);
            if (rest) convolve(reads, next, i, x.at(i) + done, 1, rest, target + done);
        }
    });
}

// Add to sums (taps, pitch) the products of some windows of one row, in some channels.
inline void add_tap_products(In<4> x, In<4> g, const Window& w, Index i, Index row, Span columns, Span channels,
                             float* sums, Index pitch) {
    const Index C = x.shape[3], top = row * w.v.stride - w.v.pad, hop = w.h.stride * C;
    const Index down_hop = w.v.dilate * w.h.size * C, down_pitch = w.h.ksize * pitch;
    const float *x_end = x.data + x.size(), *g_end = g.data + g.size();
    const Span down = within(top, w.v.dilate, w.v.ksize, w.v.size);
    for (Index t = 0; t < w.h.ksize; t++) {
        const Index left = columns.begin * w.h.stride + t * w.h.dilate - w.h.pad;
        const Span inside = within(left, w.h.stride, columns.end - columns.begin, w.h.size);
        if (inside.begin >= inside.end) continue;
        in_groups<3>(down.begin, down.end, [&](Index u, auto taps) INLINED {
            const float* pixels = x.at(i, top + u * w.v.dilate, left + inside.begin * w.h.stride);
            const float* gradients = g.at(i, row, columns.begin + inside.begin);
            // The first tap fetches the next row of g, and the others what that needs of x.
            const Index line = top + (w.v.ksize - 1) * w.v.dilate + w.v.stride - (t - 1) % w.v.stride;
            const float* ahead = t ? x.at(i, std::clamp<Index>(line, 0, w.v.size - 1)) + columns.begin * hop : g.at(i, row + 1, columns.begin);
            const Index ahead_hop = t ? hop : C;
            in_channel_strips(channels.begin, channels.end, [&](Index c, auto vectors, auto whole) INLINED {
                constexpr int R = decltype(taps)::value, V = decltype(vectors)::value;
                float* kept = sums + u * down_pitch + t * pitch + (c - channels.begin);
                Floats sum[R][V];
                UNROLL for (int r = 0; r < R; r++)
                    UNROLL for (int v = 0; v < V; v++) sum[r][v] = load(kept + r * down_pitch + v * LANES);
                for (Index p = 0; p < inside.end - inside.begin; p++)
                    UNROLL for (int v = 0; v < V; v++) {
                        const Floats gradient = load_before(whole, gradients + p * C + c + v * LANES, g_end);
                        const float* pixel = pixels + p * hop + c + v * LANES;
                        prefetch(ahead, p * ahead_hop + c + v * LANES);
                        UNROLL for (int r = 0; r < R; r++)
                            sum[r][v] += load_before(whole, pixel + r * down_hop, x_end) * gradient;
                    }
                UNROLL for (int r = 0; r < R; r++)
                    UNROLL for (int v = 0; v < V; v++) store(kept + r * down_pitch + v * LANES, sum[r][v]);
            });
        });
    }
}

// As in sums.h, runs are summed in floats, and go on in doubles for each of a fixed number of blocks.
inline void depthwise_sums(In<4> x, In<4> g, Axes axes, View<double, 2> out) {
    constexpr Index RUN = 128, MAX_BLOCKS = 16;  // float32 holds 128 products of bytes exactly, halves included
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3];
    expect("x", x, {B, w.v.size, w.h.size, C});
    expect("g", g, {B, w.v.count, w.h.count, C});
    expect("out", out, {w.taps, C});
    std::fill_n(out.data, out.size(), 0.0);
    if (g.size() == 0) return;
    const Index across = ceil_div(w.h.count, RUN), pieces = B * w.v.count * across;
    const Index at_once = std::max<Index>(1, RUN / w.h.count);  // pieces of rows in a run
    const Index blocks = std::clamp<Index>(B * w.count / (8 * RUN), 1, std::min(MAX_BLOCKS, pieces));
    const double cycles = 1.5 * B * w.count * ceil_div(C, LANES) * w.taps;
    const Index width = round_up(ceil_div(C, parts_for(blocks, C / 32, cycles)), LANES), parts = ceil_div(C, width);
    std::vector<double> later((blocks - 1) * out.size());
    parallel(blocks * parts, cycles, [&](Index task) {
        const Index block = task / parts, left = task % parts * width, right = std::min(C, left + width);
        float* sums = static_cast<float*>(scratch(w.taps * width * sizeof(float)));
        double* totals = block ? later.data() + (block - 1) * out.size() : out.data;
        for (Index n = pieces * block / blocks, end = pieces * (block + 1) / blocks; n < end;) {
            std::fill_n(sums, w.taps * width, 0.0f);
            for (const Index last = std::min(end, n + at_once); n < last; n++) {
                const Span columns = {n % across * RUN, std::min(w.h.count, (n % across + 1) * RUN)};
                const Index i = n / across / w.v.count, row = n / across % w.v.count;
                add_tap_products(x, g, w, i, row, columns, {left, right}, sums, width);
            }
            for (Index t = 0; t < w.taps; t++)
                for (Index c = left; c < right; c++) totals[t * C + c] += sums[t * width + c - left];
        }
    });
    for (Index block = 0, size = out.size(); block + 1 < blocks; block++)
        for (Index at = 0; at < size; at++) out.data[at] += later[block * size + at];
}
