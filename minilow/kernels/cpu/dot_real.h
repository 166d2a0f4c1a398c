// Real x bits, by the tables of sum_tables.h. The path for a few real rows keeps exactly their order, so a row's
// result does not depend on the batch around it, the thread count or the family.

constexpr Index FEW_ROWS = 3;  // up to here, rows go one by one: a strip would be mostly empty
using RealTables = SumTables<float, Floats>;

// x points at column k of the strip; rows and columns beyond its edges count as 0.
inline void tabulate(RealTables& tables, const float* x, Index row_stride, Index column_stride, Index rows,
                     Index columns, float low) {
    alignas(64) float block[32][STRIP];
    if (rows < STRIP || columns < 32) std::memset(block, 0, sizeof block);
    copy_matrix(x, column_stride, row_stride, std::min<Index>(columns, 32), rows, block[0], STRIP);
    // The next block is far apart in memory either way, where the CPU would not look by itself.
    for (Index i = 0; i < 32; i++)
        prefetch(x, column_stride == 1 ? i / 2 * row_stride + 32 + i % 2 * 16 : (32 + i) * column_stride);
    tables.build(block, low);
}

// Return sums[segment][n][row] for a strip of x and `count` bit rows from each segment of `columns`.
inline float* sum_strip(const float* x, Index row_stride, Index column_stride, Index rows, Index K, bool is_signed,
                        const Word* columns, Index word_stride, Index segments, Index segment_stride, Index count) {
    const Index bytes = (segments * count + LANES) * STRIP * sizeof(float);  // spare rows for whole-vector reads
    auto* tables = static_cast<RealTables*>(scratch(sizeof(RealTables) + bytes));
    float* sums = reinterpret_cast<float*>(tables + 1);
    if (K == 0) std::memset(sums, 0, bytes);
    for (Index k = 0; k < K; k += 32) {
        tabulate(*tables, x + k * column_stride, row_stride, column_stride, rows, K - k, is_signed ? -1 : 0);
        for (Index s = 0; s < segments; s++) {
            const Word* words = columns + k / 32 * word_stride + s * segment_stride;
            float* target = sums + s * count * STRIP;
            k ? tables->add<false>(words, count, target) : tables->add<true>(words, count, target);
        }
    }
    return sums;
}

// For one real row and one word: the four sums of each pair of columns, and the 16 of each group's first two pairs.
struct RowTables {
    float pairs[16][4], quads[GROUPS][16];
};

template <int V>
ALWAYS_INLINE void pick_sums(const RowTables* tables, Index W, const Word* columns, Index word_stride, Index count,
                             const float* factor, float* out, Index out_stride) {
    Floats total[V] = {};
    for (Index k = 0; k < W; k++, tables++) {
        Words bits[V];
        UNROLL for (int v = 0; v < V; v++)
            bits[v] = load_first<Words>(columns + k * word_stride + v * LANES, count - v * LANES);
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const float (*pairs)[4] = tables->pairs + first_bit(group) / 2;
            UNROLL for (int v = 0; v < V; v++) {
#ifdef WIDE_PICK
                Floats sum = pick_of_16(tables->quads[group], bits[v]);
#else
                Floats sum = pick(pairs[0], bits[v]) + pick(pairs[1], bits[v] >> 2);
#endif
                if (group_bits(group) == 6) sum += pick(pairs[2], bits[v] >> 4);
                total[v] += sum;
                bits[v] >>= group_bits(group);
                PIN(total[v]);
            }
        }
    }
    float results[V * LANES];
    UNROLL for (int v = 0; v < V; v++) {
        const Floats scaled = total[v] * load_first(factor + v * LANES, count - v * LANES);
        store_first((out_stride == 1 ? out : results) + v * LANES, scaled, count - v * LANES);
    }
    for (Index n = 0; out_stride != 1 && n < std::min<Index>(count, V * LANES); n++) out[n * out_stride] = results[n];
}

// One real row: vectors run along the bit rows, and a few bits at a time pick from the row's tables.
inline void dot_row(const float* x, Index stride, Index K, bool is_signed, const Word* columns, Index word_stride,
                    Index count, const float* factor, float* out, Index out_stride) {
    const Index W = word_count(K);
    const float low = is_signed ? -1 : 0;
    auto* tables = static_cast<RowTables*>(scratch(W * sizeof(RowTables)));
    typedef float Four __attribute__((vector_size(16)));
    for (Index k = 0; k < 32 * W; k += 2) {
        const float a = k < K ? x[k * stride] : 0, b = k + 1 < K ? x[(k + 1) * stride] : 0;
        store(tables[k / 32].pairs[k % 32 / 2], Four{low, 1, low, 1} * a + Four{low, low, 1, 1} * b);
    }
#ifdef WIDE_PICK
    const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (Index k = 0; k < W; k++)
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const float (*pairs)[4] = tables[k].pairs + first_bit(group) / 2;
            store(tables[k].quads[group], pick(pairs[0], lanes) + pick(pairs[1], lanes >> 2));
        }
#endif
    Index n = 0;
    for (; n + 4 * LANES <= count; n += 4 * LANES)
        pick_sums<4>(tables, W, columns + n, word_stride, 4 * LANES, factor + n, out + n * out_stride, out_stride);
    for (; n < count; n += LANES)
        pick_sums<1>(tables, W, columns + n, word_stride, count - n, factor + n, out + n * out_stride, out_stride);
}

