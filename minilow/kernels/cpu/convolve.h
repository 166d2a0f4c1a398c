// Real convolution and its weight gradient on the ordered product's tile. A task copies a patch of the images, with
// its padding and a block of its channels, into the cache. There every window is read alike, so none is unfolded.

using TabledBlock = OrderedBlock<const Index*>;

// What some windows read along one axis, as `length` places: tap t of window o is at o * hop + t * step + origin.
// The places are the pixels in order, or if that takes more (a wide stride or dilation), each window's own taps.
struct PatchAxis {
    Index length, hop, step, origin;
    bool in_order;

    PatchAxis(const Axis& a, Index count) {
        const Index reach = (a.ksize - 1) * a.dilate, span = (count - 1) * a.stride + std::abs(reach) + 1;
        in_order = span <= count * a.ksize;
        if (in_order) length = span, hop = a.stride, step = a.dilate, origin = std::max<Index>(-reach, 0);
        else length = count * a.ksize, hop = a.ksize, step = 1, origin = 0;
    }

    // The pixel at a place, or -1, if the windows start with `first`.
    Index pixel(const Axis& a, Index first, Index at) const {
        if (!in_order) return place(a, first + at / a.ksize, at % a.ksize);
        const Index pixel = first * a.stride - a.pad - origin + at;
        return 0 <= pixel && pixel < a.size ? pixel : -1;
    }
};

// The cutting of a batch's windows into patches: runs of images, bands of rows, or parts of a row.
// It depends on the shapes alone.
struct ImagePatches {
    Window w;
    Index B, channels, pitch;  // a block of channels, and the floats from one place to the next
    Index images, rows, columns, count;

    ImagePatches(const Window& window, Index B, Index C) : w(window), B(B) {
        require(w.v.spread == 1 && w.h.spread == 1, "this kernel takes no axis with a spread");
        const Index fitting = std::clamp<Index>(288 / w.taps, 1, 128);
        channels = std::min(C, fitting < 16 ? fitting : fitting / 16 * 16);
        pitch = channels + (channels % 64 ? 0 : 16);  // not a power of two, which would crowd a few cache sets
        const auto even = [](Index n, Index most) { return ceil_div(n, ceil_div(n, std::max<Index>(most, 1))); };
        Index windows = 512;
        do {
            columns = even(w.h.count, windows), rows = even(w.v.count, windows / w.h.count);
            images = even(B, windows / w.count);
        } while (floats() > 96 << 10 && (windows /= 2) >= 16);
        count = ceil_div(B, images) * ceil_div(w.v.count, rows) * ceil_div(w.h.count, columns);
    }

    Index windows() const { return images * rows * columns; }
    Index floats() const {
        return round_up(images * PatchAxis(w.v, rows).length * PatchAxis(w.h, columns).length * pitch, 16);
    }
};

// One of those, in the thread's scratch memory, followed by `extra` floats for the caller.
class ImagePatch {
public:
    float *values, *spare;
    Index *windows, *terms, *results;  // offsets: of each window and each term in `values`, and see `locate`
    Index count = 0;                   // of windows

    ImagePatch(const ImagePatches& all, Index extra) : all(all), v(all.w.v, all.rows), h(all.w.h, all.columns) {
        const Index floats = all.floats() + round_up(extra, 16), depth = all.channels * all.w.taps;
        const Index indices = 2 * all.windows() + depth + h.length;
        values = static_cast<float*>(scratch(floats * sizeof(float) + indices * sizeof(Index)));
        spare = values + all.floats();
        windows = reinterpret_cast<Index*>(values + floats), results = windows + all.windows();
        terms = results + all.windows(), sources = terms + depth;
    }

    // Put the term of channel c and tap t at terms[c * channel_step + t * tap_step].
    void order_terms(Index channels, Index channel_step, Index tap_step) {
        for (Index u = 0, t = 0; u < all.w.v.ksize; u++)
            for (Index j = 0; j < all.w.h.ksize; j++, t++) {
                const Index at = ((v.origin + u * v.step) * h.length + h.origin + j * h.step) * all.pitch;
                for (Index c = 0; c < channels; c++) terms[c * channel_step + t * tap_step] = at + c;
            }
    }

    // Become patch n. `results` gets the offsets of its windows in an array (B, rows, columns, ...) of these strides.
    void locate(Index n, const Index* stride) {
        const Window& w = all.w;
        const Index across = ceil_div(w.h.count, all.columns), down = ceil_div(w.v.count, all.rows);
        const Index left = n % across * all.columns, columns = std::min(all.columns, w.h.count - left);
        image = n / across / down * all.images, images = std::min(all.images, all.B - image);
        top = n / across % down * all.rows, count = 0;
        for (Index i = 0; i < images; i++)
            for (Index row = 0; row < std::min(all.rows, w.v.count - top); row++, count += columns) {
                const Index first = (i * v.length + row * v.hop) * h.length * all.pitch, hop = h.hop * all.pitch;
                const Index step = stride[2], result = (image + i) * stride[0] + (top + row) * stride[1] + left * step;
                Index *to = windows + count, *other = results + count;
                for (Index j = 0; j < columns; j++) to[j] = first + j * hop, other[j] = result + j * step;
            }
        for (Index at = 0; at < h.length; at++) sources[at] = h.pixel(w.h, left, at);
    }

