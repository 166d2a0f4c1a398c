// Tables of signed sums, by which real x bits and integers x bits are multiplied.
//
// For a strip of 16 rows and six of their columns, a table holds all 64 sums that six bits can select. A bit row then
// adds one entry in place of six multiply-adds. A word is cut into groups of 6, 6, 6, 6, 4 and 4 bits. An entry is
// ((x0 + x1) + (x2 + x3)) + (x4 + x5), each term with its sign, and entries are added in the order of k.

constexpr Index STRIP = 16, STRIP_VECTORS = STRIP / LANES;
constexpr Index MAX_BIT_ROWS = 2560;  // whose sums, 64 bytes each, stay in the second-level cache

constexpr int GROUPS = 6;
constexpr int group_bits(int group) { return group < 4 ? 6 : 4; }
constexpr int first_bit(int group) { return group < 4 ? 6 * group : 4 * group + 8; }
constexpr int first_entry(int group) { return group < 4 ? 64 * group : 16 * group + 192; }

// V is a vector of T, which has four bytes.
template <class T, class V>
struct SumTables {
    V entries[first_entry(GROUPS)][STRIP_VECTORS];  // 18 KB, for one word of bits

    // x[k][row] has 32 columns. A bit that is 0 stands for `low`.
    ALWAYS_INLINE void build(const T (*x)[STRIP], T low) {
        for (int group = 0; group < 4; group++) fill<6>(x + first_bit(group), low, entries + first_entry(group));
        for (int group = 4; group < 6; group++) fill<4>(x + first_bit(group), low, entries + first_entry(group));
    }

    template <int BITS>
    static ALWAYS_INLINE void fill(const T (*x)[STRIP], T low, V (*table)[STRIP_VECTORS]) {
        V pairs[BITS / 2][4][STRIP_VECTORS];
        UNROLL for (int p = 0; p < BITS / 2; p++)
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
                const V a = load<V>(x[2 * p] + v * LANES), b = load<V>(x[2 * p + 1] + v * LANES);
                UNROLL for (int i = 0; i < 4; i++) pairs[p][i][v] = (i & 1 ? a : low * a) + (i & 2 ? b : low * b);
            }
        for (int i = 0; i < 16; i++) {
            V four[STRIP_VECTORS];
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) four[v] = pairs[0][i % 4][v] + pairs[1][i / 4][v];
            UNROLL for (int j = 0; j < 1 << (BITS - 4); j++)
                UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
                    table[16 * j + i][v] = BITS == 4 ? four[v] : four[v] + pairs[BITS / 2 - 1][j][v];
        }
    }

    // sums[n] += the entries that words[n] selects.
    template <bool FIRST>
    __attribute__((noinline)) void add(const Word* words, Index count, T* sums) const {
        constexpr int ENTRY_SHIFT = 6;
        static_assert(sizeof entries[0] == 1 << ENTRY_SHIFT);
        _Pragma("GCC unroll 2") for (Index n = 0; n < count; n++, sums += STRIP) {
            const Word word = words[n];
            V total[STRIP_VECTORS];
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) total[v] = FIRST ? V{} : load<V>(sums + v * LANES);
            UNROLL for (int group = 0; group < GROUPS; group++) {
                const int turn = (first_bit(group) - ENTRY_SHIFT) & 31;  // a rotation leaves the byte offset
                const Word rotated = word >> turn | word << (-turn & 31);
                const Word offset = rotated & ((1 << group_bits(group)) - 1) << ENTRY_SHIFT;
                const auto* entry = reinterpret_cast<const V*>(reinterpret_cast<const char*>(this) + offset);
                UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
                    total[v] += entry[first_entry(group) * STRIP_VECTORS + v];
            }
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(sums + v * LANES, total[v]);
        }
    }
};

// out[r][n] = sums[n][r] * factor[n]
inline void write_strip(const float* sums, Index rows, Index count, const float* factor, float* out,
                        Index row_stride, Index column_stride) {
    if (column_stride == 1) {
        for (Index r = 0; r < rows; r += 4)
            for (Index n = 0; n < count; n += LANES) {
                Floats block[4];
                load_columns(sums + n * STRIP + r, STRIP, block);
                const Floats factors = load_first(factor + n, count - n);
                UNROLL for (int j = 0; j < 4; j++)
                    if (r + j < rows) store_first(out + (r + j) * row_stride + n, block[j] * factors, count - n);
            }
        return;
    }
    specialized(row_stride == 1, [&](auto contiguous) {
        for (Index n = 0; n < count; n++) {
            float* __restrict target = out + n * column_stride;
            const float scale = factor[n];
            for (Index r = 0; r < rows; r++) target[contiguous ? r : r * row_stride] = sums[n * STRIP + r] * scale;
        }
    });
}
