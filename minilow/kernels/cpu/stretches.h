// Walking over windows in runs that read alike, so that a kernel's inner loop has no edges to mind.

struct Read {
    Index tap, pixel;  // both numbered row by row
};

// `count` windows of one row, `spread` apart, in which the same taps are in the image. The reads are the first one's.
// Those of the next are `stride` pixels on.
struct Stretch {
    Index image, row, column, count;
    const Read *begin, *end;
};

// Call body(first, R) on groups of R items, at most MOST, that cover those from `begin` to `end`.
template <int MOST, class Body>
ALWAYS_INLINE void in_groups(Index begin, Index end, const Body& body) {
    for (; begin + MOST <= end; begin += MOST) body(begin, std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) in_groups<MOST - 1>(begin, end, body);
}

enum TapOrder { BY_ROWS, BY_COLUMNS };

// Call body(stretch) for all the windows of B images. The axes may be transposed.
template <class Body>
inline void each_stretch(const Window& w, TapOrder order, Index B, double cycles, const Body& body) {
    struct Run {
        Index column, count;
        std::vector<Read> reads;
    };
    if (B == 0) return;
    std::vector<Run> runs;
    std::vector<Read> reads;
    const auto same_tap = [](Read a, Read b) { return a.tap == b.tap; };
    for (Index phase = 0; phase < std::min(w.h.spread, w.h.count); phase++)
        for (Index column = phase; column < w.h.count; column += w.h.spread) {
            reads.clear();
            for (Index t = 0; t < w.h.ksize; t++)
                if (const Index pixel = place(w.h, column, t); pixel >= 0) reads.push_back({t, pixel});
            Run* last = column == phase || runs.back().count == 256 ? nullptr : &runs.back();
            if (last && std::equal(reads.begin(), reads.end(), last->reads.begin(), last->reads.end(), same_tap))
                last->count++;
            else runs.push_back({column, 1, reads});
        }
    const Index each_row = runs.size();
    parallel_runs(B * w.v.count * each_row, cycles, [&](Index begin, Index end) {
        Read *first = static_cast<Read*>(scratch((w.taps + w.v.ksize) * sizeof(Read))), *down = first + w.taps;
        for (Index n = begin; n < end; n++) {
            const Index row = n / each_row % w.v.count;
            const Run& run = runs[n % each_row];
            Index lines = 0;
            for (Index u = 0; u < w.v.ksize; u++)
                if (const Index y = place(w.v, row, u); y >= 0) down[lines++] = {u * w.h.ksize, y * w.h.size};
            const Index across = run.reads.size();
            for (Index u = 0; u < lines; u++)
                for (Index t = 0; t < across; t++)
                    first[order == BY_ROWS ? u * across + t : t * lines + u] = {down[u].tap + run.reads[t].tap,
                                                                                down[u].pixel + run.reads[t].pixel};
            body(Stretch{n / each_row / w.v.count, row, run.column, run.count, first, first + lines * across});
        }
    });
}
