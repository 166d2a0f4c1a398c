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

// The same for single vectors: body(first channel, whole).
template <class Body>
ALWAYS_INLINE void in_channel_vectors(Index begin, Index end, const Body& body) {
    for (; begin + LANES <= end; begin += LANES) body(begin, std::true_type{});
    if (begin < end) body(begin, std::false_type{});
}

// Spare lanes do no harm and a partial load is slow, so only the array's end cuts a vector short.
ALWAYS_INLINE Floats load_before(bool whole, const float* source, const float* end) {
    return whole ? load(source) : load_first(source, end - source);
}

// Return `data`, or a copy in `memory` in which each run of C of its `size` values comes several times.
inline const float* repeated(const float* data, Index size, Index C, Index times, std::vector<float>& memory) {
    if (times == 1 || !data) return data;
    for (Index i = 0; i < size / C * times; i++)
        memory.insert(memory.end(), data + i / times * C, data + (i / times + 1) * C);
    return memory.data();
}

// The usual window slides along a row in registers, which loads a third as much. It reads the padding as 0.
inline bool slides(const Window& w) {
    const bool plain = w.h.stride == 1 && w.h.dilate == 1 && w.h.spread == 1 && w.v.spread == 1;
    return plain && w.v.ksize == 3 && w.h.ksize == 3;
}

// How far to slide. Short vectors come back for the rest of a cache line, which must still be there, and pixels that
// lie a large power of two apart crowd a few cache sets.
inline Index longest_slide(Index C) { return LANES < 16 && C % 128 == 0 ? 16 : 128; }

// The three lines that some windows of one row read.
class Slider {
public:
    ALWAYS_INLINE Slider(const In<4>& x, const Window& w, Index i, Index row, Span columns)
        : image(x.at(i)), C(x.shape[3]), size(w.h.size), lead(2 - w.h.pad), columns(columns) {
        UNROLL for (int u = 0; u < 3; u++) {
            const Index y = place(w.v, row, u);
            lines[u] = y < 0 ? PADDING : x.at(i, y), ends[u] = y < 0 ? PADDING + LANES : x.data + x.size();
            present[u] = y < 0 ? 0 : -1;
        }
        ahead = (((row + 1) * w.v.stride + 2 * w.v.dilate - w.v.pad) * size + columns.begin) * C;
    }

    // Call body(column, values, complete) with the last column of each window, in the vector of channels at c.
    // The first two calls only lead in. Meanwhile this vector's share of the next line is fetched, in order.
    template <class Body>
    ALWAYS_INLINE void slide(Index c, bool whole, const Body& body) const {
        const auto step = [&](Index column, auto complete) INLINED {
            const Index pixel = column + lead, at = pixel * C + c;
            Floats values[3] = {};
            if (__builtin_expect(0 <= pixel && pixel < size, 1))
                UNROLL for (int u = 0; u < 3; u++) values[u] = load_before(whole, lines[u] + (at & present[u]), ends[u]);
            body(column, values, complete);
        };
        step(columns.begin - 2, std::false_type{}), step(columns.begin - 1, std::false_type{});
        Index next = ahead + c * (columns.end - columns.begin);
        for (Index column = columns.begin; column < columns.end; column++, next += LANES)
            prefetch(image, next), step(column, std::true_type{});
    }

private:
    static constexpr float PADDING[LANES] = {};
    const float *image, *lines[3], *ends[3];
    Index C, size, lead, ahead, present[3];
    Span columns;
};

// The weights, and what comes before and after a sum. Any but the weights may be null.
struct Filters {
    const float *taps, *start, *scale, *bias;
    float image_scale;

    ALWAYS_INLINE Floats first(Index c, Index n) const { return start ? load_first(start + c, n) : Floats{}; }

    ALWAYS_INLINE Floats finished(Floats y, Index c, Index n) const {
        if (scale) {
            const Floats factor = load_first(scale + c, n), part = y * image_scale;
            y = select((Words(part) << 1) == 0xFF000000, y * factor * image_scale, part * factor);  // if infinite
        }
        return bias ? y + load_first(bias + c, n) : y;
    }
};