    // Fill `values` with `channels` of x, from `first` on.
    void read(In<4> x, Index first, Index channels) const {
        const Index pitch = all.pitch, length = h.length, hop = x.stride[2], step = x.stride[3], *from = sources;
        const auto is_pixel = [](Index place) { return place >= 0; };
        const Index* const leftmost = std::find_if(from, from + length, is_pixel);
        const Span inside = {leftmost - from, std::find_if_not(leftmost, from + length, is_pixel) - from};
        float* to = values;
        for (Index i = image; i < image + images; i++)
            for (Index at = 0; at < v.length; at++, to += length * pitch) {
                const Index y = v.pixel(all.w.v, top, at);
                const float* line = x.at(i, std::max<Index>(y, 0), 0, first);
                if (y < 0) {
                    clear_run(to, length * pitch);
                } else if (step == 1 && channels > 3) {
                    for (Index j = 0; j < length; j++)
                        if (from[j] < 0) clear_run(to + j * pitch, channels);
                        else copy_run(to + j * pitch, line + from[j] * hop, channels);
                } else if (h.in_order && channels == pitch && channels < 16 && inside.begin < inside.end) {  // a photo
                    clear_run(to, inside.begin * pitch), clear_run(to + inside.end * pitch, (length - inside.end) * pitch);
                    copy_short_rows<15>(line + from[inside.begin] * hop, hop, step, inside.end - inside.begin, channels,
                                        to + inside.begin * pitch, pitch);
                } else {
                    for (Index c = 0; c < channels; c++)
                        for (Index j = 0; j < length; j++)
                            to[j * pitch + c] = from[j] < 0 ? 0 : line[from[j] * hop + c * step];
                }
            }
    }

private:
    const ImagePatches& all;
    const PatchAxis v, h;
    Index* sources;  // the pixel at each horizontal place
    Index image = 0, images = 0, top = 0;
};

// Copy filters (columns, channels, kernel rows, kernel columns) into a panel, by the longest runs that they have.
inline void copy_filters(const float* filters, const Index* stride, Index columns, Index channels, const Window& w,
                         float* panel) {
    if (w.taps > 1 && (w.h.ksize == 1 || stride[3] == 1) && (w.v.ksize == 1 || stride[2] == w.h.ksize)) {
        const Index run = stride[1] == w.taps ? channels : 1;
        for (Index c = 0; c < channels; c += run, panel += w.taps * TILE_COLUMNS)
            copy_matrix(filters + c * stride[1], 1, stride[0], run * w.taps, columns, panel, TILE_COLUMNS);
        return;
    }
    for (Index t = 0; t < w.taps; t++)
        copy_matrix(filters + t / w.h.ksize * stride[2] + t % w.h.ksize * stride[3], stride[1], stride[0], channels,
                    columns, panel + t * TILE_COLUMNS, w.taps * TILE_COLUMNS);
}

inline void convolve(In<4> x, In<5> filters, Axes axes, MaybeIn<1> bias, Out<4> out) {
    const Window w(axes, true);
    const Index B = x.shape[0], G = filters.shape[0], N = filters.shape[1], C = filters.shape[2];
    expect("filters", filters, {G, N, std::max<Index>(C, 1), w.v.ksize, w.h.ksize}, STRIDED);
    expect("x", x, {B, w.v.size, w.h.size, G * C}, STRIDED);
    expect("bias", bias, {G * N});
    expect("out", out, {B, w.v.count, w.h.count, G * N}, ROWS);
    if (out.size() == 0) return;
    const ImagePatches all(w, B, C);
    const double cycles = double(B) * w.count * G * ceil_div(N, LANES) * (C * w.taps + 4);
    const Index width = piece_width(all.count * G, N, cycles), across = ceil_div(N, width);
    parallel(all.count * G * across, cycles, [&](Index task) {
        const Index g = task / across % G, left = task % across * width, columns = std::min(width, N - left);
        ImagePatch patch(all, width * all.channels * w.taps);
        patch.locate(task / across / G, out.stride);
        patch.order_terms(all.channels, w.taps, 1);
        for (Index c = 0; c < C; c += all.channels) {
            const Index channels = std::min(all.channels, C - c), depth = channels * w.taps;
            patch.read(x, g * C + c, channels);
            fill_panels(patch.spare, depth, columns, [&](Index n, Index count, float* panel) {
                copy_filters(filters.at(g, left + n, c), filters.stride + 1, count, channels, w, panel);
            });
            const float* last = bias && c + channels == C ? bias.at(g * N + left) : nullptr;
            float* target = out.data + g * N + left;
            TabledBlock{patch.values, patch.windows, patch.terms, depth, patch.spare, c > 0, last, target, patch.results}
                .multiply(0, patch.count, columns);
        }
    });
}

