// Multiplies codes by way of 16-bit lanes. dot_codes.h describes the interface. With GENERIC_PAIRS undefined, the
// family defines the two primitives at the top.
//
// Two products of full bytes overflow 16 bits, so those are widened first. Narrower codes, such as bits and 4-bit
// weights, are multiplied as bytes and added in 16 bits for as many steps as cannot overflow, at twice the speed.

#ifdef GENERIC_PAIRS
// The sums of neighbouring products of a's unsigned and b's signed bytes. They must fit 16 bits.
ALWAYS_INLINE Shorts byte_pairs(Words a, Words b) {
    return Shorts(Halves(a) & 255) * even_bytes(b) + Shorts(Halves(a) >> 8) * odd_bytes(b);
}

// The sums of neighbouring products, each of which must fit 16 bits.
ALWAYS_INLINE Ints short_pairs(Shorts a, Shorts b) { return neighbour_sums(a * b); }
#endif

template <class V>
ALWAYS_INLINE V pinned(V v) {
    PIN(v);
    return v;
}

struct Multiplier {
    static constexpr int PLANES = 2;
    int shift;
    Index run;        // how many steps 16 bits can hold
    Index plane = 0;  // from a's even bytes to its odd ones, if they were widened

    Multiplier(CodeSpan a, int b_peak) : shift(a.low), run(32767 / (2 * std::max(a.high - a.low, 1) * b_peak)) {}

    void prepare(Word* a, Index words) {
        if (run >= 3) return;
        plane = words;
        for (Index i = 0; i < words; i += LANES) {
            const Halves bytes = load<Halves>(a + i);
            store(a + i, bytes & 255), store(a + words + i, bytes >> 8);
        }
    }

    template <int R, int V>
    ALWAYS_INLINE void add(Quads a, Quads b, Index count, Ints (&sums)[R][V]) const {
        plane ? add_wide(a, b, count, sums) : add_narrow(a, b, count, sums);
    }

    template <int R, int V>
    ALWAYS_INLINE void add_wide(Quads a, Quads b, Index count, Ints (&sums)[R][V]) const {
        for (; count > 0; count--, a.next(), b.next())
            UNROLL for (int odd = 0; odd < 2; odd++) {
                Shorts right[V];
                UNROLL for (int v = 0; v < V; v++) right[v] = odd ? odd_bytes(b.vector(v)) : even_bytes(b.vector(v));
                UNROLL for (int r = 0; r < R; r++) {
                    const Shorts left = Shorts(a.moved(odd * plane).repeated(r));
                    UNROLL for (int v = 0; v < V; v++) sums[r][v] = pinned(sums[r][v] + short_pairs(left, right[v]));
                }
            }
    }

    template <int R, int V>
    ALWAYS_INLINE void add_narrow(Quads a, Quads b, Index count, Ints (&sums)[R][V]) const {
        for (; count > 0; count -= run) {
            Shorts partial[R][V];
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) partial[r][v] = Shorts{};
            for (Index k = std::min(run, count); k > 0; k--, a.next(), b.next()) {
                Words right[V];
                UNROLL for (int v = 0; v < V; v++) right[v] = b.vector(v);
                UNROLL for (int r = 0; r < R; r++) {
                    const Words left = a.repeated(r);
                    UNROLL for (int v = 0; v < V; v++) partial[r][v] = pinned(partial[r][v] + byte_pairs(left, right[v]));
                }
            }
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) sums[r][v] += short_pairs(partial[r][v], Shorts{} + 1);
        }
    }
};
