// The inner loop of dot_codes.h where K has blocks with scales: each block's sum is scaled and added in float32.

// A power of two, which divides the usual tiles of BFP and the usual batches.
constexpr int BLOCK_ROWS = CODE_ROWS >= 8 ? 8 : CODE_ROWS >= 4 ? 4 : 2;
using TileRow = float[CODE_STRIPS * STRIP_ROWS];
using TileTotals = TileRow[BLOCK_ROWS];

// (sums * a) * b, but with b first where the other order overflows on the way. Below VAST, a never does that.
constexpr float VAST = 0x1p64f;
template <class F>
ALWAYS_INLINE F times_both(F sums, float a, F b) {
    const F first = sums * a;
    return (first == INFINITY) | (first == -INFINITY) ? sums * b * a : first * b;
}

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
inline Scales pack_tile_scales(const float* from, Index down, Index across, Index rows, Index blocks, bool b_is_exact, float* to) {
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

template <int R, int S, Scales KIND, bool WIDE>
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
        UNROLL for (int v = 0; v < V; v++) {
            const Ints start = Ints(b.vector(v)) * multiplier.shift;
            UNROLL for (int r = 0; r < R; r++) sums[r][v] = start;
        }
        b.next();
        multiplier.add<WIDE>(a, b, quads, sums);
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
    specialized(multiplier.is_wide(), [&](auto wide) INLINED {
        specialized(CODE_STRIPS > 1 && columns > STRIP_ROWS, [&](auto whole) INLINED {
            constexpr int S = whole ? CODE_STRIPS : 1;
            constexpr bool WIDE = wide && Multiplier::PLANES > 1;
            const bool together = 3 * rows > BLOCK_ROWS;
            if (together && kind == Scales::SHARED) return add_scaled<BLOCK_ROWS, S, Scales::SHARED, WIDE>(multiplier, blocks, totals);
            if (together && kind == Scales::ANY) return add_scaled<BLOCK_ROWS, S, Scales::ANY, WIDE>(multiplier, blocks, totals);
            for (Index r = 0; r < rows; r++, blocks.a.offsets++, blocks.of_a++) {
                if (kind == Scales::SOME_VAST) add_scaled<1, S, Scales::SOME_VAST, WIDE>(multiplier, blocks, totals + r);
                else add_scaled<1, S, Scales::ANY, WIDE>(multiplier, blocks, totals + r);
            }
        });
    });
}
