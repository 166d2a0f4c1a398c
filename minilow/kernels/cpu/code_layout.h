// How integer codes are laid out for multiplying. Four codes that follow each other along K share a word, a quad.
// A strip holds 16 rows, as [quad][row].

constexpr Index STRIP_ROWS = 16;

struct CodeSpan {
    int low, high;

    explicit CodeSpan(const SpanFields& fields) : low(std::get<0>(fields)), high(std::get<1>(fields)) {
        require(-128 <= low && low <= 0 && 0 <= high && high <= (low ? 127 : 255),
                "a span must hold 0, and fit int8 or uint8");
    }

    // What must be taken off the codes to make them signed bytes.
    int signing_shift() const { return high > 127 ? 128 : 0; }
    int signed_peak() const { return high > 127 ? 128 : std::max({-low, high, 1}); }
};

// How a Multiplier takes its products. WIDENED is WIDE with b's bytes widened beforehand.
enum Method { QUADS, NARROW, PAIRS, WIDE, WIDENED };

// A place in the packed rows of a, each at its own offset. `step` leads to the next quad.
struct RowQuads {
    const Word* at;
    Index step;
    const Index* offsets;

    ALWAYS_INLINE void next() { at += step; }
    ALWAYS_INLINE RowQuads moved(Index words, Index rows = 0) const { return {at + words, step, offsets + rows}; }
    ALWAYS_INLINE Words repeated(int row) const { return Words{} + at[offsets[row]]; }
};

// A place in the strips of b, which are `across` words apart.
struct StripQuads {
    const Word* at;
    Index step, across;
    Index plane = 0;                     // from the even bytes to the odd ones, if they were widened
    std::uintptr_t ahead = 0, pace = 0;  // what `fetch` asks for, and by how many bytes that moves on

    ALWAYS_INLINE void next() { at += step; }
    ALWAYS_INLINE void fetch() { __builtin_prefetch(reinterpret_cast<const void*>(ahead += pace), 0, 2); }
    ALWAYS_INLINE StripQuads moved(Index words) const { return {at + words, step, across, plane}; }
    ALWAYS_INLINE Words vector(int v) const {
        return load<Words>(at + v * LANES / STRIP_ROWS * across + v * LANES % STRIP_ROWS);
    }
};

ALWAYS_INLINE Shorts even_bytes(Words v) { return Shorts(Halves(v) << 8) >> 8; }
ALWAYS_INLINE Shorts odd_bytes(Words v) { return Shorts(v) >> 8; }
ALWAYS_INLINE Ints neighbour_sums(Shorts v) { return (Ints(Words(v) << 16) >> 16) + (Ints(v) >> 16); }

// Start a tile's sums with what a lacks for being packed minus `shift`. b points at a block's own sums.
template <int R, int V>
ALWAYS_INLINE void start_sums(StripQuads b, int shift, Ints (&sums)[R][V]) {
    UNROLL for (int v = 0; v < V; v++) {
        const Ints start = Ints(b.vector(v)) * shift;
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = start;
    }
}
