// The weight gradient of an integer convolution with few outputs, for which dot_codes.h would spend as long on unfolding
// as on multiplying. Here a quad is one pixel of four images, so each code is moved once, and a tap is only an offset.

// Write `count` quads from as many codes of each of four images, minus `shift`.
ALWAYS_INLINE void interleave_images(const std::uint8_t* const (&from)[4], Index at, Index count, int shift, Word* to) {
    Index i = 0;
    for (; i + LANES <= count; i += LANES) {
        Words quads = {};
        UNROLL for (int j = 0; j < 4; j++) quads |= widened(from[j] + at + i) << 8 * j;
        store(to + i, Bytes(quads) - std::uint8_t(shift));
    }
    for (auto* bytes = reinterpret_cast<std::uint8_t*>(to); i < count; i++)
        UNROLL for (int j = 0; j < 4; j++) bytes[4 * i + j] = from[j][at + i] - shift;
}

inline void convolve_code_sums(CodesIn<4> x, SpanFields x_span, CodesIn<4> g, SpanFields g_span, Axes axes, float x_factor,
                               float g_factor, Out<3> out) {
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3], O = g.shape[3], M = w.taps * C, pitch = round_up(O, TILE_WIDTH);
    expect("x", x, {B, w.v.size, w.h.size, C});
    expect("g", g, {B, w.v.count, w.h.count, O});
    expect("out", out, {O, w.taps, C});
    const CodeSpan of_x(x_span), of_g(g_span);
    require(!of_g.signing_shift(), "the codes of g must be below 128");
    require(w.h.count <= 4096, "there must be at most 4096 windows in a row");
    // A task is a band of rows of four images, whose sums fit 32 bits.
    const Index band = std::clamp<Index>(512 / w.h.count, 1, w.v.count), bands = ceil_div(w.v.count, band);
    const auto reach = [](const Axis& a, Index count) { return (count - 1.0) * a.stride + (a.ksize - 1.0) * a.dilate + 1; };
    require(reach(w.v, band) * reach(w.h, w.h.count) * C < 0x1p28, "a band of windows must reach fewer than 2^28 codes");
    const Index width = Index(reach(w.h, w.h.count)), line = width * C;
    std::vector<Index> offsets(M + CODE_ROWS);
    for (Index m = 0; m < M; m++) offsets[m] = m / C / w.h.ksize * w.v.dilate * line + m / C % w.h.ksize * w.h.dilate * C + m % C;

    std::vector<std::int64_t> totals((M + 1) * pitch);  // the last row has the sums of g alone
    std::mutex adding;
    parallel_runs(ceil_div(B, 4) * bands, double(g.size()) * M / (4 * LANES), [&](Index begin, Index end) {
        std::vector<std::int64_t> own(totals.size());
        for (Index task = begin; task < end; task++) {
            const Index image = task / bands * 4, top = task % bands * band, rows = std::min(band, w.v.count - top);
            const Index lines = Index(reach(w.v, rows)), size = round_up(lines * line, LANES), pixels = rows * w.h.count;
            const Index b_size = round_up(pixels * O + pitch, LANES);
            Word* const a = static_cast<Word*>(scratch(Multiplier::PLANES * (size + b_size) * sizeof(Word)));
            Word* const b = a + Multiplier::PLANES * size;
            Multiplier multiplier(of_x, of_g.signed_peak());
            const std::uint8_t *xs[4], *gs[4];  // the last image stands in for any that lack, and its g is cleared
            for (int j = 0; j < 4; j++) xs[j] = x.at(std::min(image + j, B - 1)), gs[j] = g.at(std::min(image + j, B - 1));
            std::memset(a, -multiplier.shift, size * sizeof(Word));
            const Span inside = within(-w.h.pad, 1, width, w.h.size);
            for (Index r = 0; r < lines && inside.begin < inside.end; r++)
                if (const Index y = top * w.v.stride - w.v.pad + r; 0 <= y && y < w.v.size)
                    interleave_images(xs, (y * w.h.size + inside.begin - w.h.pad) * C, (inside.end - inside.begin) * C,
                                      multiplier.shift, a + r * line + inside.begin * C);
            multiplier.prepare(a, size);
            interleave_images(gs, top * w.h.count * O, pixels * O, 0, b);
            std::fill(b + pixels * O, b + b_size, 0);
            for (Index i = 0; B - image < 4 && i < pixels * O; i++) b[i] &= (Word(1) << 8 * (B - image)) - 1;
            for (Index o = 0; o < O; o += LANES) {
                Ints sums = {};
                for (Index p = 0; p < pixels; p++) sums += neighbour_sums(even_bytes(load<Words>(b + p * O + o)) + odd_bytes(load<Words>(b + p * O + o)));
                for (int i = 0; i < LANES; i++) own[M * pitch + o + i] += sums[i] * std::int64_t(multiplier.shift);
            }
            if (multiplier.is_wide()) Multiplier::widen(b, b_size, b);
            const bool joined = w.v.stride * line == w.h.count * w.h.stride * C;  // each row of windows runs on into the next
            const Runs runs = joined ? Runs{pixels} : Runs{w.h.count, rows, w.v.stride * line};
            for (Index m = 0; m < M; m += CODE_ROWS)
                for (Index o = 0; o < O; o += TILE_WIDTH) {
                    alignas(64) TileSums sums;
                    const Index count = std::min<Index>(CODE_ROWS, M - m), columns = std::min(TILE_WIDTH, O - o);
                    sum_tile<false>(multiplier, {a, w.h.stride * C, offsets.data() + m}, {b + o, O, STRIP_ROWS, b_size}, runs, count, columns, sums);
                    for (Index r = 0; r < count; r++)
                        for (Index i = 0; i < columns; i++) own[(m + r) * pitch + o + i] += sums[r][i];
                }
        }
        const std::lock_guard guard(adding);
        for (std::size_t i = 0; i < own.size(); i++) totals[i] += own[i];
    });
    for (Index o = 0; o < O; o++)
        for (Index m = 0; m < M; m++)
            out.data[o * M + m] = times_both(float(totals[m * pitch + o] + totals[M * pitch + o]), x_factor, g_factor);
}
