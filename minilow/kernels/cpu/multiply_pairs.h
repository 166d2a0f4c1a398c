// Multiplies codes by way of 16-bit lanes. dot_codes.h describes the interface. With GENERIC_PAIRS undefined, the
// family defines the two primitives at the top.
//
// Two products of full bytes overflow 16 bits, so those are widened first. With 7-bit weights two fit, and the bytes
// are multiplied as they are. Narrower codes, such as bits and 4-bit weights, are also added in 16 bits for as many
// steps as cannot overflow.

#ifdef GENERIC_PAIRS
// The sums of neighbouring products of a's unsigned and b's signed bytes. They must fit 16 bits.
ALWAYS_INLINE Shorts byte_pairs(Words a, Words b) {
    return Shorts(Halves(a) & 255) * even_bytes(b) + Shorts(Halves(a) >> 8) * odd_bytes(b);
}

// The sums of neighbouring products, each of which must fit 16 bits.
ALWAYS_INLINE Ints short_pairs(Shorts a, Shorts b) { return neighbour_sums(a * b); }
#endif

struct Multiplier {
    static constexpr int PLANES = 2;
    int shift;
    Index run;        // how many steps 16 bits can hold
    Index plane = 0;  // from a's even bytes to its odd ones, if they were widened

    Multiplier(CodeSpan a, int b_peak) : shift(a.low), run(32767 / (2 * std::max(a.high - a.low, 1) * b_peak)) {}

    bool is_wide() const { return run == 0; }

    void prepare(Word* a, Index words) {
        if (!is_wide()) return;
        plane = words;
        for (Index i = 0; i < words; i += LANES) {
            const Halves bytes = load<Halves>(a + i);
            store(a + i, bytes & 255), store(a + words + i, bytes >> 8);
        }
    }

    static void widen(const Word* b, Index words, Word* to) {
        for (Index i = 0; i < words; i += LANES) {
            const Words bytes = load<Words>(b + i);
            store(to + i, even_bytes(bytes)), store(to + words + i, odd_bytes(bytes));
        }
    }

    template <class Body>
    ALWAYS_INLINE void with_method(const Body& body) const {
        if (is_wide()) body(std::integral_constant<Method, WIDE>{});
        else if (run < 3) body(std::integral_constant<Method, PAIRS>{});
        else body(std::integral_constant<Method, NARROW>{});
    }

    static constexpr bool FETCHES = false;

    template <Method METHOD, bool = false, int R, int V>
    ALWAYS_INLINE void add(RowQuads a, StripQuads b, Index count, Ints (&sums)[R][V]) const {
        const auto of_shorts = [](Words x, Shorts y) INLINED { return short_pairs(Shorts(x), y); };
        const auto of_bytes = [](Words x, Words y) INLINED { return short_pairs(byte_pairs(x, y), Shorts{} + 1); };
        if constexpr (METHOD == NARROW) {
            add_narrow(a, b, count, sums);
        } else if constexpr (METHOD == PAIRS) {
            accumulate(a, b, count, sums, of_bytes, [](Words y) INLINED { return y; });
        } else if constexpr (METHOD == WIDENED) {
            add_shorts(a, b, count, sums);
            add_shorts(a.moved(plane), b.moved(b.plane), count, sums);
        } else {  // byte_pairs picks the even bytes in one instruction
            accumulate(a, b, count, sums, of_shorts, [](Words y) INLINED { return byte_pairs(Words{} + 0x10001, y); });
            accumulate(a.moved(plane), b, count, sums, of_shorts, [](Words y) INLINED { return odd_bytes(y); });
        }
    }

    // Each word of a and of b holds two values of 16 bits.
    template <int R, int V>
    static ALWAYS_INLINE void add_shorts(RowQuads a, StripQuads b, Index count, Ints (&sums)[R][V]) {
        accumulate(a, b, count, sums, [](Words x, Shorts y) INLINED { return short_pairs(Shorts(x), y); },
                   [](Words y) INLINED { return Shorts(y); });
    }

    template <int R, int V>
    ALWAYS_INLINE void add_narrow(RowQuads a, StripQuads b, Index count, Ints (&sums)[R][V]) const {
        for (Index k = 0; k < count; k += run) {
            Shorts partial[R][V];
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) partial[r][v] = Shorts{};
            accumulate(a.moved(k * a.step), b.moved(k * b.step), std::min(run, count - k), partial,
                       [](Words x, Words y) INLINED { return byte_pairs(x, y); }, [](Words y) INLINED { return y; });
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int v = 0; v < V; v++) sums[r][v] += short_pairs(partial[r][v], Shorts{} + 1);
        }
    }

    // sums += products(a, part(b)) over `count` quads.
    template <class Sum, int R, int V, class Products, class Part>
    static ALWAYS_INLINE void accumulate(RowQuads a, StripQuads b, Index count, Sum (&sums)[R][V], Products products, Part part) {
        if (count <= 0) return;
        pin(sums);
        do {
            decltype(part(Words{})) right[V];
            UNROLL for (int v = 0; v < V; v++) right[v] = part(b.vector(v));
            UNROLL for (int r = 0; r < R; r++) {
                const Words left = a.repeated(r);
                UNROLL for (int v = 0; v < V; v++) sums[r][v] += products(left, right[v]);
            }
            a.next(), b.next();
        } while (--count);
        pin(sums);
    }

    // Without this, GCC keeps two copies of each sum.
    template <class Sum, int R, int V>
    static ALWAYS_INLINE void pin(Sum (&sums)[R][V]) {
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < V; v++) {
                Sum sum = sums[r][v];
                PIN(sum);
                sums[r][v] = sum;
            }
    }
};
