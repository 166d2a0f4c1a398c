// A task of dot_codes.h without block scales. Each block's sum has 32 bits, and blocks are added in doubles, exactly.

// Add the products of R rows of a by V vectors of b over one block.
template <Method METHOD, bool FETCH = false, int R, int V>
ALWAYS_INLINE void add_runs(const Multiplier& multiplier, RowQuads a, StripQuads b, Runs runs, Ints (&sums)[R][V]) {
    for (Index i = 0; i < runs.count; i++) {
        multiplier.add<METHOD, FETCH>(a, b, runs.quads, sums);
        a.at += runs.jump, b.at += runs.quads * b.step, b.ahead += runs.quads * b.pace;
    }
}

// The sums of R rows of a by V vectors of b over one block. If `SUMMED`, b points at the block's own sums.
template <int R, int V, Method METHOD, bool SUMMED, bool FETCH = false>
ALWAYS_INLINE void sum_rows(const Multiplier& multiplier, RowQuads a, StripQuads b, Runs runs,
                            std::int32_t (*out)[TILE_WIDTH]) {
    Ints sums[R][V];
    start_sums(b, SUMMED ? multiplier.shift : 0, sums);
    b.at += SUMMED * STRIP_ROWS;
    add_runs<METHOD, FETCH>(multiplier, a, b, runs, sums);
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < TILE_WIDTH / LANES; v++) store(out[r] + v * LANES, v < V ? sums[r][v] : Ints{});
}

// Unless `SUMMED`, b has been widened if the multiplier is wide.
template <bool SUMMED = true>
__attribute__((noinline)) inline void sum_tile(const Multiplier& multiplier, RowQuads a, StripQuads b, Runs runs,
                                               Index rows, Index columns, TileSums& out) {
    multiplier.with_method([&](auto method) INLINED {
        specialized(columns > TILE_WIDTH / 2, [&](auto whole) INLINED {
            constexpr int V = TILE_WIDTH / LANES / (whole ? 1 : 2), R = CODE_ROWS;
            constexpr Method METHOD = method == WIDE && !SUMMED ? WIDENED : method;
            if constexpr (Multiplier::FETCHES && SUMMED && whole) {
                if (b.pace && rows == R) return sum_rows<R, V, METHOD, true, true>(multiplier, a, b, runs, out);
                if (b.pace && rows == R - 1) return sum_rows<R - 1, V, METHOD, true, true>(multiplier, a, b, runs, out);
            }
            if (3 * rows > R) return sum_rows<R, V, METHOD, SUMMED>(multiplier, a, b, runs, out);
            for (Index r = 0; r < rows; r++) sum_rows<1, V, METHOD, SUMMED>(multiplier, a.moved(0, r), b, runs, out + r);
        });
    });
}

class ExactTask : CodeTask {
public:
    ExactTask(const CodeProduct& product, Index g, Span rows, Span columns) : CodeTask(product, g, rows, columns) {
        const Index margins = p.is_plain() ? 0 : 2 * pitch + padded, kept = p.blocks.count > 1 ? height * pitch : 0;
        const Index strips = widens ? std::min(round_up(width, TILE_WIDTH), column_run(0, 1)) / STRIP_ROWS : 0;
        b_sums = start<double>(margins + kept + strips * p.blocks.quads(0) * STRIP_ROWS);
        widened = reinterpret_cast<Word*>(b_sums + margins + kept);
        if (p.is_plain()) return;
        b_shifts = b_sums + pitch, a_sums = b_shifts + pitch, totals = a_sums + padded;
        std::fill_n(b_sums, margins + kept, 0.0);
        for (Index c = 0; c < width; c++)
            b_shifts[c] = p.b_span.signing_shift() - (p.b_zero ? double(*p.b_zero.at(g, left + c)) : 0);
    }

