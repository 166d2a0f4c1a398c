// Real x real with one accumulator per result, updated by a fused multiply-add for each k in turn. Vectors run
// across results, and a block of k resumes from the stored sums, so blocking changes no bit.

constexpr Index TILE_COLUMNS = 2 * LANES, DEPTH = 256;

// The offsets of a strided axis, in place of a table.
struct Every {
    Index step;
    Index operator[](Index i) const { return i * step; }
};

// One block of k of a product. Element (r, k) of its first operand is a[rows[r] + terms[k]], which describes a
// strided matrix, the windows of an image, and their transpose. Row r of the result is at out + out_rows[r].
template <class Offsets>
struct OrderedBlock {
    const float* a;
    Offsets rows, terms;
    Index depth;
    const float* panels;  // the second operand, as (depth, TILE_COLUMNS) for each run of that many columns
    bool resume;
    const float* bias;  // added last, unless it is null
    float* out;
    Offsets out_rows;

    void multiply(Index top, Index height, Index width) const {
        for (Index r = top; r < height; r += ORDERED_ROWS)
            for (Index c = 0; c < width; c += TILE_COLUMNS)
                if (width - c > LANES) tile<ORDERED_ROWS, 2>(r, c, height - r, width - c);
                else tile<ORDERED_ROWS, 1>(r, c, height - r, width - c);
    }

    template <int R, int V>
    __attribute__((noinline)) void tile(Index top, Index left, Index height, Index width) const {
        if constexpr (R > 1)
            if (height < R) return tile<R - 1, V>(top, left, height, width);
        const float *lines[R], *b = panels + left * depth;
        Floats sums[R][V];
        UNROLL for (int r = 0; r < R; r++) {
            lines[r] = a + rows[top + r];
            asm("" : "+r"(lines[r]));  // or GCC adds the two again for each term, and runs out of registers
            UNROLL for (int v = 0; v < V; v++) {
                const float* kept = out + out_rows[top + r] + left + v * LANES;
                sums[r][v] = resume ? load_first(kept, width - v * LANES) : (prefetch(kept, 0), Floats{});
            }
        }
        _Pragma("GCC unroll 2") for (Index k = 0; k < depth; k++, b += TILE_COLUMNS)
            UNROLL for (int r = 0; r < R; r++) {
                const Floats value = splat(lines[r][terms[k]]);
                UNROLL for (int v = 0; v < V; v++) sums[r][v] = fused(value, load(b + v * LANES), sums[r][v]);
            }
        if (bias)
            UNROLL for (int v = 0; v < V; v++) {
                const Floats added = load_first(bias + left + v * LANES, width - v * LANES);
                UNROLL for (int r = 0; r < R; r++) sums[r][v] += added;
            }
        float* corner = out + left;
        const Offsets places = out_rows;
        UNROLL for (int r = 0; r < R; r++) {
            float* target = corner + places[top + r];
            UNROLL for (int v = 0; v < V; v++) store_first(target + v * LANES, sums[r][v], width - v * LANES);
        }
    }
};

// Call copy(first column, columns, panel) for each panel of a second operand. Spare columns are 0.
template <class Copy>
inline void fill_panels(float* panels, Index depth, Index width, const Copy& copy) {
    for (Index c = 0; c < width; c += TILE_COLUMNS) {
        if (width - c < TILE_COLUMNS && width - c != LANES) std::fill_n(panels + c * depth, depth * TILE_COLUMNS, 0.0f);
        copy(c, std::min(TILE_COLUMNS, width - c), panels + c * depth);
    }
}

// The width of the pieces into which `tasks` cut N columns each. A task packs its own piece of the second operand.
inline Index piece_width(Index tasks, Index N, double cycles) {
    const Index least = ceil_div(N, 256);
    return round_up(ceil_div(N, least * parts_for(tasks * least, N / 64, cycles)), TILE_COLUMNS);
}

// These two give one row of the result from b where it lies, since packing that would take longer.
// Here b's columns are neighbours in memory.
inline void multiply_in_place(In<1> a, In<2> b, bool resume, float* out) {
    in_strips(b.shape[0], [&](Index c, auto vectors) INLINED {
        constexpr int V = decltype(vectors)::value;
        const Index n = V > 1 ? LANES : b.shape[0] - c;
        Floats sums[V];
        UNROLL for (int v = 0; v < V; v++) sums[v] = resume ? load_first(out + c + v * LANES, n) : Floats{};
        for (Index k = 0; k < a.shape[0]; k++)
            UNROLL for (int v = 0; v < V; v++) {
                const float* weights = b.data + k * b.stride[1] + c + v * LANES;
                prefetch(weights, 16 * b.stride[1]);
                sums[v] = fused(splat(*a.at(k)), load_first(weights, n), sums[v]);
            }
        UNROLL for (int v = 0; v < V; v++) store_first(out + c + v * LANES, sums[v], n);
    });
}

