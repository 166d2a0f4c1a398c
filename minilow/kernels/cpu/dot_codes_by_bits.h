// Integers x bits, by the tables of sum_tables.h. A lane holds two rows, the second times 2^16, so a strip has 32.
// The halves are taken apart, and added to 32-bit totals, before either can overflow.

using CodeTables = SumTables<Word, Words>;

// Tabulate 32 columns of the strip x, from `first` on. Beyond its edges are zeros.
inline void tabulate(CodeTables& tables, CodesIn<2> x, Index first, CodeSpan span, bool is_signed) {
    const Index rows = x.shape[0], columns = std::min<Index>(32, x.shape[1] - first);
    const bool by_rows = x.stride[1] == 1;
    const Index lines = by_rows ? rows : columns, length = by_rows ? columns : rows, pitch = x.stride[by_rows ? 0 : 1];
    const std::uint8_t* source = x.at(0, first);
    alignas(64) std::uint8_t bytes[32][32];
    if (lines < 32 || length < 32) std::memset(bytes, 0, sizeof bytes);
    for (Index i = 0; i < lines; i++) {
        length == 32 ? std::memcpy(bytes[i], source + i * pitch, 32)
                     : std::memcpy(bytes[i], source + i * pitch, length);
        prefetch(source, by_rows ? i * pitch + 64 : (i + 32) * pitch);
    }
    alignas(64) Word quads[8][32], block[32][STRIP];
    if (by_rows) copy_matrix(reinterpret_cast<Word*>(bytes), 1, 8, 8, 32, quads[0], 32);
    const Word sign = span.low < 0 ? 128 : 0;
    for (int k = 0; k < 32; k++)
        UNROLL for (int r = 0; r < STRIP; r += LANES) {
            const auto codes = [&](int at) { return by_rows ? load<Words>(quads[k / 4] + at) >> k % 4 * 8 & 255 : widened(bytes[k] + at); };
            store(block[k] + r, (codes(r) ^ sign) + ((codes(r + STRIP) ^ sign) << 16) - sign * 0x10001);
        }
    tables.build(block, is_signed ? -1 : 0);
}

inline void dot_codes_by_bits(CodesIn<3> x, SpanFields fields, WordsIn<3> columns, bool is_signed, MaybeIn<3> offset,
                              In<2> a_factor, In<2> b_factor, Out<3> out) {
    const Index B = x.shape[0], M = x.shape[1], K = x.shape[2], N = columns.shape[2], W = word_count(K);
    const CodeSpan span(fields);
    require(x.stride[1] == 1 || x.stride[2] == 1 || x.size() == 0, "x must be contiguous along one of its last two axes");
    require(0 < K && K <= 1 << 23, "there must be from 1 to 2^23 terms");
    expect("columns", columns, {B, W, N}, ROWS);
    const Index kinds = offset ? offset.shape[2] : 1;
    expect("offset", offset, {B, M, kinds}, STRIDED);
    require(kinds > 0 && N % kinds == 0, "offset must have a last axis that divides the columns");
    a_factor = broadcast("a_factor", a_factor, {B, M});
    expect("b_factor", b_factor, {B, N});
    expect("out", out, {B, M, N}, ROWS);
    const Index strips = ceil_div(M, 2 * STRIP), words_at_once = 32767 / (32 * std::max({-span.low, span.high, 1}));
    const double cycles = 10.0 * B * N * W * strips;
    const Index least = ceil_div(N, MAX_BIT_ROWS / 2), parts = least * parts_for(B * strips * least, N / 128, cycles);
    const Index run = parts ? round_up(ceil_div(N, parts), 16) : 0;
    parallel(B * strips * parts, cycles, [&](Index task) {
        const Index i = task / (strips * parts), top = task / parts % strips * 2 * STRIP, left = task % parts * run;
        const Index rows = std::min(2 * STRIP, M - top), count = std::min(run, N - left), size = (count + LANES) * STRIP;
        if (count <= 0) return;
        const CodesIn<2> strip = {x.at(i, top), {rows, K}, {x.stride[1], x.stride[2]}};
        alignas(64) float factors[2][STRIP] = {};
        for (Index r = 0; r < rows; r++) factors[r / STRIP][r % STRIP] = *a_factor.at(i, top + r);
        auto* tables = static_cast<CodeTables*>(scratch(sizeof(CodeTables) + 3 * size * sizeof(Word)));
        Word *const sums = reinterpret_cast<Word*>(tables + 1), *const totals = sums + size;
        for (Index first = 0, end; first < W; first = end) {
            end = std::min(W, first + words_at_once);
            for (Index k = first; k < end; k++) {
                tabulate(*tables, strip, 32 * k, span, is_signed);
                k > first ? tables->add<false>(columns.at(i, k, left), count, sums) : tables->add<true>(columns.at(i, k, left), count, sums);
            }
            // Columns that share their offsets go together.
            const bool resume = first > 0, last = end == W;
            for (Index n = 0, stop; n < count; n = stop) {
                const Index kind = (left + n) / (N / kinds);
                stop = std::min(count, (kind + 1) * (N / kinds) - left);
                alignas(64) float offsets[2][STRIP] = {};
                for (Index r = 0; last && offset && r < rows; r++) offsets[r / STRIP][r % STRIP] = *offset.at(i, top + r, kind);
                for (Index at = n * STRIP; at < stop * STRIP; at += LANES) {
                    const Words both = load<Words>(sums + at);
                    const Ints halves[2] = {Ints(both << 16) >> 16, Ints(both + 0x8000) >> 16};
                    UNROLL for (int h = 0; h < 2; h++) {
                        Word* total = totals + h * size + at;
                        const Ints sum = resume ? halves[h] + load<Ints>(total) : halves[h];
                        const Index r = at % STRIP;
                        if (last) store(total, (__builtin_convertvector(sum, Floats) + load(offsets[h] + r)) * load(factors[h] + r));
                        else store(total, sum);
                    }
                }
            }
        }
        for (Index r = 0; r < rows; r += STRIP)
            write_strip(reinterpret_cast<float*>(totals + r / STRIP * size), std::min(STRIP, rows - r), count,
                        b_factor.at(i, left), out.at(i, top + r, left), out.stride[1], 1);
    });
}
