// The geometry of sliding windows along one axis, as kernels/window.py defines it. Needs FORMULA and i64.
#pragma once

struct Axis {
    i64 size, ksize, stride, pad, dilate, count, spread;
};

struct Span {
    i64 begin, end;
};

// The pixel that a tap of a window reads, or -1.
FORMULA i64 place(const Axis& a, i64 window, i64 tap) {
    i64 at = window * a.stride + tap * a.dilate - a.pad;
    if (a.spread > 1) at = at % a.spread ? -1 : at / a.spread;
    return 0 <= at && at < a.size ? at : -1;
}

// How many steps it takes to go a distance, but at most `limit`.
FORMULA i64 steps_for(i64 distance, i64 step, i64 limit) {
    const i64 steps = distance <= 0 ? 0 : step > 1 ? (distance + step - 1) / step : distance;
    return steps < limit ? steps : limit;
}

// The i below n for which first + i * step is from 0 to size - 1.
FORMULA Span within(i64 first, i64 step, i64 n, i64 size) {
    return {steps_for(-first, step, n), steps_for(size - first, step, n)};
}

// The rest is for axes that are not transposed: dilate is positive and spread is 1.

// The taps of one window that are in the image.
struct Taps {
    const Axis &v, &h;
    i64 top, left;
    Span down, across;

    // Call visit(tap, row, column) for each, in ascending order.
    template <class Visit>
    FORMULA void each(const Visit& visit) const {
        for (i64 i = down.begin; i < down.end; i++)
            for (i64 j = across.begin; j < across.end; j++)
                visit(i * h.ksize + j, top + i * v.dilate, left + j * h.dilate);
    }
};

FORMULA Taps taps_of(const Axis& v, const Axis& h, i64 row, i64 column) {
    const i64 top = row * v.stride - v.pad, left = column * h.stride - h.pad;
    return {v, h, top, left, within(top, v.dilate, v.ksize, v.size), within(left, h.dilate, h.ksize, h.size)};
}

// Call visit(window, tap) for the windows that read a pixel, with the taps in ascending order.
template <class Visit>
FORMULA void each_window_over(const Axis& a, i64 pixel, const Visit& visit) {
    const i64 reach = (a.ksize - 1) * a.dilate;
    const Span near = within(reach - a.pad - pixel, a.stride, a.count, reach + 1);
    for (i64 window = near.end - 1; window >= near.begin; window--) {
        const i64 distance = pixel + a.pad - window * a.stride;
        if (a.dilate < 2) visit(window, distance);
        else if (distance % a.dilate == 0) visit(window, distance / a.dilate);
    }
}