    void run() {
        for (Index block = 0; block < p.blocks.count; block++) {
            const RowQuads a = pack(block, block + 1);
            const Runs runs = runs_of(block);
            const bool plain = p.is_plain();
            if (!plain) add_margins(a, runs, block);
#ifdef MATRIX_UNIT
            if (MatrixUnit::pays(height, runs) && !(plain && p.wrap)) {
                run_on_matrix_unit(a, runs, block);
                continue;
            }
#endif
            if (Multiplier::FETCHES && plain && width * p.blocks.lines > 65536 && height >= 4 * CODE_ROWS) return run_long(a, runs);
            const bool direct = plain && widens == multiplier.is_wide() && has_usual_factors();
            each_column_run(column_run(0, 1), [&](Span columns) INLINED {
                if (widens) widen_b(columns, block);
                if (!direct) return run_tiles(a, runs, block, {0, height}, columns, columns.begin);
                const Index rows = height - height % CODE_ROWS, end = columns.end - (columns.end - columns.begin) % TILE_WIDTH;
                multiplier.with_method([&](auto method) INLINED {
                    specialized(p.is_unscaled(), [&](auto unscaled) INLINED {
                        write_tiles<decltype(method)::value == WIDE ? WIDENED : decltype(method)::value, unscaled>(a, runs, {columns.begin, end});
                    });
                });
                run_tiles(a, runs, block, {0, rows}, {end, columns.end}, columns.begin);
                run_tiles(a, runs, block, {rows, height}, columns, columns.begin);
            });
        }
    }

private:
    // The sum of each row of the packed b, and what its codes lack; the sum of each row of a, less its zero; and the
    // blocks so far, `pitch` to a row.
    double *b_sums, *b_shifts = nullptr, *a_sums = nullptr, *totals = nullptr;
    // With enough rows to pay for it, a run of b's strips is widened once. Each has two planes, less its sums.
    const bool widens = multiplier.is_wide() && height > 2 * CODE_ROWS;
    Word* widened;

    StripQuads widened_strips(Index offset, Index block) const {
        const Index plane = p.blocks.quads(block) * STRIP_ROWS;
        return {widened + offset / STRIP_ROWS * 2 * plane, STRIP_ROWS, 2 * plane, plane};
    }

    void widen_b(Span columns, Index block) const {
        const Index plane = p.blocks.quads(block) * STRIP_ROWS;
        for (Index c = columns.begin; c < columns.end; c += STRIP_ROWS)
            Multiplier::widen(column_of_b(c, block).at + STRIP_ROWS, plane,
                              widened + (c - columns.begin) / STRIP_ROWS * 2 * plane);
    }

    void sum_widened(RowQuads a, Runs runs, Index block, Index rows, Index c, Index offset, TileSums& sums) const {
        const Index count = std::min(TILE_WIDTH, width - c);
        sum_tile<false>(multiplier, a, widened_strips(offset, block), runs, rows, count, sums);
        const StripQuads own = column_of_b(c, block);
        for (int v = 0; multiplier.shift && v * LANES < count; v++)
            for (Index r = 0; r < rows; r++)
                store(sums[r] + v * LANES, load<Ints>(sums[r] + v * LANES) + Ints(own.vector(v)) * multiplier.shift);
    }

    // Take any tiles by way of memory. `first` is the column at which the widened strips start.
    __attribute__((noinline)) void run_tiles(RowQuads a, Runs runs, Index block, Span rows, Span columns, Index first) const {
        const bool plain = p.is_plain(), last = block + 1 == p.blocks.count;
        if (columns.begin == columns.end) return;
        each_row_tile(rows, CODE_ROWS, columns, block, block + 1, [&](Index row) INLINED {
            const Index tall = std::min<Index>(CODE_ROWS, height - row);
            for (Index c = columns.begin; c < columns.end; c += TILE_WIDTH) {
                const Index count = std::min(TILE_WIDTH, width - c);
                if (last) fetch_output(row, tall, c);
                alignas(64) TileSums sums;
                if (widens) sum_widened(a.moved(0, row), runs, block, tall, c, c - first, sums);
                else sum_tile(multiplier, a.moved(0, row), column_of_b(c, block), runs, tall, count, sums);
                if (plain) write_sums(sums, row, tall, c);
                for (Index r = 0; !plain && r < tall; r++)
                    last ? write_total(sums[r], row + r, c, count) : add_to_totals(sums[r], row + r, c, count);
            }
        });
    }

