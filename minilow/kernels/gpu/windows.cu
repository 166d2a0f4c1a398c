// Sliding windows over channels-last images. reference/windows.py defines each kernel.
// Each output element gathers its inputs, so it has one writer and a fixed order of addition.
#include "../formulas/windows.h"

// The coordinates of element i of (batch, row, column, channel), or of (batch, row, column, tap, channel).
struct Element {
    i64 batch, row, column, tap, channel;

    FORMULA i64 at(Strides step, i64 y, i64 x) const {
        return batch * step.s0 + y * step.s1 + x * step.s2 + channel * step.s3;
    }
};
FORMULA Element element_at(i64 i, i64 rows, i64 columns, i64 channels, i64 taps = 1) {
    const i64 cell = i / channels / taps, line = cell / columns;
    return {line / rows, line % rows, cell % columns, i / channels % taps, i % channels};
}

template <class T> FORMULA T unfolded(const T* x, Strides step, Axis v, Axis h, Element e) {
    const i64 row = place(v, e.row, e.tap / h.ksize), column = place(h, e.column, e.tap % h.ksize);
    return row < 0 || column < 0 ? T(0) : x[e.at(step, row, column)];
}

KERNEL void im2col(const float* x, Strides step, Axis v, Axis h, float* out, i64 size, i64 channels) {
    FOR_EACH(i, size) out[i] = unfolded(x, step, v, h, element_at(i, v.count, h.count, channels, v.ksize * h.ksize));
}

KERNEL void im2col_bits(const u32* words, Strides step, const float* nan_flags, Strides flag_step, Axis v, Axis h,
                        u32* out, float* out_flags, i64 size, i64 channels) {
    FOR_EACH(i, size) {
        const Element e = element_at(i, v.count, h.count, channels, v.ksize * h.ksize);
        out[i] = unfolded(words, step, v, h, e);
        if (e.tap || e.channel) continue;
        float product = 1.0f;
        taps_of(v, h, e.row, e.column).each([&](i64, i64 y, i64 x) { product *= nan_flags[e.at(flag_step, y, x)]; });
        out_flags[(e.batch * v.count + e.row) * h.count + e.column] = product;
    }
}

KERNEL void sum_pool(const float* x, Strides step, Axis v, Axis h, float divisor, float* out, i64 size,
                     i64 channels) {
    FOR_EACH(i, size) {
        const Element e = element_at(i, v.count, h.count, channels);
        float sum = 0.0f;
        taps_of(v, h, e.row, e.column).each([&](i64, i64 row, i64 column) { sum += x[e.at(step, row, column)]; });
        out[i] = sum / divisor;
    }
}

KERNEL void max_pool(const float* x, Strides step, Axis v, Axis h, float* out, u8* which, i64 digits, i64 size,
                     i64 channels) {
    FOR_EACH(i, size) {
        const Element e = element_at(i, v.count, h.count, channels);
        float best = float_of(0xFF800000u);  // -inf
        int winner = 0;
        taps_of(v, h, e.row, e.column).each([&](i64 tap, i64 row, i64 column) {
            const float value = x[e.at(step, row, column)];
            if (!is_nan(best) && !above(best, value, false)) best = value, winner = (int)tap;
        });
        out[i] = best;
        for (i64 d = 0; d < digits; d++) which[d * size + i] = (u8)(winner >> 8 * d);
    }
}

// Call visit(window, tap) for all that read the pixel, with the taps in ascending order.
template <class Visit> FORMULA void each_reader(Axis v, Axis h, Element e, const Visit& visit) {
    each_window_over(v, e.row, [&](i64 row, i64 u) {
        each_window_over(h, e.column, [&](i64 column, i64 t) { visit(row * h.count + column, u * h.ksize + t); });
    });
}

KERNEL void col2im(const float* columns, Strides step, Axis v, Axis h, float* out, Strides out_step, i64 size,
                 i64 channels) {
    FOR_EACH(i, size) {
        const Element e = element_at(i, v.size, h.size, channels);
        float sum = out[e.at(out_step, e.row, e.column)];
        each_reader(v, h, e, [&](i64 window, i64 tap) { sum += columns[e.at(step, window, tap)]; });
        out[e.at(out_step, e.row, e.column)] = sum;
    }
}

KERNEL void unpool(const float* g, OPTIONAL const u8* which, i64 digits, i64 plane, Axis v, Axis h, float divisor,
                   float* out, i64 size, i64 channels) {
    FOR_EACH(i, size) {
        const Element e = element_at(i, v.size, h.size, channels);
        float sum = 0.0f;
        each_reader(v, h, e, [&](i64 window, i64 tap) {
            const i64 at = (e.batch * v.count * h.count + window) * channels + e.channel;
            i64 chosen = 0;
            for (i64 d = 0; d < digits; d++) chosen |= (i64)which[d * plane + at] << 8 * d;
            if (!which || chosen == tap) sum += g[at];
        });
        out[i] = which ? sum : sum / divisor;
    }
}