// The terms are now the rows of the product, and the windows are summed over. Where the filters are too few to make
// tasks of, so are runs of patches, whose sums are added in order at the end.
inline void convolve_sums(In<4> x, In<4> gradient, Axes axes, Out<4> out) {
    const Window w(axes);
    const Index B = x.shape[0], G = out.shape[0], N = out.shape[1], C = out.shape[2];
    expect("out", out, {G, N, C, w.taps});
    expect("x", x, {B, w.v.size, w.h.size, G * C}, STRIDED);
    expect("gradient", gradient, {B, w.v.count, w.h.count, G * N}, STRIDED);
    if (out.size() == 0 || B == 0) return void(std::fill_n(out.data, out.size(), 0.0f));
    const ImagePatches all(w, B, C);
    const Index blocks = ceil_div(C, all.channels), most = all.channels * w.taps;
    const Index runs = std::clamp<Index>(std::min(32 / (G * blocks), (1 << 18) / out.size()), 1, all.count);
    const double cycles = double(B) * w.count * G * ceil_div(N, LANES) * C * w.taps;
    const Index width = piece_width(runs * G * blocks, N, cycles), across = ceil_div(N, width);
    const std::unique_ptr<float[]> later(new float[(runs - 1) * out.size()]);
    parallel(runs * G * blocks * across, cycles, [&](Index task) {
        const Index left = task % across * width, c = task / across % blocks * all.channels;
        const Index g = task / across / blocks % G, run = task / across / blocks / G;
        const Index columns = std::min(width, N - left), channels = std::min(all.channels, C - c);
        constexpr Index WINDOWS = 128;  // at a time, so that what a tile reads of the patch stays near
        const Index pitch = width + 16;
        ImagePatch patch(all, most * pitch + WINDOWS * width);
        float *sums = patch.spare, *panels = sums + most * pitch;
        // A tile takes neighbouring channels, and puts each where the filters have it.
        patch.order_terms(channels, 1, channels);
        std::vector<Index> places(channels * w.taps);
        for (Index k = 0; k < channels * w.taps; k++) places[k] = (k % channels * w.taps + k / channels) * pitch;
        bool resume = false;
        for (Index n = all.count * run / runs; n < all.count * (run + 1) / runs; n++) {
            patch.locate(n, gradient.stride);
            patch.read(x, g * C + c, channels);
            for (Index first = 0; first < patch.count; first += WINDOWS, resume = true) {
                const Index depth = std::min(WINDOWS, patch.count - first);
                fill_panels(panels, depth, columns, [&](Index column, Index count, float* panel) {
                    const Index step = gradient.stride[3];
                    for (Index k = 0; k < depth; k++, panel += TILE_COLUMNS) {
                        const float* source = gradient.data + patch.results[first + k] + (g * N + left + column) * step;
                        if (step == 1) copy_run(panel, source, count);
                        else for (Index j = 0; j < count; j++) panel[j] = source[j * step];
                    }
                });
                const Index* windows = patch.windows + first;
                const TabledBlock block{patch.values, patch.terms, windows, depth, panels, resume, {}, sums, &places[0]};
                // Between tiles, fetch the part of the gradient that comes next.
                const Index rows = places.size(), hop = gradient.stride[2];
                const Index each = ceil_div(WINDOWS * ORDERED_ROWS, rows);
                Index next = patch.results[first + depth - 1] + hop + g * N + left;
                for (Index r = 0; r < rows; r += ORDERED_ROWS) {
                    for (Index k = 0; k < each; k++, next += hop)
                        for (Index column = 0; column < columns; column += 16) prefetch(gradient.data, next + column);
                    block.multiply(r, std::min(rows, r + ORDERED_ROWS), round_up(columns, LANES));
                }
            }
        }
        float* target = (run ? later.get() + (run - 1) * out.size() : out.data) + ((g * N + left) * C + c) * w.taps;
        copy_matrix(sums, 1, pitch, columns, channels * w.taps, target, C * w.taps);
    });
    const Index size = out.size();
    parallel_runs(size, 0.2 * (runs - 1) * size, [&](Index begin, Index end) {
        for (Index run = 0; run + 1 < runs; run++)
            for (Index at = begin; at < end; at++) out.data[at] += later[run * size + at];
    });
}