    bool has_usual_factors() const {
        bool usual = !p.wrap;
        for (Index r = 0; r < (p.a_factor.stride[1] ? height : 1); r++) usual &= !(std::abs(*p.a_factor.at(g, top + r)) >= VAST);
        return usual;
    }

    // Take the full tiles from the registers straight to the result, since with few terms all else tells.
    template <Method METHOD, bool UNSCALED>
    __attribute__((noinline)) void write_tiles(RowQuads a, Runs runs, Span columns) const {
        constexpr int V = TILE_WIDTH / LANES;
        const Multiplier local = multiplier;  // what is read goes to locals, which no store can alias
        const Index down = p.out.stride[1], next = p.a_factor.stride[1];
        const float* const of_a = p.a_factor.at(g, top);
        const ResultRow first = output(0);
        const StripQuads strips = column_of_b(columns.begin, 0);
        const StripQuads quads = METHOD == WIDENED ? widened_strips(0, 0) : strips.moved(STRIP_ROWS);
        each_row_tile({0, height - height % CODE_ROWS}, CODE_ROWS, columns, 0, 1, [&](Index row) INLINED {
            StripQuads own = strips, b = quads;
            float* out = first.out + row * down + columns.begin;
            for (Index c = columns.begin; c < columns.end; c += TILE_WIDTH, out += TILE_WIDTH) {
                Ints sums[CODE_ROWS][V];
                start_sums(own, local.shift, sums);
                add_runs<METHOD>(local, a.moved(0, row), b, runs, sums);
                float* line = out;
                UNROLL for (int r = 0; r < CODE_ROWS; r++, line += down) {
                    UNROLL for (int i = 0; i < TILE_WIDTH; i += 16) prefetch(line, CODE_ROWS * down + i);
                    const float factor = of_a[(row + r) * next];
                    UNROLL for (int v = 0; v < V; v++) {
                        const Index at = c + v * LANES;
                        const Floats y = __builtin_convertvector(sums[r][v], Floats);
                        store(line + v * LANES, UNSCALED ? y : y * factor * load(first.factors + at) + load(first.biases + at));
                    }
                }
                own.at += CODE_STRIPS * own.across, b.at += CODE_STRIPS * b.across;
            }
        });
    }

    // For weights that outgrow the cache. Between them, a column's tiles, of nearly equal heights, fetch the next column.
    void run_long(RowQuads a, Runs runs) const {
        const Index tiles = ceil_div(height, CODE_ROWS), bytes = TILE_WIDTH * p.blocks.lines * sizeof(Word);
        for (Index c = 0; c < width; c += TILE_WIDTH)
            for (Index tile = 0, row = 0, rows; tile < tiles; tile++, row += rows) {
                rows = height / tiles + (tile < height % tiles);
                StripQuads b = column_of_b(c, 0);
                b.ahead = std::uintptr_t(b.at) + bytes + bytes * tile / tiles, b.pace = ceil_div(TILE_WIDTH * sizeof(Word), tiles);
                fetch_output(row, rows, c);
                alignas(64) TileSums sums;
                sum_tile(multiplier, a.moved(0, row), b, runs, rows, std::min(TILE_WIDTH, width - c), sums);
                write_sums(sums, row, rows, c);
            }
    }

#ifdef MATRIX_UNIT
    __attribute__((noinline)) void run_on_matrix_unit(RowQuads a, Runs runs, Index block) const {
        const Index stride = row_stride(block);
        const bool plain = p.is_plain(), last = block + 1 == p.blocks.count, outgrows_cache = p.out.size() > 65536;
        Index offsets[MOST_TASK_ROWS];
        if (p.transposed) {  // a was packed as strips, and the matrix unit wants rows
            alignas(64) Word strip[CodeBlocks::WHOLE / 4 * STRIP_ROWS];
            for (Index r = 0; r < height; r++) offsets[r] = r * stride;
            for (Index r = 0; r < height; r += STRIP_ROWS) {
                Word* const rows = const_cast<Word*>(a.at) + r * stride;
                std::copy_n(rows, runs.quads * STRIP_ROWS, strip);
                copy_matrix(strip, 1, STRIP_ROWS, STRIP_ROWS, runs.quads, rows, stride);
            }
            a = {a.at, 1, offsets};
        }
        const MatrixUnit unit(a, height, stride, runs);
        const ResultRow first = output(0);  // what is read goes to locals, which no store can alias
        const float* const of_a = p.a_factor.at(g, top);
        const Index down = p.out.stride[1], next_factor = p.a_factor.stride[1];
        for (Index c = 0; c < width; c += TILE_WIDTH) {
            const Index count = std::min(TILE_WIDTH, width - c);
            const Word* const next = c + TILE_WIDTH < width ? column_of_b(c + TILE_WIDTH, block).at : nullptr;
            const auto start = [&](Span rows) INLINED {
                if (last && outgrows_cache) fetch_output(rows.begin, rows.end - rows.begin, c);
            };
            specialized(count > STRIP_ROWS, [&](auto two_strips) INLINED {
                constexpr int STRIPS = two_strips ? 2 : 1;
                const auto finish = [&](Index r, const Ints (&sums)[STRIPS]) INLINED {
                    if (plain) {
                        const ResultRow row = {of_a[r * next_factor], first.out + r * down, first.factors, first.biases, first.width};
                        UNROLL for (int v = 0; v < STRIPS; v++) row.write(c + v * LANES, __builtin_convertvector(sums[v], Floats));
                        return;
                    }
                    std::int32_t line[TILE_WIDTH];
                    UNROLL for (int v = 0; v < STRIPS; v++) store(line + v * LANES, sums[v]);
                    last ? write_total(line, r, c, count) : add_to_totals(line, r, c, count);
                };
                unit.multiply<STRIPS>(column_of_b(c, block), multiplier.shift, next, start, finish);
            });
        }
    }
#endif

