// Integers x integers. K is cut into blocks whose sums fit 32 bits: the caller's, which have scales, or else even ones.
//
// b is laid out beforehand in strips of signed bytes, where each block starts with its rows' sums. a is unfolded a
// piece at a time into the cache, minus a shift that suits the instructions, which those sums make good.
// The family's Multiplier does the arithmetic, on tiles of CODE_ROWS rows of a by CODE_STRIPS strips of b:
//   Multiplier(a's span, b's greatest magnitude).shift
//   prepare(a, words)                     may rework the packed piece of a, which has room for PLANES times its size
//   add<is_wide()>(a, b, quads, sums)     adds the products to sums[row][vector]

constexpr Index TILE_WIDTH = CODE_STRIPS * STRIP_ROWS;

// How the quads of one block lie in a's rows: in `count` runs of `quads`, which start `jump` words apart.
struct Runs {
    Index quads, count = 1, jump = 0;
};

// The sums of R rows of a by S strips of b over one block. b points at the block's own sums.
template <int R, int S, class Use>
ALWAYS_INLINE void multiply_tile(const Multiplier& multiplier, RowQuads a, StripQuads b, Runs runs, const Use& use) {
    constexpr int V = S * STRIP_ROWS / LANES;
    specialized(multiplier.is_wide(), [&](auto wide) INLINED {
        Ints sums[R][V];
        UNROLL for (int v = 0; v < V; v++) {
            const Ints start = Ints(b.vector(v)) * multiplier.shift;
            UNROLL for (int r = 0; r < R; r++) sums[r][v] = start;
        }
        for (Index i = 0; i < runs.count; i++)
            multiplier.add<wide>(a.moved(i * runs.jump), b.moved(STRIP_ROWS + i * runs.quads * b.step), runs.quads, sums);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) use(r, v * LANES, sums[r][v]);
    });
}

// Call body(R, S, first row) on the tile shapes that cover these rows and columns.
template <class Body>
ALWAYS_INLINE void cover_tile(Index rows, Index columns, const Body& body) {
    specialized(CODE_STRIPS > 1 && columns > STRIP_ROWS, [&](auto wide) INLINED {
        const std::integral_constant<int, wide ? CODE_STRIPS : 1> strips;
        if (3 * rows > CODE_ROWS) return body(std::integral_constant<int, CODE_ROWS>{}, strips, 0);
        for (Index r = 0; r < rows; r++) body(std::integral_constant<int, 1>{}, strips, r);
    });
}

using TileSums = std::int32_t[CODE_ROWS][TILE_WIDTH];

__attribute__((noinline)) inline void sum_tile(const Multiplier& multiplier, RowQuads a, StripQuads b, Runs runs, Index rows,
                                               Index columns, TileSums& out) {
    cover_tile(rows, columns, [&](auto R, auto S, Index top) INLINED {
        multiply_tile<R, S>(multiplier, a.moved(0, top), b, runs,
                            [&](int r, int c, Ints sums) INLINED { store(out[top + r] + c, sums); });
    });
}

// One call of dot_codes, checked. The float inputs have their full shapes, with strides of 0 where they broadcast.
struct CodeProduct {
    CodesIn<5> a;
    Window window;
    bool transposed;
    int fill;
    CodeSpan a_span;
    WordsIn<3> b;
    CodeSpan b_span;
    CodeBlocks blocks;
    double a_zero;
    MaybeIn<2> b_zero;
    MaybeIn<3> a_blocks, b_blocks;
    In<2> a_factor, b_factor;
    MaybeIn<2> bias;
    Out<3> out;
    int wrap;  // the bits to which the sums wrap, or 0

    bool shifts_b() const { return b_zero || b_span.signing_shift(); }
    // Whether a tile's 32-bit sums are the whole result.
    bool is_plain() const { return blocks.count == 1 && !a_blocks && !a_zero && !shifts_b(); }
};

constexpr Index MOST_TASK_ROWS = 192;