__attribute__((noinline)) inline void filter_sliding(const In<4>& x, const Window& w, Filters filters, Index i,
                                                     Index row, Span columns, float* out) {
    const Index C = x.shape[3];
    const Slider slider(x, w, i, row, columns);
    Index ahead = (w.h.count + columns.begin) * C;
    const auto filter = [&](Index c, auto whole, auto plain) INLINED {
        const Index n = whole ? LANES : C - c;
        Floats weights[9];
        UNROLL for (int t = 0; t < 9; t++) weights[t] = load_before(whole, filters.taps + t * C + c, filters.taps + 9 * C);
        const Floats start = filters.first(c, n);
        Floats sums[3] = {};  // of the windows that have had one, two and all three columns
        slider.slide(c, whole, [&](Index column, const Floats* values, auto complete) INLINED {
            sums[2] = sums[1], sums[1] = sums[0], sums[0] = start;
            UNROLL for (int u = 0; u < 3; u++)
                UNROLL for (int t = 0; t < 3; t++) sums[t] += values[u] * weights[3 * u + t];
            if (!complete) return;
            store_first(out + column * C + c, plain ? sums[2] : filters.finished(sums[2], c, n), n);
            prefetch(out, ahead), ahead += LANES;
        });
    };
    specialized(!filters.scale && !filters.bias, [&](auto plain) INLINED {
        in_channel_vectors(0, C, [&](Index c, auto whole) INLINED { filter(c, whole, plain); });
    });
}

// Any window. `joined` neighbours count as one, of which `count` are worked out, in their first `channels`.
__attribute__((noinline)) inline void filter_stretch(const In<4>& x, const Window& w, Filters filters, Stretch stretch,
                                                     Index joined, const float* pixels, Index count, Index channels,
                                                     float* out) {
    const Index C = x.shape[3], wide = joined * C, hop = w.h.stride * wide, out_hop = w.h.spread * wide;
    const float *pixels_end = x.data + x.size(), *taps_end = filters.taps + w.taps * wide;
    // The next row of windows is fetched meanwhile: where it writes, and what it is the first to read.
    const Index line = w.h.size * C, out_line = w.h.count * C;
    const Index ahead = stretch.begin < stretch.end ? stretch.end[-1].pixel * C + line * w.v.stride : 0;
    const bool strided = w.v.stride > 1;
    in_groups<4>(0, count, [&](Index p, auto windows) INLINED {
        in_channel_strips(0, channels, [&](Index c, auto vectors, auto whole) INLINED {
            constexpr int R = decltype(windows)::value, V = decltype(vectors)::value;
            const Index n = whole ? LANES : channels - c;
            Floats sums[R][V];
            UNROLL for (int v = 0; v < V; v++)
                UNROLL for (int r = 0; r < R; r++) sums[r][v] = filters.first(c + v * LANES, n);
            for (const Read* read = stretch.begin; read < stretch.end; read++)
                UNROLL for (int v = 0; v < V; v++) {
                    const Floats weight = load_before(whole, filters.taps + read->tap * wide + c + v * LANES, taps_end);
                    const float* pixel = pixels + read->pixel * C + p * hop + c + v * LANES;
                    UNROLL for (int r = 0; r < R; r++)
                        sums[r][v] += load_before(whole, pixel + r * hop, pixels_end) * weight;
                }
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) {
                    const Index channel = c + v * LANES, at = (p + r) * out_hop + channel;
                    const Index next = ahead + (p + r) * hop + channel;
                    store_first(out + at, filters.finished(sums[r][v], channel, n), n);
                    if (v * LANES % 16) continue;  // the same cache line
                    prefetch(out, at + out_line), prefetch(pixels, next);
                    if (strided) prefetch(pixels, next - C), prefetch(pixels, next - line), prefetch(pixels, next - line - C);
                }
        });
    });
}

inline void check_filters(const Window& w, Index B, Index C, In<2> weights, MaybeIn<1> start, MaybeIn<1> image_scale,
                          MaybeIn<1> scale, MaybeIn<1> bias, Out<4> out) {
    expect("weights", weights, {w.taps, C});
    expect("start", start, {C});
    expect("image_scale", image_scale, {B}, STRIDED);
    expect("scale", scale, {C});
    require(image_scale.given == scale.given, "image_scale and scale must come together");
    expect("bias", bias, {C});
    expect("out", out, {B, w.v.count, w.h.count, C});
}

