// The sums of exact_sums.h on AMX. A register holds 16 rows of a, or a strip of b just as it is laid out, each to a depth
// of up to 16 quads; or 16 x 16 sums. Registers 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 strips of b.

#ifdef MATRIX_UNIT
class MatrixUnit {
public:
    static constexpr Index ROWS = 16;

    // With few rows or a shallow depth, most of each register would be idle. Short sums do not repay storing it.
    static bool pays(Index height, Runs runs) { return height >= 12 && depth_for(runs) >= 6 && runs.count * runs.quads >= 24; }

    // The rows of a are `stride` words apart, but for gaps, as where a line of pixels ends. A register also takes in
    // what lies in the gaps and after the last row, and those sums are dropped.
    MatrixUnit(RowQuads a, Index height, Index stride, Runs runs) : a(a), stride(stride), runs(runs) {
        for (Index row = 0; row < height; groups++) {
            const Index start = a.offsets[row];
            first_rows[groups] = row;
            for (Index slot = 0; slot < ROWS && row < height; slot++)
                if (a.offsets[row] == start + slot * stride) slots[row++] = groups % 2 * ROWS + slot;
        }
        first_rows[groups] = first_rows[groups + 1] = height;
        struct alignas(64) {
            std::uint8_t palette = 1, reserved[15] = {};
            std::uint16_t bytes[16] = {};
            std::uint8_t rows[16] = {};
        } shapes;
        for (int i = 0; i < 8; i++) {
            shapes.bytes[i] = i == 4 || i == 5 ? 4 * depth : 64;
            shapes.rows[i] = i < 6 ? ROWS : depth;
        }
        sync_with(&shapes);
        _tile_loadconfig(&shapes);
    }

    ~MatrixUnit() { _tile_release(); }  // or every switch of threads would save the registers

    // Multiply all the rows by one or two strips, of which b points at the block's own sums, and call finish(row, sums)
    // on each. start(rows) comes a little earlier. Meanwhile the strips at `next` arrive, if given.
    template <int STRIPS, class Start, class Finish>
    ALWAYS_INLINE void multiply(StripQuads b, int shift, const Word* next, const Start& start, const Finish& finish) const {
        constexpr bool TWO_STRIPS = STRIPS == 2;
        alignas(64) std::int32_t sums[2 * ROWS][TILE_WIDTH];
        alignas(64) Word last[2][ROWS * STRIP_ROWS];
        const Index whole = runs.quads / depth, rest = runs.quads % depth, words = depth * STRIP_ROWS;
        const Word* const quads = b.at + STRIP_ROWS;
        for (int v = 0; rest && v < STRIPS; v++) {
            // The zeros after b's last quads cancel whatever follows a's.
            std::fill_n(last[v], words, 0);
            std::copy_n(quads + v * b.across + whole * words, rest * STRIP_ROWS, last[v]);
        }
        sync_with(last);
        Ints initial[1][STRIPS];
        start_sums(b, shift, initial);
        const auto finish_rows = [&](Span rows) INLINED {
            for (Index row = rows.begin; row < rows.end; row++) {
                Ints totals[STRIPS];
                UNROLL for (int v = 0; v < STRIPS; v++) totals[v] = load<Ints>(sums[slots[row]] + v * LANES) + initial[0][v];
                finish(row, totals);
            }
        };
        const Index fetches = next ? ceil_div(depth, ceil_div(groups, 2)) : 0;  // lines of each strip, at each step
        Span pending = {0, 0};
        for (Index group = 0; group < groups; group += 2) {
            const Span rows = {first_rows[group], first_rows[group + 2]};
            const bool two_groups = group + 1 < groups;
            const Word* const upper = a.at + a.offsets[rows.begin];
            const Word* const lower = two_groups ? a.at + a.offsets[first_rows[group + 1]] : upper;
            const auto step = [&](Index at, const Word* left, const Word* right) INLINED {
                _tile_loadd(4, upper + at, 4 * stride);
                _tile_loadd(6, left, 64);
                _tile_dpbusd(0, 4, 6);
                if (TWO_STRIPS) {
                    _tile_loadd(7, right, 64);
                    _tile_dpbusd(1, 4, 7);
                }
                if (two_groups) {
                    _tile_loadd(5, lower + at, 4 * stride);
                    _tile_dpbusd(2, 5, 6);
                    if (TWO_STRIPS) _tile_dpbusd(3, 5, 7);
                }
                for (Index i = 0; i < fetches; i++, next += STRIP_ROWS)
                    __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + b.across, 0, 2);
            };
            start(rows);
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
            const Word* strip = quads;
            for (Index run = 0; run < runs.count; run++)
                for (Index i = 0; i < whole; i++, strip += words) step(run * runs.jump + i * depth, strip, strip + b.across);
            if (rest) step(whole * depth, last[0], last[1]);
            // The rows before these are finished while the matrix unit works.
            finish_rows(pending);
            sync_with(sums);
            _tile_stored(0, sums[0], sizeof sums[0]);
            if (TWO_STRIPS) _tile_stored(1, sums[0] + LANES, sizeof sums[0]);
            if (two_groups) _tile_stored(2, sums[ROWS], sizeof sums[0]);
            if (two_groups && TWO_STRIPS) _tile_stored(3, sums[ROWS] + LANES, sizeof sums[0]);
            sync_with(sums);
            pending = rows;
        }
        finish_rows(pending);
    }

private:
    const RowQuads a;
    const Index stride;
    const Runs runs;
    const Index depth = depth_for(runs);
    Index groups = 0, first_rows[MOST_TASK_ROWS + 2];  // a group is the rows that share a register
    std::uint8_t slots[MOST_TASK_ROWS];                // each row's place among the sums of two groups

    // Several runs must each be cut evenly, while a single one may end with a shorter step.
    static Index depth_for(Runs runs) {
        if (runs.quads == 0) return 0;
        if (runs.count == 1) return runs.quads % 16 ? ceil_div(runs.quads, ceil_div(runs.quads, 16)) : 16;
        Index depth = 16;
        while (runs.quads % depth) depth--;
        return depth;
    }

    // GCC does not know that the instructions of AMX read and write memory.
    static ALWAYS_INLINE void sync_with([[maybe_unused]] const void* memory) { asm("" : : "r"(memory) : "memory"); }
};
#endif
