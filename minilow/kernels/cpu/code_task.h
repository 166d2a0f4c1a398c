// What the kinds of task in dot_codes.h share: a piece of a, packed in the cache, and the way to the result.

constexpr Index TILE_WIDTH = CODE_STRIPS * STRIP_ROWS, MOST_TASK_ROWS = 192;
#ifdef MATRIX_UNIT
constexpr Index ROW_UNIT = 32;  // of a task's height
constexpr bool READS_IN_PLACE = false;  // since it reads beyond the last row
#else
constexpr Index ROW_UNIT = CODE_ROWS;
constexpr bool READS_IN_PLACE = Multiplier::PLANES == 1;
#endif
using TileSums = std::int32_t[CODE_ROWS][TILE_WIDTH];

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

    bool shares_pixels() const {
        return !transposed && !a_blocks && blocks.count == 1 && CodeLines::can_share(window, a.shape[4]);
    }
    // Whether the rows of a lie one after the other in memory, as whole quads.
    bool is_dense_matrix() const {
        const Index K = a.shape[4], line = a.shape[3] * K;
        const bool dense = (a.shape[3] == 1 || a.stride[3] == K) && (a.shape[2] == 1 || a.stride[2] == line) &&
                           (a.shape[1] == 1 || a.stride[1] == a.shape[2] * line);
        return dense && window.is_pointwise() && !transposed && !a_blocks && blocks.count == 1 && K % 4 == 0;
    }
    bool is_unscaled() const {
        const auto is_one = [](const In<2>& factor) { return !factor.stride[0] && !factor.stride[1] && *factor.data == 1; };
        return is_one(a_factor) && is_one(b_factor) && !bias;
    }
    bool shifts_b() const { return b_zero || b_span.signing_shift(); }
    // Whether a tile's 32-bit sums are the whole result.
    bool is_plain() const { return blocks.count == 1 && !a_blocks && a_zero == int(a_zero) && !shifts_b(); }
};

// How the quads of one block lie in a's rows: in `count` runs of `quads`, which start `jump` words apart.
struct Runs {
    Index quads, count = 1, jump = 0;
};

// (sums * a) * b, but with b first where the other order overflows on the way. Below VAST, a never does that.
constexpr float VAST = 0x1p64f;
template <class F>
ALWAYS_INLINE F times_both(F sums, float a, F b) {
    const F first = sums * a;
    return ((first == INFINITY) | (first == -INFINITY)) ? sums * b * a : first * b;
}

// Where the finished sums of one row go.
struct ResultRow {
    float factor, *out;
    const float *factors, *biases;
    Index width;

    ALWAYS_INLINE void write(Index c, Floats sums, bool vast = false) const {
        vast |= __builtin_expect(std::abs(factor) >= VAST, 0);
        sums = vast ? times_both(sums, factor, load(factors + c)) : sums * factor * load(factors + c);
        store_first(out + c, sums + load(biases + c), width - c);
    }
};

// Some rows and columns of one matrix of the result.
class CodeTask {
protected:
    const CodeProduct& p;
    const Index g, top, height, left, width;
    const Index padded = round_up(height, STRIP_ROWS), pitch = round_up(width, TILE_WIDTH) + 16;
    Multiplier multiplier{p.a_span, p.b_span.signed_peak()};
    const CodeLines lines{p.a.slice(g), p.window, multiplier.shift, p.fill};
    const bool shares = p.shares_pixels();
    Index used = 0;  // words of the packed piece

    CodeTask(const CodeProduct& product, Index g, Span rows, Span columns)
        : p(product), g(g), top(rows.begin), height(rows.end - top), left(columns.begin), width(columns.end - left) {
        if (p.is_plain()) multiplier.shift -= int(p.a_zero);  // so b's sums make good the zero point too
    }

    // Take the scratch memory, and return `count` elements of it that are the subclass's own.
    template <class T>
    T* start(Index count) {
        const Index piece =
            shares ? round_up(lines.shared_size(height), 16) + 16 : round_up(padded * row_words(p.blocks.piece_quads()), 16);
        const Index words = 2 * pitch + Multiplier::PLANES * piece + room_after_piece();
        factors = static_cast<float*>(scratch(words * sizeof(Word) + count * sizeof(T)));
        biases = factors + pitch, packed = reinterpret_cast<Word*>(biases + pitch);
        std::fill_n(factors, pitch, *p.b_factor.at(g, left));
        std::fill_n(biases, pitch, -0.0f);  // which changes no sum
        for (Index c = 0; p.b_factor.stride[1] && c < width; c++) factors[c] = *p.b_factor.at(g, left + c);
        for (Index c = 0; p.bias && c < width; c++) biases[c] = *p.bias.at(g, left + c);
        return reinterpret_cast<T*>(factors + words);
    }

