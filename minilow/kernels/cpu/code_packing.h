// Bits to byte codes, and codes to the strips that dot_codes.h takes as its second operand.

inline void widen_bits(WordsIn<2> words, bool is_signed, CodesOut<2> out) {
    const Index R = out.shape[0], K = out.shape[1];
    expect("words", words, {R, word_count(K)});
    expect("out", out, {R, K});
    typedef Word Eight __attribute__((vector_size(32)));
    parallel_runs(R, 0.1 * out.size(), [=](Index begin, Index end) {
        const Word* bits = words.data + begin * word_count(K);
        const Word clear = is_signed ? ~Word(0) : 0;
        for (std::uint8_t *to = out.data + begin * K, *last = out.data + end * K; to < last; to += K)
            for (Index k = 0; k < K; k += 32) {
                // The product sends each of four bits to a byte of its own.
                const Eight ones =
                    ((Eight{} + *bits++) >> Eight{0, 4, 8, 12, 16, 20, 24, 28} & 15) * 0x00204081 & 0x01010101;
                const Eight codes = (clear & ~((ones << 8) - ones)) | ones;
                if (last - (to + k) >= 32) std::memcpy(to + k, &codes, 32);  // the next row overwrites any excess
                else std::memcpy(to + k, &codes, last - (to + k));
            }
    });
}

inline void arrange_codes_into(CodesIn<3> codes, SpanFields span, Edges edges, WordsOut<3> out) {
    const Index G = codes.shape[0], N = codes.shape[1], K = codes.shape[2], strips = ceil_div(N, STRIP_ROWS);
    const CodeBlocks blocks(K, edges);
    const int shift = CodeSpan(span).signing_shift();
    const bool by_rows = K < 2 || codes.stride[2] == 1;
    require(by_rows || N < 2 || codes.stride[1] == 1, "codes must be contiguous along one of their last two axes");
    expect("out", out, {G, strips, blocks.lines * STRIP_ROWS});
    const Index width = by_rows ? 1 : 16, across = ceil_div(strips, width), runs = ceil_div(blocks.count, 16);
    parallel_runs(G * across * runs, 0.2 * codes.size(), [&](Index begin, Index end) {
        for (Index task = begin; task < end; task++) {
            const Index g = task / runs / across, strip = task / runs % across * width;
            const Span rows = {strip * STRIP_ROWS, std::min(N, (strip + width) * STRIP_ROWS)};
            const CodeLines lines(codes.at(g), by_rows ? N : K, by_rows ? K : N, codes.stride[by_rows ? 1 : 2], shift);
            const Index last = std::min(blocks.count, task % runs * 16 + 16);
            Word* copies = nullptr;
            for (Index j = task % runs * 16, copied = j, pitch = 0; j < last; j++) {
                Word* start = out.at(g, strip, blocks.line(j) * STRIP_ROWS);
                const Index quads = blocks.quads(j), first = blocks.edge(j);
                if (by_rows && quads && j == copied) {  // short blocks are copied together until one ends within a quad
                    do copied++;
                    while (copied < last && blocks.edge(copied) - first < 1024 &&
                           (blocks.edge(copied) - first) % 4 == 0);
                    pitch = round_up(blocks.quad(copied) - blocks.quad(j) + 1, 16) + 16;
                    copies = static_cast<Word*>(scratch(STRIP_ROWS * pitch * sizeof(Word)));
                    lines.copy(rows, {first, blocks.edge(copied)}, reinterpret_cast<std::uint8_t*>(copies),
                               pitch * sizeof(Word));
                    std::fill(copies + (rows.end - rows.begin) * pitch, copies + STRIP_ROWS * pitch, 0);
                }
                if (by_rows && quads) {
                    // Four quads move at a time. The next blocks overwrite any excess.
                    const Index room = blocks.line(last) - blocks.line(j) - 1;
                    copy_matrix(copies, 1, pitch, std::min(round_up(quads, 4), room), STRIP_ROWS, start + STRIP_ROWS,
                                STRIP_ROWS);
                    copies += quads;
                } else {
                    lines.interleave({first, blocks.edge(j + 1)}, rows, start + STRIP_ROWS, out.shape[2]);
                }
                for (Index r = rows.begin; r < rows.end; r += STRIP_ROWS, start += out.shape[2])
                    for (Index c = 0; c < STRIP_ROWS; c += LANES) {
                        Ints sums = {};
                        for (Index q = 1; q <= quads; q++) {
                            const Words quad = load<Words>(start + q * STRIP_ROWS + c);
                            sums += neighbour_sums(even_bytes(quad) + odd_bytes(quad));
                        }
                        store(start + c, sums);
                    }
            }
        }
    });
}
