// A binary convolution for layers that are too narrow to fill the panels of dot_bits.h. Nothing is unfolded: the lanes
// are outputs, and each counts the bits in which its weights differ from a window's pixels.
//
// The family's Tally does the counting, on units of Tally::BITS channels:
//   unit(word, k)         unit k of a pixel, from the word that holds it, spread over a word
//   add(v), total()       add the set bits of such units in each lane, at most Tally::MOST times, and read the counts

inline void convolve_bits(WordsIn<4> x, bool is_signed, int lacking, WordsIn<3> weights, Index depth, Axes axes,
                          In<1> x_factor, In<1> w_factor, MaybeIn<1> bias, Out<4> out) {
    constexpr int TILE = 8, RUN = 128, PER_WORD = 32 / Tally::BITS;
    const Window w(axes);
    const Index B = x.shape[0], O = weights.shape[0], W = word_count(depth), units = ceil_div(depth, Tally::BITS);
    require(depth > 0 && double(depth) * w.taps < 0x1p24, "a window must have from 1 to 2^24 elements");
    require(std::abs(double(lacking)) <= 2, "lacking must be from -2 to 2");
    expect("x", x, {B, w.v.size, w.h.size, W});
    expect("weights", weights, {O, w.taps, W});
    x_factor = broadcast("x_factor", x_factor, {B});
    expect("w_factor", w_factor, {O});
    expect("bias", bias, {O});
    expect("out", out, {B, w.v.count, w.h.count, O});
    const double reach = (std::min<Index>(round_up(w.h.count, TILE), RUN) - 1.0) * w.h.stride + (w.h.ksize - 1.0) * w.h.dilate + 1;
    require(reach * w.v.ksize * units < 0x1p26, "a run of windows must reach fewer than 2^26 words");
    const Index width = Index(reach), line = width * units, terms = w.taps * units, pitch = round_up(O, LANES);

    // A sum is `start`, less one or two for each differing bit, plus the `shares` of its taps in the padding.
    std::vector<Word> columns(terms * pitch), start(pitch), shares(w.taps * pitch);
    std::vector<Index> places(terms);
    for (Index tap = 0; tap < w.taps; tap++) {
        for (Index k = 0; k < units; k++)
            places[tap * units + k] = tap / w.h.ksize * line + k * width + tap % w.h.ksize * w.h.dilate;
        for (Index o = 0; o < O; o++) {
            const Word ones = count_row(weights.at(o, tap), W);
            start[o] += is_signed ? depth : ones, shares[tap * pitch + o] = lacking * (2 * ones - depth);
            for (Index k = 0; k < units; k++)
                columns[(tap * units + k) * pitch + o] = Tally::unit(weights.at(o, tap)[k / PER_WORD], k);
        }
    }
    const Span whole = within(-w.h.pad, w.h.stride, w.h.count, w.h.size - (w.h.ksize - 1) * w.h.dilate);

    w.each_run(B, RUN, (1.5 * terms + 6) * B * w.count * pitch / LANES, [&](Index i, Index row, Index first, Index end) {
        const Axis v = w.v, h = w.h;
        Word* const pixels = static_cast<Word*>(scratch((v.ksize * line + (h.ksize + 1) * LANES) * sizeof(Word)));
        const Index left = first * h.stride - h.pad, length = width, words = W;
        // Each unit has a line of its own, so that a tile's pixels are neighbours.
        for (Index u = 0; u < v.ksize; u++) {
            const Index y = place(v, row, u);
            const Span inside = y < 0 ? Span{0, 0} : within(left, 1, width, h.size);
            Word* to = pixels + u * line;
            for (Index k = 0, size = line; k < size; k += LANES) store(to + k, Words{});
            if (inside.begin >= inside.end) continue;
            for (Index k = 0; k < units; k++)
                specialized(words == 1, [&](auto single) INLINED {
                    const Word* __restrict from = x.at(i, y, left + inside.begin, k / PER_WORD);
                    Word* __restrict own = to + k * length + inside.begin;
                    for (Index n = 0; n < inside.end - inside.begin; n++) own[n] = Tally::unit(from[single ? n : n * words], k);
                });
        }
        const float factor = *x_factor.at(i);
        Word* const at_side = pixels + v.ksize * line;  // the share of each column of taps, in the rows that remain
        for (Index o = 0; o < O; o += LANES) {
            Words base = load<Words>(start.data() + o);
            for (Index t = 0; t < h.ksize; t++) {
                Words side = {};
                for (Index u = 0; u < v.ksize; u++) {
                    const Words share = load<Words>(shares.data() + (u * h.ksize + t) * pitch + o);
                    place(v, row, u) < 0 ? base += share : side += share;
                }
                store(at_side + t * LANES, side);
            }
            const Floats factors = load_first(w_factor.data + o, O - o);
            const Floats biases = bias ? load_first(bias.data + o, O - o) : splat(-0.0f);
            const Index* const place_of = places.data();
            const Index outputs = O, count = terms, step = pitch;
            const int shift = is_signed;
            for (Index column = first; column < end; column += TILE) {
                const Word *tile = pixels + (column - first) * h.stride, *b = columns.data() + o;
                Words differing[TILE] = {};
                for (Index k = 0; k < count;) {
                    Tally tallies[TILE];
                    specialized(h.stride == 1, [&](auto dense) INLINED {
                        for (const Index stop = std::min(count, k + Tally::MOST); k < stop; k++, b += step) {
                            const Words own = load<Words>(b);
                            const Word* pixel = tile + place_of[k];
                            UNROLL for (int p = 0; p < TILE; p++) tallies[p].add(own ^ pixel[dense ? p : p * h.stride]);
                        }
                    });
                    UNROLL for (int p = 0; p < TILE; p++) differing[p] += tallies[p].total();
                }
                float* target = out.at(i, row, column, o);
                UNROLL for (int p = 0; p < TILE; p++, target += outputs) {
                    if (column + p >= end) break;
                    Words sum = base - (differing[p] << shift);
                    if (__builtin_expect(column + p < whole.begin || column + p >= whole.end, 0))
                        for (Index t = 0; t < h.ksize; t++)
                            if (place(h, column + p, t) < 0) sum += load<Words>(at_side + t * LANES);
                    prefetch(target, 32 * outputs);
                    store_first(target, __builtin_convertvector(Ints(sum), Floats) * factor * factors + biases, outputs - o);
                }
            }
        }
    });
}