inline void depthwise(In<4> x, In<2> weights, Axes axes, MaybeIn<1> start, MaybeIn<1> image_scale, MaybeIn<1> scale,
                      MaybeIn<1> bias, Out<4> out) {
    const Window w(axes, true);
    const Index B = x.shape[0], C = x.shape[3];
    expect("x", x, {B, w.v.size, w.h.size, C});
    check_filters(w, B, C, weights, start, image_scale, scale, bias, out);
    if (out.size() == 0) return;
    // Where windows are neighbours in memory, narrow pixels are joined so that they fill the vectors.
    const bool sliding = slides(w) && C >= 16;
    const Index joined = !sliding && w.h.stride == 1 && w.h.spread == 1 && C < 64 ? 16 / std::gcd<Index>(C, 16) : 1;
    std::vector<float> copies[4];
    const Filters all = {
        repeated(weights.data, weights.size(), C, joined, copies[0]), repeated(start.data, C, C, joined, copies[1]),
        repeated(scale.data, C, C, joined, copies[2]), repeated(bias.data, C, C, joined, copies[3]), 1};
    const auto filters = [&](Index i) {
        return Filters{all.taps, all.start, all.scale, all.bias, scale ? *image_scale.at(i) : 1};
    };
    const double cycles = 1.5 * B * w.count * ceil_div(C, LANES) * (2 + double(w.taps) / w.v.spread / w.h.spread);
    if (sliding)
        return w.each_run(B, longest_slide(C), cycles, [&](Index i, Index row, Index first, Index end) {
            filter_sliding(x, w, filters(i), i, row, {first, end}, out.at(i, row));
        });
    each_stretch(w, BY_COLUMNS, B, cycles, [&](Stretch s) {
        const Index whole = s.count / joined, rest = s.count % joined * C, done = whole * joined * C;
        float* target = out.at(s.image, s.row, s.column);
        if (whole) filter_stretch(x, w, filters(s.image), s, joined, x.at(s.image), whole, joined * C, target);
        if (rest) filter_stretch(x, w, filters(s.image), s, joined, x.at(s.image) + done, 1, rest, target + done);
    });
}

// The products of some windows of one row, in some channels, which are added to sums (taps, pitch).
struct TapProducts {
    const In<4>&x, &g;
    const Window& w;
    Span channels;
    float* sums;
    Index pitch;

    __attribute__((noinline)) void add_sliding(Index i, Index row, Span columns) const {
        const Index C = x.shape[3];
        const float *gradients = g.at(i, row), *g_end = g.data + g.size();
        const Slider slider(x, w, i, row, columns);
        const Index tap_pitch = pitch;
        Index ahead = (w.h.count + columns.begin) * C + channels.begin * (columns.end - columns.begin);
        in_channel_vectors(channels.begin, channels.end, [&](Index c, auto whole) INLINED {
            float* kept = sums + (c - channels.begin);
            Floats sum[9];
            UNROLL for (int t = 0; t < 9; t++) sum[t] = load(kept + t * tap_pitch);
            slider.slide(c, whole, [&](Index column, const Floats* values, auto complete) INLINED {
                UNROLL for (int t = 0; t < 3; t++) {
                    const Index window = column + 2 - t;  // in which these values are column t
                    if ((!complete && window < columns.begin) || (t < 2 && window >= columns.end)) continue;
                    const Floats gradient = load_before(whole, gradients + window * C + c, g_end);
                    UNROLL for (int u = 0; u < 3; u++) sum[3 * u + t] += values[u] * gradient;
                }
                if (complete) prefetch(gradients, ahead), ahead += LANES;
            });
            UNROLL for (int t = 0; t < 9; t++) store(kept + t * tap_pitch, sum[t]);
        });
    }

    __attribute__((noinline)) void add(Index i, Index row, Span columns) const {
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
                            if (v * LANES % 16 == 0) prefetch(pixel, (R - 1) * down_hop + w.h.size * C);
                            UNROLL for (int r = 0; r < R; r++)
                                sum[r][v] += load_before(whole, pixel + r * down_hop, x_end) * gradient;
                        }
                    UNROLL for (int r = 0; r < R; r++)
                        UNROLL for (int v = 0; v < V; v++) store(kept + r * down_pitch + v * LANES, sum[r][v]);
                });
            });
        }
    }
};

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
        const Index pitch = width + 16;  // not a power of two, which would crowd a few cache sets
        float* sums = static_cast<float*>(scratch(w.taps * pitch * sizeof(float)));
        const TapProducts products{x, g, w, {left, right}, sums, pitch};
        double* totals = block ? later.data() + (block - 1) * out.size() : out.data;
        for (Index n = pieces * block / blocks, end = pieces * (block + 1) / blocks; n < end;) {
            std::fill_n(sums, w.taps * pitch, 0.0f);
            for (const Index last = std::min(end, n + at_once); n < last; n++) {
                const Span columns = {n % across * RUN, std::min(w.h.count, (n % across + 1) * RUN)};
                const Index i = n / across / w.v.count, row = n / across % w.v.count;
                if (!slides(w)) products.add(i, row, columns);
                else
                    for (Index first = columns.begin, most = longest_slide(C); first < columns.end; first += most)
                        products.add_sliding(i, row, {first, std::min(columns.end, first + most)});
            }
            for (Index t = 0; t < w.taps; t++)
                for (Index c = left; c < right; c++) totals[t * C + c] += sums[t * pitch + c - left];
        }
    });
    for (Index block = 0, size = out.size(); block + 1 < blocks; block++)
        for (Index at = 0; at < size; at++) out.data[at] += later[block * size + at];
}