// Some rows and columns of one matrix of the result.
class CodeTask {
public:
    CodeTask(const CodeProduct& product, Index g, Span rows, Span columns)
        : p(product), g(g), top(rows.begin), height(rows.end - top), left(columns.begin), width(columns.end - left),
          pitch(round_up(width, TILE_WIDTH) + 16), multiplier(p.a_span, p.b_span.signed_peak()) {
        const Index padded = round_up(height, STRIP_ROWS), piece = padded * row_words(p.blocks.piece_quads()) + 16 * p.window.v.ksize + 16;
        const Index scales = p.a_blocks ? p.blocks.piece_blocks() * (padded + TILE_WIDTH) : 0;
        const Index words = 2 * pitch + scales + Multiplier::PLANES * piece, kept = p.is_plain() ? 0 : (padded + CODE_ROWS) * pitch;
        factors = static_cast<float*>(scratch(words * sizeof(Word) + kept * sizeof(double)));
        biases = factors + pitch, row_scales = biases + pitch, packed = reinterpret_cast<Word*>(row_scales + scales);
        totals = reinterpret_cast<double*>(factors + words);
        if (!p.a_blocks) std::memset(totals, 0, kept * sizeof(double));
        for (Index c = 0; c < pitch; c++) {
            factors[c] = c < width ? *p.b_factor.at(g, left + c) : 0;
            biases[c] = c < width && p.bias ? *p.bias.at(g, left + c) : -0.0f;  // which changes no sum
        }
    }

    void run() {
        if (p.a_blocks) return run_scaled();
        for (Index first = 0, end; first < p.blocks.count; first = end) {
            end = p.blocks.end_of_piece(first);
            const RowQuads a = pack(first, end);
            if (!p.is_plain()) add_margins(a, first);
            const Index run = cached_columns(first, end);
            for (Index begin = 0; begin < width; begin += run)
                for (Index r = 0; r < height; r += CODE_ROWS)
                    for (Index c = begin; c < std::min(width, begin + run); c += TILE_WIDTH) add_block(a.moved(0, r), r, c, first);
        }
        for (Index r = 0; r < height && !p.is_plain(); r++) finish_totals(r);
    }

private:
    const CodeProduct& p;
    const Index g, top, height, left, width, pitch;
    Multiplier multiplier;
    float *factors, *biases;
    float* row_scales;  // of a's blocks in this piece, as [tile][block][row]
    Word* packed;
    // The sums so far, `pitch` to a row: floats under block scales, else doubles, in which they are exact. Those have a
    // last column for the sums of a's rows, and a last row for b's.
    double* totals;
    Index offsets[MOST_TASK_ROWS + CODE_ROWS];  // of a's packed rows
    Runs shared = {0};                          // if those share their pixels

    // Room for the litter of CodeLines::copy, and no multiple of a page, which would crowd a few cache sets.
    static Index row_words(Index quads) { return (round_up(quads + 1, 16) + 16) | 16; }

    RowQuads pack(Index first, Index end) {
        const CodesIn<4> images = {p.a.at(g), {p.a.shape[1], p.a.shape[2], p.a.shape[3], p.a.shape[4]},
                                   {p.a.stride[1], p.a.stride[2], p.a.stride[3], p.a.stride[4]}};
        const CodeLines lines(images, p.window, multiplier.shift, p.fill);
        const Index quads = p.blocks.quad(end) - p.blocks.quad(first), words = row_words(quads);
        const Span rows = {top, top + height};
        Index used = (p.transposed ? round_up(height, STRIP_ROWS) : height) * words;
        if (quads && !p.transposed && !p.a_blocks && p.blocks.count == 1 && lines.can_share()) {
            const Index count = p.window.v.ksize;
            shared = {quads / count, count, height * (quads / count) + 16}, used = count * shared.jump;
            lines.copy_shared(rows, packed, shared.jump, offsets);
        } else {
            for (Index r = 0; r < height; r++) offsets[r] = p.transposed ? r / STRIP_ROWS * STRIP_ROWS * words + r % STRIP_ROWS : r * words;
            // Blocks are copied together until one ends within a quad.
            for (Index begin = first, j = first + 1; j <= end; j++) {
                const Span part = {p.blocks.edge(begin), p.blocks.edge(j)};
                if (part.begin == part.end || (j < end && (part.end - part.begin) % 4 == 0)) continue;
                const Index at = p.blocks.quad(begin) - p.blocks.quad(first);
                if (p.transposed) lines.interleave(part, rows, packed + at * STRIP_ROWS, STRIP_ROWS * words);
                else lines.copy(rows, part, reinterpret_cast<std::uint8_t*>(packed + at), words * sizeof(Word));
                begin = j;
            }
        }
        std::fill_n(offsets + height, CODE_ROWS, 0);  // for the rest of the last tile, whose sums are dropped
        multiplier.prepare(packed, round_up(used, LANES));
        return {packed, p.transposed ? STRIP_ROWS : 1, offsets};
    }

