// The rows of a table that some ids name.

inline void expect_ids(View<const Index, 1> ids, Index rows) {
    expect("ids", ids, ids.shape);
    for (Index i = 0; i < ids.shape[0]; i++)
        if (ids.data[i] < 0 || ids.data[i] >= rows)
            throw std::invalid_argument("x must be from 0 to " + std::to_string(rows - 1) + "; got " + std::to_string(ids.data[i]));
}

inline void look_up_rows(View<const Index, 1> ids, In<2> table, Out<2> out) {
    expect("table", table, table.shape, ROWS);
    expect("out", out, {ids.shape[0], table.shape[1]});
    expect_ids(ids, table.shape[0]);
    for (Index i = 0; i < ids.shape[0]; i++) std::copy_n(table.at(ids.data[i]), table.shape[1], out.at(i));
}

inline void look_up_packed(View<const Index, 1> ids, WordsIn<3> packed, FieldFormat format, Index group, HalfScales scales,
                           In<1> factor, Out<2> out) {
    const Index N = factor.shape[0], K = out.shape[1];
    const PackedCodes table(packed, format, K);
    const Index group_quads = table.units_in_group(group, scales) * UNIT_QUADS;
    expect("packed", packed, {ceil_div(N, STRIP_ROWS), packed.shape[1], STRIP_ROWS});
    expect("factor", factor, {N});
    expect("out", out, {ids.shape[0], K});
    expect_ids(ids, N);
    const int mask = (1 << table.bits) - 1, per_line = int(table.fields);
    for (Index i = 0; i < ids.shape[0]; i++) {
        const Index id = ids.data[i], strip = id / STRIP_ROWS, row = id % STRIP_ROWS;
        float scale = 1;
        for (int quad = 0, group_end = 0; 4 * quad < K; quad++) {
            if (scales && quad == group_end) {
                scale = load_halves(scales.at(strip, quad / group_quads, row / LANES * LANES))[row % LANES];
                group_end += group_quads;
            }
            const Word fields = *packed.at(strip, quad / per_line, row) >> table.bits * (quad % per_line);
            for (Index k = 4 * quad; k < std::min<Index>(K, 4 * quad + 4); k++) {
                const int code = table.gain * int(fields >> 8 * (k % 4) & mask) + table.low;
                *out.at(i, k) = float(code) * scale * factor.data[id];
            }
        }
    }
}
