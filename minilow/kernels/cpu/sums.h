// Passes over a dense (R, C) matrix with values for each column, and sums down the columns that are the same at any
// thread count and accurate at any length.

constexpr Index SUM_RUN = 32;

// sum_run(top, end, sums) sets C floats for each row of `out` to the sums over at most SUM_RUN rows, and may use `room`
// floats after those. They move into doubles, which are kept for each of a fixed number of blocks and added in order.
template <class SumRun>
inline void sum_in_runs(Index R, double cycles, View<double, 2> out, const SumRun& sum_run, Index room = 0) {
    constexpr Index MAX_BLOCKS = 32;
    const Index height = round_up(std::max<Index>(ceil_div(R, MAX_BLOCKS), 2 * SUM_RUN), SUM_RUN);
    const Index blocks = ceil_div(R, height), size = out.size(), pitch = round_up(size, 8) + 8;  // no shared lines
    std::vector<double> totals(blocks * pitch);
    parallel_runs(blocks, cycles, [&](Index first, Index last) {
        float* sums = static_cast<float*>(scratch((size + room) * sizeof(float)));
        for (Index top = first * height; top < std::min(R, last * height); top += SUM_RUN) {
            double* total = totals.data() + top / height * pitch;
            sum_run(top, std::min(R, top + SUM_RUN), sums);
            for (Index c = 0; c < size; c++) total[c] += sums[c];
        }
    });
    std::fill_n(out.data, size, 0.0);
    for (Index block = 0; block < blocks; block++)
        for (Index c = 0; c < size; c++) out.data[c] += totals[block * pitch + c];
}

// Set SUMS rows of C floats to sums over the rows from `top` to `end`, in registers. columns(c, n) is called for the n
// columns from c on, and returns add(their first element, ahead, the SUMS vectors to add to). The strips go down the
// rows, so `add` should fetch the elements at `ahead`, which passes through the next rows in the order of memory.
template <int SUMS, class Columns>
ALWAYS_INLINE void sum_strips(Index top, Index end, Index C, float* out, const Columns& columns) {
    in_strips(C, [&](Index c, auto vectors) INLINED {
        constexpr int V = decltype(vectors)::value;
        const Index n = V > 1 ? LANES : C - c;
        Floats sums[V][SUMS] = {};
        decltype(columns(c, n)) add[] = {columns(c, n), columns(c + (V > 1) * LANES, n), columns(c + (V > 1) * 2 * LANES, n),
                                         columns(c + (V > 1) * 3 * LANES, n)};
        Index ahead = end * C + c * (end - top);
        for (Index r = top; r < end; r++)
            UNROLL for (int v = 0; v < V; v++, ahead += LANES) add[v](r * C + c + v * LANES, ahead, sums[v]);
        UNROLL for (int v = 0; v < V; v++)
            UNROLL for (int s = 0; s < SUMS; s++) store_first(out + s * C + c + v * LANES, sums[v][s], n);
    });
}

// Call body(element's index, first column, how many columns are left) on every vector of some rows.
template <class Body>
ALWAYS_INLINE void each_vector_of(Span rows, Index C, const Body& body) {
    const Body local = body;  // a copy that no store can alias
    const Index whole = C - C % LANES;
    for (Index at = rows.begin * C; at < rows.end * C; at += C) {
        for (Index c = 0; c < whole; c += LANES) local(at + c, c, LANES);
        if (whole < C) local(at + whole, whole, C - whole);
    }
}

// The same for all R rows, on all the threads.
template <class Body>
inline void each_vector(Index R, Index C, double cycles, const Body& body) {
    parallel_runs(R, cycles, [&](Index begin, Index end) { each_vector_of({begin, end}, C, body); });
}

// What sum_strips gives, for terms that leave no registers to keep the sums in. body(element's index, first column,
// how many columns are left, terms) sets SUMS vectors of terms.
template <int SUMS, class Body>
inline void sum_by_rows(Index R, double cycles, View<double, 2> out, const Body& body) {
    const Index C = out.shape[1];
    sum_in_runs(R, cycles, out, [&](Index top, Index end, float* sums) {
        std::fill_n(sums, SUMS * C, 0.0f);
        each_vector_of({top, end}, C, [=](Index at, Index c, Index n) INLINED {
            Floats terms[SUMS];
            body(at, c, n, terms);
            UNROLL for (int s = 0; s < SUMS; s++) store_first(sums + s * C + c, load_first(sums + s * C + c, n) + terms[s], n);
        });
    });
}