    // So many columns of b stay in the second-level cache while all the rows pass.
    Index cached_columns(Index first, Index end) const {
        return round_up(49152 / (p.blocks.line(end) - p.blocks.line(first)) + 1, TILE_WIDTH);
    }

    Runs runs_of(Index block) const { return shared.quads ? shared : Runs{p.blocks.quads(block)}; }

    StripQuads column_of_b(Index c, Index block) const {
        return {p.b.at(g, (left + c) / STRIP_ROWS, p.blocks.line(block) * STRIP_ROWS), STRIP_ROWS, p.b.shape[2]};
    }

    // Where the finished sums of one row go.
    struct Row {
        float factor, *out;
        const float *factors, *biases;
        Index width;

        ALWAYS_INLINE void write(Index c, Floats sums, bool vast = false) const {
            vast |= __builtin_expect(std::abs(factor) >= VAST, 0);
            sums = vast ? times_both(sums, factor, load(factors + c)) : sums * factor * load(factors + c);
            store_first(out + c, sums + load(biases + c), width - c);
        }
    };

    ALWAYS_INLINE Row output(Index r) const {
        return {*p.a_factor.at(g, top + r), p.out.at(g, top + r, left), factors, biases, width};
    }

    void add_block(RowQuads a, Index first_row, Index c, Index block) {
        const Index rows = std::min<Index>(CODE_ROWS, height - first_row), columns = std::min(TILE_WIDTH, width - c);
        alignas(64) TileSums sums;
        sum_tile(multiplier, a, column_of_b(c, block), runs_of(block), rows, columns, sums);
        if (p.is_plain()) {
            for (Index r = 0; p.wrap && r < rows; r++)
                for (Index i = 0; i < columns; i += LANES)
                    store(sums[r] + i, Ints(load<Words>(sums[r] + i) << (32 - p.wrap)) >> (32 - p.wrap));
            for (Index r = 0; r < rows; r++) {
                const Row row = output(first_row + r);
                UNROLL for (Index i = 0; i < TILE_WIDTH; i += LANES)
                    if (i < columns) row.write(c + i, __builtin_convertvector(load<Ints>(sums[r] + i), Floats));
            }
            return;
        }
        for (Index r = 0; r < rows; r++)
            for (Index i = 0; i < columns; i += STRIP_ROWS) {
                double* total = totals + (first_row + r) * pitch + c + i;
                for (Index k = 0; k < STRIP_ROWS; k++) total[k] += sums[r][i + k];
            }
    }

