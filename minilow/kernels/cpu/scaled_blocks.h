// A task of dot_codes.h where K has blocks with scales: each block's sum is scaled and added in float32.

// A power of two, which divides the usual tiles of BFP and the usual batches.
constexpr int BLOCK_ROWS = CODE_ROWS >= 8 ? 8 : CODE_ROWS >= 4 ? 4 : 2;
using TileRow = float[TILE_WIDTH];
using TileTotals = TileRow[BLOCK_ROWS];

// a * b + c, where the product is exact.
ALWAYS_INLINE Floats add_exact(Floats a, Floats b, Floats c) {
#ifdef SLOW_FUSED
    return a * b + c;
#else
    return fused(a, b, c);
#endif
}

// Nonzero unless x is 0 or a power of two from 2^-63 to 2^48. A block's sum times two of those is exact.
ALWAYS_INLINE Words inexact(Words x) { return (x & 0x807FFFFF) | Words((x != 0) & ((x >> 23) - 64 > 111)); }

// The scales of a tile are SHARED if all its rows have the same, as in BFP, and every product with them is exact.
enum class Scales : char { ANY, SHARED, SOME_VAST };

// Copy the scales of some rows to [block][BLOCK_ROWS], and return their kind.
inline Scales pack_tile_scales(const float* from, Index down, Index across, Index rows, Index blocks, bool b_is_exact,
                               float* to) {
    Word differ = 0;
    for (Index j = 0; j < blocks; j++, from += across)
        UNROLL for (Index r = 0; r < BLOCK_ROWS; r++) {
            const float scale = from[r < rows ? r * down : 0];
            to[j * BLOCK_ROWS + r] = scale, differ |= bits_of(scale) ^ bits_of(*from);
        }
    Ints odd = {}, vast = {};
    for (Index i = 0; i < blocks * BLOCK_ROWS; i += LANES) {
        const Words scales = load_first<Words>(to + i, blocks * BLOCK_ROWS - i);
        odd |= inexact(scales) != 0, vast |= Floats(scales & 0x7FFFFFFF) >= VAST;
    }
    return b_is_exact && !differ && !lane_bits(odd) ? Scales::SHARED : lane_bits(vast) ? Scales::SOME_VAST : Scales::ANY;
}

// Some consecutive blocks of one tile.
struct ScaledBlocks {
    RowQuads a;
    StripQuads b;
    const Index *starts, *end;  // each block's first quad
    const float *of_a, *of_b;   // their scales; b's are `hop` apart, and fill the tile's width
    Index hop;
};

template <int R, int S, Scales KIND, Method METHOD>
__attribute__((noinline)) void add_scaled(const Multiplier& given, const ScaledBlocks& blocks, TileRow* totals) {
    constexpr int V = S * STRIP_ROWS / LANES;
    const Multiplier multiplier = given;
    auto [a, b, starts, end, of_a, of_b, hop] = blocks;
    Index offsets[R];
    std::copy_n(a.offsets, R, offsets);
    a.offsets = offsets, b.step = STRIP_ROWS;
    Floats kept[R][V];
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) kept[r][v] = load(totals[r] + v * LANES);
    for (; starts < end; starts++, of_a += BLOCK_ROWS, of_b += hop) {
        const Index quads = starts[1] - starts[0];
        if (quads < 1) __builtin_unreachable();
        Ints sums[R][V];
        start_sums(b, multiplier.shift, sums);
        b.next();
        multiplier.add<METHOD>(a, b, quads, sums);
        a.at += quads * a.step, b.at += quads * STRIP_ROWS;
        UNROLL for (int v = 0; v < V; v++) {
            const Floats scale = KIND == Scales::SHARED ? load(of_b + v * LANES) * *of_a : load(of_b + v * LANES);
            UNROLL for (int r = 0; r < R; r++) {
                const Floats sum = __builtin_convertvector(sums[r][v], Floats);
                if (KIND == Scales::SHARED) kept[r][v] = add_exact(sum, scale, kept[r][v]);
                else kept[r][v] += KIND == Scales::ANY ? sum * of_a[r] * scale : times_both(sum, of_a[r], scale);
            }
        }
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < V; v++) store(totals[r] + v * LANES, kept[r][v]);
}

