// Multiplies codes with an instruction that adds four products of bytes to each lane. dot_codes.h describes the
// interface. The family defines:
//   SIGNED_QUADS                                  whether a's bytes are signed too, as b's always are
//   Ints add_quads(Ints sums, Words a, Words b)

struct Multiplier {
    static constexpr int PLANES = 1;
    int shift;

    Multiplier(CodeSpan a, int) : shift(SIGNED_QUADS ? a.signing_shift() : a.low) {}

    void prepare(Word*, Index) {}

    bool is_wide() const { return false; }

    static void widen(const Word*, Index, Word*) {}

    template <class Body>
    ALWAYS_INLINE void with_method(const Body& body) const {
        body(std::integral_constant<Method, QUADS>{});
    }

    // A long sum fetches later weights as it goes, since a burst of such requests would stall.
    static constexpr bool FETCHES = true;

    template <Method, bool FETCH = false, int R, int V>
    ALWAYS_INLINE void add(RowQuads a, StripQuads b, Index count, Ints (&sums)[R][V]) const {
        for (; count > 0; count--, a.next(), b.next()) {
            if (FETCH) b.fetch();
            Words right[V];
            UNROLL for (int v = 0; v < V; v++) right[v] = b.vector(v);
            UNROLL for (int r = 0; r < R; r++) {
                const Words left = a.repeated(r);
                UNROLL for (int v = 0; v < V; v++) sums[r][v] = add_quads(sums[r][v], left, right[v]);
            }
        }
    }
};