inline void dot_real(In<3> x, WordsIn<3> columns, bool is_signed, In<2> factor, Out<3> out) {
    const Index B = x.shape[0], M = x.shape[1], K = x.shape[2], N = columns.shape[2], W = word_count(K);
    expect("columns", columns, {B, W, N}, ROWS);
    expect("factor", factor, {B, N});
    expect("out", out, {B, M, N}, STRIDED);
    const Index strips = ceil_div(M, STRIP);
    const double cycles = double(B) * N * W * (M <= FEW_ROWS ? 2 * M : 10 * strips);
    const Index least = ceil_div(N, MAX_BIT_ROWS), parts = least * parts_for(B * strips * least, N / 128, cycles);
    const Index run = parts ? round_up(ceil_div(N, parts), 16) : 0;
    parallel(B * strips * parts, cycles, [&](Index task) {
        const Index i = task / (strips * parts), top = task / parts % strips * STRIP, left = task % parts * run;
        const Index rows = std::min(STRIP, M - top), count = std::min(run, N - left);
        if (count <= 0) return;
        const Word* bits = columns.at(i, 0, left);
        if (rows <= FEW_ROWS) {
            for (Index m = top; m < M; m++)
                dot_row(x.at(i, m), x.stride[2], K, is_signed, bits, columns.stride[1], count, factor.at(i, left),
                        out.at(i, m, left), out.stride[2]);
            return;
        }
        const float* sums =
            sum_strip(x.at(i, top), x.stride[1], x.stride[2], rows, K, is_signed, bits, columns.stride[1], 1, 0, count);
        write_strip(sums, rows, count, factor.at(i, left), out.at(i, top, left), out.stride[1], out.stride[2]);
    });
}

// One table over a pixel's channels serves every tap, and its sums are added straight into the image.
inline void scatter_real(In<3> x, WordsIn<3> columns, bool is_signed, Axes axes, bool accumulate, Out<4> out) {
    const Window w(axes, true);
    const Index B = x.shape[0], P = w.count, K = x.shape[2], T = w.taps, C = columns.shape[2];
    expect("x", x, {B, P, K});
    expect("columns", columns, {word_count(K), T, C}, ROWS);
    expect("out", out, {B, w.v.size, w.h.size, C}, accumulate ? ROWS : DENSE);
    require(w.v.dilate > 0 && w.h.dilate > 0, "dilate must be positive");
    if (out.size() == 0) return;
    const double cycles = 10.0 * ceil_div(B * P, STRIP) * T * C * word_count(K);
    const Index images = ceil_div(32 * STRIP, P);  // per task: few strips are left part empty
    const Index groups = ceil_div(B, images), least = std::max<Index>(1, ceil_div(T * C, MAX_BIT_ROWS));
    const Index run = round_up(ceil_div(C, least * parts_for(groups * least, C / 32, cycles)), 16);
    const Index parts = ceil_div(C, run);
    parallel(groups * parts, cycles, [&](Index task) {
        const Index first = task / parts * images, last = std::min(B, first + images);
        const Index left = task % parts * run, count = std::min(run, C - left);
        const Axis v = w.v, h = w.h;
        for (Index q = first * v.size * h.size; !accumulate && q < last * v.size * h.size; q++)
            std::fill_n(out.data + q * C + left, count, 0.0f);
        std::vector<Index> across(h.ksize * STRIP);  // for each kernel column, the place of each row of the strip
        Index i = first, row = 0, column = 0;
        for (Index top = first * P; top < last * P; top += STRIP) {
            const Index rows = std::min(STRIP, last * P - top);
            const float* sums = sum_strip(x.data + top * K, K, 1, rows, K, is_signed, columns.at(0, 0, left),
                                          columns.stride[0], T, columns.stride[1], count);
            float *image[STRIP], *line[STRIP] = {};
            Index ys[STRIP];
            for (Index r = 0; r < rows; r++) {
                image[r] = out.at(i, 0, 0, left), ys[r] = row;
                for (Index t = 0; t < h.ksize; t++) across[t * STRIP + r] = place(h, column, t);
                if (++column == h.count) column = 0, row++;
                if (row == v.count) row = 0, i++;
            }
            // With taps descending, a pixel gets its terms in the order of their sources, wherever strips end.
            for (Index u = v.ksize - 1; u >= 0; u--) {
                for (Index r = 0; r < rows; r++) {
                    const Index y = place(v, ys[r], u);
                    line[r] = y < 0 ? nullptr : image[r] + y * out.stride[1];
                }
                for (Index t = h.ksize - 1, pitch = out.stride[2]; t >= 0; t--)
                    for (Index r = 0; r < rows; r += 4) {
                        const Index* at = &across[t * STRIP + r];
                        float* pixels[4];
                        UNROLL for (int j = 0; j < 4; j++)
                            pixels[j] = at[j] < 0 || !line[r + j] ? nullptr : line[r + j] + at[j] * pitch;
                        for (Index c = 0; c < count; c += LANES) {
                            Floats block[4];
                            load_columns(sums + ((u * h.ksize + t) * count + c) * STRIP + r, STRIP, block);
                            UNROLL for (int j = 0; j < 4; j++)
                                if (float* to = pixels[j])
                                    store_first(to + c, load_first(to + c, count - c) + block[j], count - c);
                        }
                    }
            }
        }
    });
}