    void run_scaled() {
        for (Index r = 0; !p.blocks.count && r < height; r++)
            for (Index c = 0; c < width; c += LANES) output(r).write(c, Floats{});
        for (Index first = 0, end; first < p.blocks.count; first = end) {
            end = p.blocks.end_of_piece(first);
            const RowQuads a = pack(first, end);
            const Index count = end - first, run = cached_columns(first, end), whole = width / TILE_WIDTH * TILE_WIDTH;
            const Index *starts = p.blocks.first_quads(), hop = p.b_blocks.stride[1];
            const float* of_b = p.b_blocks.at(g, first, left);
            // The scales of a last, narrower tile are padded.
            float* const of_last = row_scales + count * round_up(height, BLOCK_ROWS);
            for (Index j = 0; whole < width && j < count; j++)
                for (Index c = 0; c < TILE_WIDTH; c += LANES)
                    store(of_last + j * TILE_WIDTH + c, load_first(of_b + j * hop + whole + c, width - whole - c));
            Words odd = {};
            for (Index j = 0; 3 * height > BLOCK_ROWS && j < count; j++)
                for (Index c = 0; c < width; c += LANES) odd |= inexact(load_first<Words>(of_b + j * hop + c, width - c));
            Scales kinds[(MOST_TASK_ROWS + CODE_ROWS) / BLOCK_ROWS + 1];
            for (Index r = 0; r < height; r += BLOCK_ROWS)
                kinds[r / BLOCK_ROWS] = pack_tile_scales(p.a_blocks.at(g, top + r, first), p.a_blocks.stride[1], p.a_blocks.stride[2],
                                                         height - r, count, !lane_bits(odd != 0), row_scales + r * count);
            for (Index begin = 0; begin < width; begin += run)
                for (Index r = 0; r < height; r += BLOCK_ROWS)
                    for (Index c = begin; c < std::min(width, begin + run); c += TILE_WIDTH)
                        add_blocks({a.moved(0, r), column_of_b(c, first), starts + first, starts + end, row_scales + r * count,
                                    c < whole ? of_b + c : of_last, c < whole ? hop : TILE_WIDTH},
                                   kinds[r / BLOCK_ROWS], r, c, first == 0, end == p.blocks.count);
        }
    }

    // Between pieces, each tile's totals lie together.
    ALWAYS_INLINE void add_blocks(const ScaledBlocks& blocks, Scales kind, Index row, Index c, bool starts, bool ends) const {
        const Index rows = std::min<Index>(BLOCK_ROWS, height - row), columns = std::min(TILE_WIDTH, width - c);
        TileTotals& sums = *reinterpret_cast<TileTotals*>(reinterpret_cast<float*>(totals) + (starts && ends ? 0 : row * pitch + c * BLOCK_ROWS));
        if (starts) UNROLL for (Index i = 0; i < BLOCK_ROWS * TILE_WIDTH; i += LANES) store(sums[i / TILE_WIDTH] + i % TILE_WIDTH, Floats{});
        add_scaled_tile(multiplier, blocks, kind, rows, columns, sums);
        for (Index r = 0; ends && r < rows; r++) {
            const Row to = output(row + r);
            UNROLL for (Index i = 0; i < TILE_WIDTH; i += LANES)
                if (i < columns) to.write(c + i, load(sums[r] + i), std::abs(to.factor) > 1);
        }
    }

    // Add up the codes of each row of a and of b, by which the other's zero is multiplied.
    void add_margins(RowQuads a, Index block) {
        double* of_b = totals + round_up(height, STRIP_ROWS) * pitch;
        for (Index c = 0; p.a_zero && c < width; c++) of_b[c] += std::int32_t(column_of_b(c, block).at[c % STRIP_ROWS]);
        alignas(64) Word ones[2 * STRIP_ROWS] = {};  // a strip that never moves on, with sums of 0
        std::fill_n(ones + STRIP_ROWS, STRIP_ROWS, 0x01010101);
        const Index length = p.blocks.edge(block + 1) - p.blocks.edge(block);
        for (Index first = 0; p.shifts_b() && first < height; first += CODE_ROWS) {
            const Index rows = std::min<Index>(CODE_ROWS, height - first);
            alignas(64) TileSums sums;
            sum_tile(multiplier, a.moved(0, first), {ones, 0, 0}, runs_of(block), rows, 1, sums);
            for (Index r = 0; r < rows; r++) totals[(first + r + 1) * pitch - 1] += sums[r][0] + length * (multiplier.shift - p.a_zero);
        }
    }

