// The two axes of a sliding window, checked.

using i64 = Index;
#include "../formulas/windows.h"

struct Window {
    Axis v, h;  // vertical and horizontal
    Index count, taps;

    explicit Window(const Axes& axes, bool may_be_transposed = false) {
        const auto checked = [=](auto... numbers) {
            const Axis a = {numbers...};
            require(std::min({a.size, a.ksize, a.stride, a.count, a.spread}) > 0 && a.dilate != 0,
                    "an axis must have a positive size, ksize, stride, count and spread, and a dilate other than 0");
            const double reach = double(a.count) * a.stride + a.ksize * std::abs(double(a.dilate));
            require(reach + std::abs(double(a.pad)) + double(a.size) * a.spread < 0x1p60,
                    "an axis must end below 2^60");
            require(may_be_transposed || (a.dilate > 0 && a.spread == 1), "this kernel takes no transposed axis");
            return a;
        };
        v = std::apply(checked, std::get<0>(axes)), h = std::apply(checked, std::get<1>(axes));
        require(double(v.ksize) * h.ksize < 0x1p31 && double(v.count) * h.count < 0x1p60,
                "there must be fewer than 2^31 taps and 2^60 windows");
        count = v.count * h.count, taps = v.ksize * h.ksize;
    }

    // Whether each window is its own pixel.
    bool is_pointwise() const {
        const auto same = [](const Axis& a) { return a.stride == 1 && a.spread == 1 && a.pad == 0 && a.count == a.size; };
        return taps == 1 && same(v) && same(h);
    }

    // The window in which pixels and windows change places.
    Window transposed() const {
        const auto swapped = [](Axis a) { return AxisFields{a.count, a.ksize, a.spread, -a.pad, -a.dilate, a.size, a.stride}; };
        return Window({swapped(v), swapped(h)}, true);
    }

    // Call body(image, row, first column, end) on runs of at most `longest` windows, which cover all the images.
    template <class Body>
    void each_run(Index images, Index longest, double cycles, const Body& body) const {
        parallel_runs(images * count, cycles, [&](Index n, Index end) {
            for (Index i = n / count, row = n % count / h.count, column = n % h.count; n < end;) {
                const Index length = std::min({h.count - column, end - n, longest});
                body(i, row, column, column + length);
                n += length, column += length;
                if (column == h.count) column = 0, row++;
                if (row == v.count) row = 0, i++;
            }
        });
    }

    // Call body(image, window, taps) for every window.
    template <class Body>
    void each(Index images, double cycles, const Body& body) const {
        each_run(images, h.count, cycles, [&](Index i, Index row, Index first, Index end) __attribute__((flatten)) {
            const Window w = *this;  // these copies stay in registers, since no store can alias them
            const Body run = body;
            for (Index column = first; column < end; column++)
                run(i, row * w.h.count + column, taps_of(w.v, w.h, row, column));
        });
    }
};