// Add the blocks to the totals of so many rows and columns.
inline void add_scaled_tile(const Multiplier& multiplier, ScaledBlocks blocks, Scales kind, Index rows, Index columns, TileTotals& totals) {
    multiplier.with_method([&](auto method) INLINED {
        specialized(CODE_STRIPS > 1 && columns > STRIP_ROWS, [&](auto whole) INLINED {
            constexpr int S = whole ? CODE_STRIPS : 1;
            constexpr Method METHOD = method;
            const bool together = 3 * rows > BLOCK_ROWS;
            if (together && kind == Scales::SHARED) return add_scaled<BLOCK_ROWS, S, Scales::SHARED, METHOD>(multiplier, blocks, totals);
            if (together && kind == Scales::ANY) return add_scaled<BLOCK_ROWS, S, Scales::ANY, METHOD>(multiplier, blocks, totals);
            for (Index r = 0; r < rows; r++, blocks.a.offsets++, blocks.of_a++) {
                if (kind == Scales::SOME_VAST) add_scaled<1, S, Scales::SOME_VAST, METHOD>(multiplier, blocks, totals + r);
                else add_scaled<1, S, Scales::ANY, METHOD>(multiplier, blocks, totals + r);
            }
        });
    });
}

class ScaledTask : CodeTask {
public:
    ScaledTask(const CodeProduct& product, Index g, Span rows, Span columns) : CodeTask(product, g, rows, columns) {
        totals = start<float>(padded * pitch + p.blocks.piece_blocks() * (padded + TILE_WIDTH));
        of_a = totals + padded * pitch;
    }

    void run() {
        for (Index r = 0; !p.blocks.count && r < height; r++)
            for (Index c = 0; c < width; c += LANES) output(r).write(c, Floats{});
        for (Index first = 0, end; first < p.blocks.count; first = end) {
            end = p.blocks.end_of_piece(first);
            const RowQuads a = pack(first, end);
            const Index count = end - first, whole = width / TILE_WIDTH * TILE_WIDTH;
            const Index *starts = p.blocks.first_quads(), hop = p.b_blocks.stride[1];
            const float* of_b = p.b_blocks.at(g, first, left);
            // The scales of a last, narrower tile are padded.
            float* const of_last = of_a + count * padded;
            for (Index j = 0; whole < width && j < count; j++)
                for (Index c = 0; c < TILE_WIDTH; c += LANES)
                    store(of_last + j * TILE_WIDTH + c, load_first(of_b + j * hop + whole + c, width - whole - c));
            pack_scales(first, count);
            each_tile(BLOCK_ROWS, first, end, [&](Index r, Index c) INLINED {
                const ScaledBlocks blocks = {a.moved(0, r), column_of_b(c, first), starts + first, starts + end,
                                             of_a + r * count, c < whole ? of_b + c : of_last,
                                             c < whole ? hop : TILE_WIDTH};
                add_blocks(blocks, r, c, first == 0, end == p.blocks.count);
            });
        }
    }

private:
    float* totals;  // between pieces; each tile's lie together
    float* of_a;    // the scales of a's blocks in this piece, as [tile][block][row]
    Scales kinds[MOST_TASK_ROWS / BLOCK_ROWS];

    void pack_scales(Index first, Index count) {
        Words odd = {};
        for (Index j = first; 3 * height > BLOCK_ROWS && j < first + count; j++)
            for (Index c = 0; c < width; c += LANES)
                odd |= inexact(load_first<Words>(p.b_blocks.at(g, j, left + c), width - c));
        const Index down = p.a_blocks.stride[1], across = p.a_blocks.stride[2];
        for (Index r = 0; r < height; r += BLOCK_ROWS)
            kinds[r / BLOCK_ROWS] = pack_tile_scales(p.a_blocks.at(g, top + r, first), down, across, height - r, count,
                                                     !lane_bits(odd != 0), of_a + r * count);
    }

    ALWAYS_INLINE void add_blocks(const ScaledBlocks& blocks, Index row, Index c, bool starts, bool ends) const {
        const Index rows = std::min<Index>(BLOCK_ROWS, height - row), columns = std::min(TILE_WIDTH, width - c);
        auto& sums = *reinterpret_cast<TileTotals*>(totals + (starts && ends ? 0 : row * pitch + c * BLOCK_ROWS));
        UNROLL for (Index i = 0; i < BLOCK_ROWS * TILE_WIDTH; i += LANES)
            if (starts) store(sums[i / TILE_WIDTH] + i % TILE_WIDTH, Floats{});
        add_scaled_tile(multiplier, blocks, kinds[row / BLOCK_ROWS], rows, columns, sums);
        for (Index r = 0; ends && r < rows; r++) {
            const ResultRow to = output(row + r);
            UNROLL for (Index i = 0; i < TILE_WIDTH; i += LANES)
                if (i < columns) to.write(c + i, load(sums[r] + i), std::abs(to.factor) > 1);
        }
    }
};
