// Two sums per column over many rows, the same at any thread count and accurate at any length.

// sum_run(top, end, first, second) sets C floats of each sum to that of at most 32 rows. Those move into doubles,
// which are kept for each of a fixed number of blocks and added in order at the end.
template <class SumRun>
inline void sum_in_runs(Index R, Index C, double cycles, View<double, 2> out, const SumRun& sum_run) {
    constexpr Index RUN = 32, MAX_BLOCKS = 32;
    const Index height = round_up(std::max<Index>(ceil_div(R, MAX_BLOCKS), 2 * RUN), RUN), blocks = ceil_div(R, height);
    std::vector<double> totals(blocks * 2 * C);
    parallel(blocks, cycles, [&](Index block) {
        float* sums = static_cast<float*>(scratch(2 * C * sizeof(float)));
        double* total = totals.data() + block * 2 * C;
        for (Index top = block * height; top < std::min(R, (block + 1) * height); top += RUN) {
            sum_run(top, std::min(R, top + RUN), sums, sums + C);
            for (Index c = 0; c < 2 * C; c++) total[c] += sums[c];
        }
    });
    std::fill_n(out.data, 2 * C, 0.0);
    for (Index block = 0; block < blocks; block++)
        for (Index c = 0; c < 2 * C; c++) out.data[c] += totals[block * 2 * C + c];
}

// The same, where add_row(r, first, second) adds one row.
template <class AddRow>
inline void sum_in_blocks(Index R, Index C, double cycles, View<double, 2> out, const AddRow& add_row) {
    sum_in_runs(R, C, cycles, out, [&](Index top, Index end, float* first, float* second) {
        std::fill_n(first, 2 * C, 0.0f);
        for (Index r = top; r < end; r++) add_row(r, first, second);
    });
}