// Here its terms are. It has a multiple of LANES columns, which are transposed in registers.
inline void multiply_across(In<1> a, In<2> b, bool resume, float* out) {
    const Index K = a.shape[0], pitch = b.stride[0];
    for (Index c = 0; c < b.shape[0]; c += LANES) {
        const float* weights = b.at(c);
        Floats sum = resume ? load(out + c) : Floats{}, columns[4] = {};
        Index k = 0;
        for (; k + 4 <= K; k += 4) {
            load_columns(weights + k, pitch, columns);
            UNROLL for (int j = 0; j < 4; j++) prefetch(weights, LANES * pitch + k * LANES + j * LANES), sum = fused(splat(*a.at(k + j)), columns[j], sum);
        }
        for (; k < K; k++) {
            for (int i = 0; i < LANES; i++) columns[0][i] = weights[i * pitch + k];
            sum = fused(splat(*a.at(k)), columns[0], sum);
        }
        store(out + c, sum);
    }
}

inline void dot_ordered(In<3> a, In<3> b, bool accumulate, Out<3> out) {
    const Index B = a.shape[0], M = a.shape[1], K = a.shape[2], N = b.shape[1];
    expect("b", b, {B, N, K}, STRIDED);
    expect("out", out, {B, M, N}, ROWS);
    if (out.size() == 0) return;
    const double cycles = double(B) * M * round_up(N, TILE_COLUMNS) * (K + 4) / (2 * LANES);
    if (M == 1 && (b.stride[1] == 1 || (b.stride[2] == 1 && N >= LANES))) {
        const Index runs = ceil_div(N, 4 * LANES);
        return parallel(B * runs, 4 * cycles, [&](Index task) {
            const Index i = task / runs, left = task % runs * 4 * LANES, count = std::min<Index>(4 * LANES, N - left);
            const Index across = b.stride[1] == 1 ? 0 : count / LANES * LANES;
            const auto columns = [&](Index first, Index n) { return In<2>{b.at(i, left + first), {n, K}, {b.stride[1], b.stride[2]}}; };
            multiply_across(a.slice(i).slice(0), columns(0, across), accumulate, out.at(i, 0, left));
            if (b.stride[1] == 1) return multiply_in_place(a.slice(i).slice(0), columns(0, count), accumulate, out.at(i, 0, left));
            for (Index c = across; c < count; c++)
                multiply_in_place(a.slice(i).slice(0), columns(c, 1), accumulate, out.at(i, 0, left + c));
        });
    }
    // Rows are split between tasks only when columns are too few.
    const Index width = piece_width(B, N, cycles), across = ceil_div(N, width);
    const Index height = round_up(ceil_div(M, parts_for(B * across, M, cycles)), ORDERED_ROWS);
    const Index down = ceil_div(M, height);
    constexpr Index ROWS_AT_ONCE = 8 * ORDERED_ROWS;
    constexpr Index A_STRIDE = DEPTH + 16;  // not a power of two, which would crowd a few cache sets
    const bool copies = std::abs(a.stride[2]) > 16 || (a.stride[1] % 512 == 0 && width > 128);
    const Every rows{copies ? A_STRIDE : a.stride[1]}, terms{copies ? 1 : a.stride[2]}, out_rows{out.stride[1]};
    parallel(B * across * down, cycles, [&](Index task) {
        const Index i = task / (across * down), left = task % across * width, top = task / across % down * height;
        const Index columns = std::min(width, N - left), bottom = std::min(M, top + height);
        float* panels = static_cast<float*>(scratch((width * DEPTH + ROWS_AT_ONCE * A_STRIDE) * sizeof(float)));
        float* a_block = panels + width * DEPTH;
        Index k = 0;
        do {
            const Index depth = std::min(DEPTH, K - k);
            fill_panels(panels, depth, columns, [&](Index c, Index count, float* panel) {
                copy_matrix(b.at(i, left + c, k), b.stride[2], b.stride[1], depth, count, panel, TILE_COLUMNS);
            });
            for (Index r = top; r < bottom; r += ROWS_AT_ONCE) {
                const Index count = std::min(ROWS_AT_ONCE, bottom - r);
                if (copies) copy_matrix(a.at(i, r, k), a.stride[1], a.stride[2], count, depth, a_block, A_STRIDE);
                const float* source = copies ? a_block : a.at(i, r, k);
                float* target = out.at(i, r, left);
                OrderedBlock<Every>{source, rows, terms, depth, panels, accumulate || k, nullptr, target, out_rows}
                    .multiply(0, count, columns);
            }
        } while ((k += DEPTH) < K);
    });
}
