// Real x real with one accumulator per result, updated by a fused multiply-add for each k in turn. Vectors run
// across results, and a block of k resumes from the stored sums, so blocking changes no bit.

constexpr Index TILE_COLUMNS = 2 * LANES, DEPTH = 256;

// out[rows][columns] += a (rows x depth, strided) times a packed panel b (depth x TILE_COLUMNS).
template <int R>
inline void ordered_tile(const float* a, Index row_stride, Index step, const float* b, Index depth, bool resume,
                         float* out, Index out_stride, Index rows, Index columns) {
    if constexpr (R > 1)
        if (rows < R) return ordered_tile<R - 1>(a, row_stride, step, b, depth, resume, out, out_stride, rows, columns);
    Floats sums[R][2];
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < 2; v++)
            sums[r][v] = resume ? load_first(out + r * out_stride + v * LANES, columns - v * LANES) : Floats{};
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; k++, a += step, b += TILE_COLUMNS) {
        const Floats left = load(b), right = load(b + LANES);
        UNROLL for (int r = 0; r < R; r++) {
            const Floats value = splat(a[r * row_stride]);
            sums[r][0] = fused(value, left, sums[r][0]);
            sums[r][1] = fused(value, right, sums[r][1]);
        }
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < 2; v++)
            store_first(out + r * out_stride + v * LANES, sums[r][v], columns - v * LANES);
}

inline void dot_ordered(In<3> a, In<3> b, bool accumulate, Out<3> out) {
    const Index B = a.shape[0], M = a.shape[1], K = a.shape[2], N = b.shape[1];
    expect("b", b, {B, N, K}, STRIDED);
    expect("out", out, {B, M, N}, ROWS);
    if (out.size() == 0) return;
    const double cycles = double(B) * M * round_up(N, TILE_COLUMNS) * (K + 4) / (2 * LANES);
    // A task packs its own piece of b, so rows are split between tasks only when columns are too few.
    const Index least = ceil_div(N, 256), parts = least * parts_for(B * least, N / 64, cycles);
    const Index width = round_up(ceil_div(N, parts), TILE_COLUMNS), across = ceil_div(N, width);
    const Index height = round_up(ceil_div(M, parts_for(B * across, M, cycles)), ORDERED_ROWS);
    const Index down = ceil_div(M, height);
    parallel(B * across * down, cycles, [&](Index task) {
        const Index i = task / (across * down), left = task % across * width, top = task / across % down * height;
        const Index columns = std::min(width, N - left), bottom = std::min(M, top + height);
        constexpr Index A_STRIDE = DEPTH + 16;  // not a power of two, which would crowd a few cache sets
        float* panels = static_cast<float*>(scratch((width * DEPTH + 8 * ORDERED_ROWS * A_STRIDE) * sizeof(float)));
        float* a_block = panels + width * DEPTH;
        Index k = 0;
        do {
            const Index depth = std::min(DEPTH, K - k);
            for (Index c = 0; c < columns; c += TILE_COLUMNS) {
                if (columns - c < TILE_COLUMNS) std::fill_n(panels + c * depth, depth * TILE_COLUMNS, 0.0f);
                copy_matrix(b.at(i, left + c, k), b.stride[2], b.stride[1], depth, std::min(TILE_COLUMNS, columns - c),
                            panels + c * depth, TILE_COLUMNS);
            }
            for (Index block = top; block < bottom; block += 8 * ORDERED_ROWS) {
                const Index rows = std::min<Index>(8 * ORDERED_ROWS, bottom - block);
                const float* source = a.at(i, block, k);
                Index row_stride = a.stride[1], step = a.stride[2];
                if (std::abs(step) > 16) {  // a new cache line at every k
                    copy_matrix(source, row_stride, step, rows, depth, a_block, A_STRIDE);
                    source = a_block, row_stride = A_STRIDE, step = 1;
                }
                for (Index r = 0; r < rows; r += ORDERED_ROWS)
                    for (Index c = 0; c < columns; c += TILE_COLUMNS)
                        ordered_tile<ORDERED_ROWS>(source + r * row_stride, row_stride, step, panels + c * depth, depth,
                                                   accumulate || k, out.at(i, block + r, left + c), out.stride[1],
                                                   rows - r, columns - c);
            }
        } while ((k += DEPTH) < K);
    });
}