    ALWAYS_INLINE void add_to_totals(const std::int32_t* sums, Index r, Index c, Index columns) const {
        double* __restrict kept = totals + r * pitch + c;
        for (Index i = 0, end = round_up(columns, STRIP_ROWS); i < end; i++) kept[i] += sums[i];
    }

    ALWAYS_INLINE void write_total(const std::int32_t* sums, Index r, Index c, Index columns) const {
        const double of_a = a_sums[r], a_zero = p.a_zero, period = double(Index(1) << p.wrap);
        const ResultRow row = output(r);
        for (const Index end = c + columns; c < end; c += STRIP_ROWS, sums += STRIP_ROWS) {
            double total[STRIP_ROWS];
            float rounded[STRIP_ROWS];
            for (int i = 0; i < STRIP_ROWS; i++) total[i] = sums[i] - a_zero * b_sums[c + i] + b_shifts[c + i] * of_a;
            if (p.blocks.count > 1)
                for (int i = 0; i < STRIP_ROWS; i++) total[i] += totals[r * pitch + c + i];
            if (p.wrap)
                for (double& sum : total) sum -= period * __builtin_floor(sum * (1 / period) + 0.5);
            for (int i = 0; i < STRIP_ROWS; i++) rounded[i] = float(total[i]);
            for (Index i = 0; i < STRIP_ROWS && c + i < end; i += LANES) row.write(c + i, load(rounded + i));
        }
    }

    // Add up the codes of each row of a and of b, by which the other's zero is multiplied.
    void add_margins(RowQuads a, Runs runs, Index block) {
        for (Index c = 0; p.a_zero && c < width; c++) b_sums[c] += std::int32_t(column_of_b(c, block).at[c % STRIP_ROWS]);
        alignas(64) Word ones[2 * STRIP_ROWS] = {};  // a strip that never moves on, with sums of 0
        std::fill_n(ones + STRIP_ROWS, STRIP_ROWS, 0x01010101);
        const double lacking = (p.blocks.edge(block + 1) - p.blocks.edge(block)) * (multiplier.shift - p.a_zero);
        for (Index row = 0; p.shifts_b() && row < height; row += CODE_ROWS) {
            const Index rows = std::min<Index>(CODE_ROWS, height - row);
            alignas(64) TileSums sums;
            sum_tile(multiplier, a.moved(0, row), {ones, 0, 0}, runs, rows, 1, sums);
            for (Index r = 0; r < rows; r++) a_sums[row + r] += sums[r][0] + lacking;
        }
    }
};
