// Integers x integers. K is cut into blocks whose sums fit 32 bits: the caller's, which have scales, or else even ones.
//
// b is laid out beforehand in strips of signed bytes, where each block starts with its rows' sums. a is unfolded a
// piece at a time into the cache, minus a shift that suits the instructions, which those sums make good.
// The family's Multiplier does the arithmetic, on tiles of CODE_ROWS rows of a by CODE_STRIPS strips of b:
//   Multiplier(a's span, b's greatest magnitude).shift
//   prepare(a, words)                     may rework the packed piece of a, which has room for PLANES times its size
//   widen(b, words, to)                   if is_wide(), writes two planes of b for the method WIDENED
//   with_method(body)                     calls body with the Method for these codes, as a constant
//   add<method>(a, b, quads, sums)        adds the products to sums[row][vector]

#include "code_task.h"
#include "matrix_unit.h"
#include "exact_sums.h"
#include "scaled_blocks.h"
#include "sign_look_ups.h"
#include "winograd.h"

// Call task(matrix, rows, columns) on pieces of M rows by all the columns, whose heights are multiples of `unit`.
template <class Task>
inline void each_task(const CodeProduct& p, Index M, Index unit, Index most_rows, Index most_columns, const Task& task) {
    const Index G = p.out.shape[0], N = p.out.shape[2];
    const double cycles = double(G) * (p.out.shape[1] + 4) * round_up(N, STRIP_ROWS) * (p.blocks.lines + 8) / (1.5 * LANES);
    const Index fewest = ceil_div(M, most_rows / unit * unit),
                even = fewest > 1 ? round_up(fewest, threads_for(cycles)) : 1;
    const Index height = round_up(ceil_div(M, even), unit), down = ceil_div(M, height);
    const Index least = ceil_div(N, most_columns), parts = least * parts_for(G * down * least, N / TILE_WIDTH, cycles);
    const Index width = round_up(ceil_div(N, parts), TILE_WIDTH), across = ceil_div(N, width);
    parallel_runs(G * down * across, cycles, [&](Index begin, Index end) {
        for (Index i = begin; i < end; i++) {
            const Index top = i % down * height, left = i / down % across * width;
            task(i / (down * across), Span{top, std::min(M, top + height)}, Span{left, std::min(N, left + width)});
        }
    });
}

inline void dot_codes(CodesIn<5> a, Axes axes, bool transposed, int fill, SpanFields a_span, WordsIn<3> b,
                      SpanFields b_span, MaybeIn<1> a_zero, MaybeIn<2> b_zero, int wrap, Edges edges,
                      MaybeIn<3> a_blocks, MaybeIn<3> b_blocks, In<2> a_factor, In<2> b_factor, MaybeIn<2> bias,
                      Out<3> out) {
    const Window w(axes);
    const Index G = a.shape[0], windows = a.shape[1] * w.count, length = w.taps * a.shape[4];
    const Index M = transposed ? length : windows, K = transposed ? windows : length, N = out.shape[2];
    const CodeBlocks blocks(K, edges);
    expect("a", a, {G, a.shape[1], w.v.size, w.h.size, a.shape[4]}, ROWS);
    expect("b", b, {G, ceil_div(N, STRIP_ROWS), blocks.lines * STRIP_ROWS});
    expect("a_zero", a_zero, {1});
    expect("out", out, {G, M, N}, ROWS);
    const double zero = a_zero ? *a_zero.data : 0;
    require(std::abs(zero) <= 255 && std::abs(double(fill)) <= 255, "a_zero and fill must be within 255 of 0");
    const CodeProduct p = {a,
                           w,
                           transposed,
                           int(zero) + fill,
                           CodeSpan(a_span),
                           b,
                           CodeSpan(b_span),
                           blocks,
                           zero,
                           broadcast("b_zero", b_zero, {G, N}),
                           broadcast("a_blocks", a_blocks, {G, M, blocks.count}),
                           broadcast("b_blocks", b_blocks, {G, blocks.count, N}),
                           broadcast("a_factor", a_factor, {G, M}),
                           broadcast("b_factor", b_factor, {G, N}),
                           broadcast("bias", bias, {G, N}),
                           out,
                           wrap};
    require(0 <= wrap && wrap <= (edges ? 0 : 32), "wrap must be from 0 to 32, and 0 with edges");
    expect("b_blocks", p.b_blocks, p.b_blocks.shape, ROWS);
    require(edges.given == a_blocks.given && edges.given == b_blocks.given,
            "edges, a_blocks and b_blocks must come together");
    require(!edges || !(a_zero || p.shifts_b()), "with edges, there must be no zeros, and b's codes must be below 128");
    if (out.size() == 0) return;

#ifdef SIGN_LOOK_UPS
    const bool signs = p.b_span.low == -1 && p.b_span.high == 1 && a.shape[4] % 8 == 0;
    if (signs && p.shares_pixels() && p.is_plain() && M >= 32 && N >= 32 && look_ups_pay())
        if (const auto indices = sign_indices(b, N, blocks.quads(0)); !indices.empty())  // tables take 8 bytes a code
            return each_task(p, M, CODE_ROWS, std::clamp<Index>(196608 / K, 32, MOST_TASK_ROWS), 4096,
                             [&](auto... place) { SignTask(p, place...).run(indices.data()); });
#endif
#ifdef WINOGRAD
    if (WinogradTask::pays(p))
        return each_task(p, WinogradTask::squares(p), CODE_ROWS, WinogradTask::MOST_SQUARES, N,
                         [&](auto... place) { WinogradTask(p, place...).run(); });
#endif
    // Unfolding across windows pays for long pieces of each. Totals, where there are any, must stay in the cache.
    const Index unit = transposed ? STRIP_ROWS : edges ? BLOCK_ROWS : ROW_UNIT;
    const Index most_rows = edges && !transposed ? 128 : MOST_TASK_ROWS;
    const Index most_columns = blocks.count == 1 && !edges ? 4096 : transposed ? 256 : 1024;
    each_task(p, M, unit, most_rows, most_columns,
              [&](auto... place) { edges ? ScaledTask(p, place...).run() : ExactTask(p, place...).run(); });
}
