// Copies a matrix of 32-bit elements with any strides into rows, by vectors where either axis is contiguous.

template <class T>
inline void copy_matrix(const T* source, Index row_stride, Index column_stride, Index rows, Index columns, T* out,
                        Index out_stride) {
    static_assert(sizeof(T) == sizeof(float));
    Index done_rows = 0, done_columns = 0;
    if (column_stride == 1) {
        done_rows = rows, done_columns = columns / LANES * LANES;
        for (Index r = 0; r < rows; r++)
            for (Index c = 0; c < done_columns; c += LANES)
                store(out + r * out_stride + c, load<Words>(source + r * row_stride + c));
    } else if (row_stride == 1) {
        done_rows = rows / 4 * 4, done_columns = columns / LANES * LANES;
        for (Index c = 0; c < done_columns; c += LANES)
            for (Index r = 0; r < done_rows; r += 4) {
                Floats block[4];
                load_columns(reinterpret_cast<const float*>(source + c * column_stride + r), column_stride, block);
                UNROLL for (int j = 0; j < 4; j++) store(out + (r + j) * out_stride + c, block[j]);
            }
    }
    for (Index r = done_columns == columns ? done_rows : 0; r < rows; r++)
        for (Index c = r < done_rows ? done_columns : 0; c < columns; c++)
            out[r * out_stride + c] = source[r * row_stride + c * column_stride];
}