    void finish_totals(Index r) const {
        double *sums = totals + r * pitch, *of_b = totals + round_up(height, STRIP_ROWS) * pitch;
        const double of_a = sums[pitch - 1], a_zero = p.a_zero, b_shift = p.b_span.signing_shift();
        const double period = double(Index(1) << p.wrap);
        for (Index c = 0; p.b_zero && c < width; c++) sums[c] -= *p.b_zero.at(g, left + c) * of_a;
        const Row row = output(r);
        for (Index c = 0; c < width; c += LANES) {
            float rounded[LANES];
            for (Index i = c; i < c + LANES; i++) sums[i] = sums[i] - a_zero * of_b[i] + b_shift * of_a + 0.0;
            for (Index i = c; period > 1 && i < c + LANES; i++) sums[i] -= period * __builtin_floor(sums[i] * (1 / period) + 0.5);
            for (Index i = 0; i < LANES; i++) rounded[i] = float(sums[c + i]);
            row.write(c, load(rounded));
        }
    }
};

inline void dot_codes(CodesIn<5> a, Axes axes, bool transposed, int fill, SpanFields a_span, WordsIn<3> b,
                      SpanFields b_span, MaybeIn<1> a_zero, MaybeIn<2> b_zero, int wrap, Edges edges, MaybeIn<3> a_blocks,
                      MaybeIn<3> b_blocks, In<2> a_factor, In<2> b_factor, MaybeIn<2> bias, Out<3> out) {
    const Window w(axes);
    const Index G = a.shape[0], windows = a.shape[1] * w.count, length = w.taps * a.shape[4];
    const Index M = transposed ? length : windows, K = transposed ? windows : length, N = out.shape[2];
    const CodeBlocks blocks(K, edges);
    expect("a", a, {G, a.shape[1], w.v.size, w.h.size, a.shape[4]}, ROWS);
    expect("b", b, {G, ceil_div(N, STRIP_ROWS), blocks.lines * STRIP_ROWS});
    expect("a_zero", a_zero, {1});
    expect("out", out, {G, M, N}, ROWS);
    const double zero = a_zero ? *a_zero.data : 0;
    require(std::abs(zero) <= 255 && std::abs(double(fill)) <= 255, "a_zero and fill must be within 255 of 0");
    const CodeProduct p = {a, w, transposed, int(zero) + fill, CodeSpan(a_span), b, CodeSpan(b_span), blocks, zero,
                           broadcast("b_zero", b_zero, {G, N}), broadcast("a_blocks", a_blocks, {G, M, blocks.count}),
                           broadcast("b_blocks", b_blocks, {G, blocks.count, N}), broadcast("a_factor", a_factor, {G, M}),
                           broadcast("b_factor", b_factor, {G, N}), broadcast("bias", bias, {G, N}), out, wrap};
    require(0 <= wrap && wrap <= (edges ? 0 : 32), "wrap must be from 0 to 32, and 0 with edges");
    expect("b_blocks", p.b_blocks, p.b_blocks.shape, ROWS);
    require(edges.given == a_blocks.given && edges.given == b_blocks.given, "edges, a_blocks and b_blocks must come together");
    require(!edges || !(a_zero || p.shifts_b()), "with edges, there must be no zeros, and b's codes must be below 128");
    if (out.size() == 0) return;

    const double cycles = double(G) * (M + 4) * round_up(N, STRIP_ROWS) * (K + 32) / (6.0 * LANES);
    // Unfolding across windows pays for long pieces of each. Totals, where there are any, must stay in the cache.
    const Index most_rows = transposed || w.taps > 1 ? MOST_TASK_ROWS : 96, most_columns = p.is_plain() ? 4096 : transposed ? 256 : 1024;
    const Index fewest = ceil_div(M, most_rows), even = fewest > 1 ? round_up(fewest, threads_for(cycles)) : 1;
    const Index height = round_up(ceil_div(M, even), transposed ? STRIP_ROWS : edges ? BLOCK_ROWS : CODE_ROWS), down = ceil_div(M, height);
    const Index least = ceil_div(N, most_columns), parts = least * parts_for(G * down * least, N / TILE_WIDTH, cycles);
    const Index width = round_up(ceil_div(N, parts), TILE_WIDTH), across = ceil_div(N, width);
    parallel_runs(G * down * across, cycles, [&](Index begin, Index end) {
        for (Index task = begin; task < end; task++) {
            const Index top = task % down * height, left = task / down % across * width;
            CodeTask(p, task / (down * across), {top, std::min(M, top + height)}, {left, std::min(N, left + width)}).run();
        }
    });
}
