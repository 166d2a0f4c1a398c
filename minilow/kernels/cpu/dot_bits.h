// Bits x bits. Every pair of alphabets reduces to popcount(a & b) and each row's own popcount, since a signed
// value is 2 * bit - 1. So the XOR product of two signed rows is K - 2 |a| - 2 |b| + 4 |a & b|.
//
// The family's Counter does the counting, on panels of COLUMNS rows of B and blocks of up to ROWS rows of A:
//   panel_words(W), arrange_word(word k of each column, k, W, panel)    its layout of a panel
//   Counter(a, rows, W).count(panel, finish)        calls finish(r, counts), which may lack a term of the row alone
//   start_row(r, shift, weight)                     first, for each row in order: (that term << shift) - weight |a|

constexpr Index COLUMNS = Counter::COLUMNS;

// A panel starts with the popcount of each of its columns.
inline Index panel_words(Index words) { return COLUMNS + Counter::panel_words(words); }

inline void arrange_into(WordsIn<3> words, WordsOut<3> out) {
    const Index B = words.shape[0], N = words.shape[1], W = words.shape[2], panels = ceil_div(N, COLUMNS);
    expect("words", words, words.shape);
    expect("out", out, {B, panels, panel_words(W)});
    parallel(B * panels, 3.0 * words.size(), [&](Index task) {
        const Index first = task % panels * COLUMNS, columns = std::min(COLUMNS, N - first);
        const Word* source = words.at(task / panels, first);
        Word* panel = out.at(task / panels, task % panels);
        for (Index c = 0; c < COLUMNS; c++) panel[c] = c < columns ? count_row(source + c * W, W) : 0;
        alignas(64) Word block[8][COLUMNS] = {};
        for (Index k = 0; k < W; k += 8) {
            const Index count = std::min<Index>(8, W - k);
            copy_matrix(source + k, 1, W, count, columns, block[0], COLUMNS);
            for (Index j = 0; j < count; j++) Counter::arrange_word(block[j], k + j, W, panel + COLUMNS);
        }
    });
}

inline void dot_bits(WordsIn<3> a, WordsIn<3> b, Index length, bool a_signed, bool b_signed, In<2> a_factor,
                     In<2> b_factor, MaybeInts<3> offset, MaybeInts<1> offset_row, MaybeIn<2> bias, Out<3> out) {
    const Index B = a.shape[0], M = a.shape[1], W = a.shape[2], N = b_factor.shape[1];
    const Index panels = ceil_div(N, COLUMNS);
    expect("a", a, a.shape);
    expect("b", b, {B, panels, panel_words(W)});
    require(0 <= length && length <= 32 * W && W < 1 << 25, "length must fit the words and be below 2^30");
    expect("a_factor", a_factor, {B, M});
    expect("b_factor", b_factor, {B, N});
    expect("offset", offset, {B, offset.shape[1], N});
    require(offset.given == (offset_row.size() > 0), "offset and a non-empty offset_row must come together");
    if (offset) expect_range("offset_row", offset_row, 0, offset.shape[1]);
    expect("bias", bias, {B, N});
    expect("out", out, {B, M, N}, ROWS);

    // Sums wrap on the way, so they are unsigned; the final one fits an int32.
    const Word a_weight = b_signed * (1 + a_signed), b_weight = a_signed * (1 + b_signed);
    const Word constant = a_signed && b_signed ? length : 0;
    const int shift = a_signed + b_signed;
    const double cycles = double(B) * (M + 2) * panels * COLUMNS * (W / 8.0 + 0.5);
    // Blocks of equal height, and as many for each thread where there are several.
    const Index fewest = ceil_div(M, Counter::ROWS), even = fewest > 1 ? round_up(fewest, threads_for(cycles)) : 1;
    const Index height = round_up(ceil_div(M + !M, even), 4), blocks = ceil_div(M, height);
    const Index parts = parts_for(B * blocks, panels, cycles);

    parallel(B * blocks * parts, cycles, [&](Index task) {
        const Index i = task / (blocks * parts), part = task % parts, top = task / parts % blocks * height;
        const Index rows = std::min(height, M - top);
        const Counter counter(a.at(i, top), rows, W);
        const Index kinds = offset_row.size();
        Word row_terms[Counter::ROWS];
        const std::int32_t* row_offsets[Counter::ROWS];
        for (Index r = 0, p = offset ? top % kinds : 0; r < rows; r++) {
            row_terms[r] = constant + counter.start_row(r, shift, a_weight);
            row_offsets[r] = offset ? offset.at(i, offset_row.data[p]) : nullptr;
            if (++p == kinds) p = 0;
        }
        Words column_terms[COLUMNS / LANES];

        const auto multiply = [&](const Word* panel, Index left, auto whole) __attribute__((noinline)) {
            // Copies stay in registers, since no store can alias them.
            const Counter local = counter;
            const Index columns = whole ? COLUMNS : N - left, pitch = out.stride[1];
            const float *factors = b_factor.at(i, left), *biases = bias ? bias.at(i, left) : nullptr;
            const float* row_factors = a_factor.at(i, top);
            float* target = out.at(i, top, left);
            const Index ahead = left + COLUMNS < N ? COLUMNS : rows * pitch - left;  // to what is written next
            const int left_shift = shift;
            for (Index c = 0; c < COLUMNS; c += LANES) column_terms[c / LANES] = b_weight * load<Words>(panel + c);
            local.count(panel + COLUMNS, [&](Index r, const Words* counts) __attribute__((always_inline)) {
                const Word row_term = row_terms[r];
                const std::int32_t* offsets = row_offsets[r];
                const float row_factor = row_factors[r];
                UNROLL for (Index c = 0; c < COLUMNS; c += LANES) {
                    const Index lanes = columns - c;
                    if (lanes <= 0) break;
                    Words sum = (counts[c / LANES] << left_shift) + row_term - column_terms[c / LANES];
                    if (offsets) sum += load_first<Words>(offsets + left + c, lanes);
                    Floats y = __builtin_convertvector(Ints(sum), Floats) * row_factor * load_first(factors + c, lanes);
                    if (biases) y += load_first(biases + c, lanes);
                    store_first(target + r * pitch + c, y, lanes), prefetch(target, r * pitch + c + ahead);
                }
            });
        };

        for (Index p = panels * part / parts; p < panels * (part + 1) / parts; p++)
            specialized((p + 1) * COLUMNS <= N, [&](auto whole) { multiply(b.at(i, p), p * COLUMNS, whole); });
    });
}