    // Pack the blocks from `first` to `end` of a's rows.
    RowQuads pack(Index first, Index end) {
        const Index words = row_words(p.blocks.quad(end) - p.blocks.quad(first));
        const Span rows = {top, top + height};
        if (shares) {
            used = lines.copy_shared(rows, packed, offsets);
        } else if (p.is_dense_matrix()) {
            const Index quads = p.blocks.quads(0);
            used = height * quads;
            for (Index r = 0; r < height; r++) offsets[r] = r * quads;
            const std::uint8_t* const codes = p.a.at(g) + top * 4 * quads;
            if (READS_IN_PLACE && !lines.copier.shift && std::uintptr_t(codes) % sizeof(Word) == 0) {
                std::fill_n(offsets + height, CODE_ROWS, 0);
                return {reinterpret_cast<const Word*>(codes), 1, offsets};
            }
            lines.copier.copy(reinterpret_cast<std::uint8_t*>(packed), codes, 4 * used);
        } else {
            used = (p.transposed ? padded : height) * words;
            for (Index r = 0; r < height; r++)
                offsets[r] = p.transposed ? (r - r % STRIP_ROWS) * words + r % STRIP_ROWS : r * words;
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

    // From one packed row to the next, within a line of pixels.
    Index row_stride(Index block) const {
        if (shares) return p.window.h.stride * p.a.shape[4] / 4;
        return p.is_dense_matrix() ? p.blocks.quads(block) : row_words(p.blocks.quads(block));
    }

    Runs runs_of(Index block) const {
        const Index quads = p.blocks.quads(block), count = p.window.v.ksize;
        return shares ? Runs{quads / count, count, lines.shared_pitch(height)} : Runs{quads};
    }

    // How many of b's columns stay in the second-level cache while all the rows pass.
    Index column_run(Index first, Index end) const {
        const Index lines = p.blocks.line(end) - p.blocks.line(first);
        return round_up((multiplier.is_wide() ? 16384 : 32768) / lines + 1, TILE_WIDTH);
    }

    template <class Body>
    ALWAYS_INLINE void each_column_run(Index run, const Body& body) const {
        for (Index begin = 0; begin < width; begin += run) body(Span{begin, std::min(width, begin + run)});
    }

    // Call body(row) on tiles of so many rows that cover `part`. Meanwhile the next run of columns arrives.
    template <class Body>
    ALWAYS_INLINE void each_row_tile(Span part, Index rows, Span columns, Index first, Index end, const Body& body) const {
        const Index lines = p.blocks.line(end) - p.blocks.line(first);
        const Index tiles = (part.end - part.begin) / rows, share = tiles >= 4 ? ceil_div(lines, tiles) : 0;
        const Index next_end = std::min(width, 2 * columns.end - columns.begin);
        for (Index r = part.begin, line = 0; r < part.end; r += rows, line += share) {
            for (Index c = columns.end; c < next_end; c += STRIP_ROWS) {
                const Word* strip = column_of_b(c, first).at;
                for (Index i = line; i < std::min(lines, line + share); i++)
                    __builtin_prefetch(strip + i * STRIP_ROWS, 0, 2);
            }
            body(r);
        }
    }

    // Call body(row, column) on all the tiles, in that order.
    template <class Body>
    ALWAYS_INLINE void each_tile(Index rows, Index first, Index end, const Body& body) const {
        each_column_run(column_run(first, end), [&](Span columns) INLINED {
            each_row_tile({0, height}, rows, columns, first, end, [&](Index r) INLINED {
                for (Index c = columns.begin; c < columns.end; c += TILE_WIDTH) body(r, c);
            });
        });
    }

    StripQuads column_of_b(Index c, Index block) const {
        return {p.b.at(g, (left + c) / STRIP_ROWS, p.blocks.line(block) * STRIP_ROWS), STRIP_ROWS, p.b.shape[2]};
    }

    ALWAYS_INLINE ResultRow output(Index r) const {
        return {*p.a_factor.at(g, top + r), p.out.at(g, top + r, left), factors, biases, width};
    }

    // Let a tile's lines of the result arrive while its sums are taken.
    ALWAYS_INLINE void fetch_output(Index row, Index rows, Index c) const {
        for (Index r = row; r < row + rows; r++)
            UNROLL for (Index i = 0; i < TILE_WIDTH; i += 16) prefetch(p.out.at(g, top + r, left + c), i);
    }

    // Finish a tile whose 32-bit sums are the whole of them. What is read goes to locals, which no store can alias.
    __attribute__((noinline)) void write_sums(const TileSums& sums, Index row, Index rows, Index c) const {
        constexpr int V = TILE_WIDTH / LANES;
        const Index columns = width - c, down = p.out.stride[1], next = p.a_factor.stride[1];
        const float* of_a = p.a_factor.at(g, top + row);
        float* out = p.out.at(g, top + row, left + c);
        const int spare = -p.wrap & 31;
        Floats of_b[V], bias[V];
        UNROLL for (int v = 0; v < V; v++) of_b[v] = load(factors + c + v * LANES), bias[v] = load(biases + c + v * LANES);
        for (Index r = 0; r < rows; r++, of_a += next, out += down) {
            const float factor = *of_a;
            const bool usual = __builtin_expect(!spare && !(std::abs(factor) >= VAST), 1);
            UNROLL for (int v = 0; v < V; v++) {
                if (v * LANES >= columns) break;
                const Ints sum = load<Ints>(sums[r] + v * LANES);
                const Floats y = usual ? __builtin_convertvector(sum, Floats) * factor * of_b[v]
                                       : times_both(__builtin_convertvector(Ints(Words(sum) << spare) >> spare, Floats), factor, of_b[v]);
                store_first(out + v * LANES, y + bias[v], columns - v * LANES);
            }
        }
    }

private:
    float *factors, *biases;
    Word* packed;
    Index offsets[MOST_TASK_ROWS + CODE_ROWS];  // of a's packed rows

    // Room for the litter of CodeLines::copy, and no multiple of a page, which would crowd a few cache sets.
#ifdef MATRIX_UNIT  // which wants whole cache lines, and reads 16 rows at a time
    static Index row_words(Index quads) { return (round_up(quads, 16) + 16) | 16; }
    Index room_after_piece() const { return shares ? 16 * row_stride(0) : 0; }
#else
    static Index row_words(Index quads) { return (quads + LANES) | 1; }
    Index room_after_piece() const { return 0; }
#endif
};
