// Strided views of arrays, and the checks that every kernel makes before it touches one.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace minilow {

using Index = std::int64_t;
using Word = std::uint32_t;

template <class T, int N>
struct View {
    T* data = nullptr;
    Index shape[N] = {};
    Index stride[N] = {};  // in elements

    Index size() const {
        Index count = 1;
        for (Index n : shape) count *= n;
        return count;
    }

    // The address at these leading indices.
    template <class... I>
    T* at(I... indices) const {
        Index offset = 0;
        int axis = 0;
        ((offset += indices * stride[axis++]), ...);
        return data + offset;
    }

    auto slice(Index i) const {
        View<T, N - 1> rest{at(i)};
        std::copy_n(shape + 1, N - 1, rest.shape), std::copy_n(stride + 1, N - 1, rest.stride);
        return rest;
    }
};

// A view that Python may pass as None.
template <class T, int N>
struct Maybe : View<T, N> {
    bool given = false;
    explicit operator bool() const { return given; }
};

template <int N> using In = View<const float, N>;
template <int N> using Out = View<float, N>;
template <int N> using WordsIn = View<const Word, N>;
template <int N> using WordsOut = View<Word, N>;
template <int N> using CodesIn = View<const std::uint8_t, N>;
template <int N> using CodesOut = View<std::uint8_t, N>;

enum Layout { STRIDED, ROWS, DENSE };  // any strides, a contiguous last axis, or C order

// The checks stand in hundreds of places. Keeping their bulk out of line shortens the build.
[[noreturn]] __attribute__((noinline, cold)) inline void refuse(const char* message) {
    throw std::invalid_argument(message);
}

inline void require(bool condition, const char* message) {
    if (!condition) refuse(message);
}

inline std::string describe(const Index* values, int count) {
    std::string text = "(";
    for (int i = 0; i < count; i++) text += (i ? ", " : "") + std::to_string(values[i]);
    return text + ")";
}

__attribute__((noinline)) inline void expect_axes(const char* name, int rank, const Index* shape, const Index* stride,
                                                  const Index* expected, Layout layout) {
    bool empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] != expected[axis])
            throw std::invalid_argument(std::string(name) + " must have shape " + describe(expected, rank) + ", got " +
                                        describe(shape, rank));
        empty |= shape[axis] == 0;
    }
    if (layout == STRIDED || empty) return;
    const int first = layout == DENSE ? 0 : rank - 1;
    Index step = 1;
    for (int axis = rank - 1; axis >= first; axis--) {
        if (shape[axis] > 1 && stride[axis] != step)
            throw std::invalid_argument(std::string(name) + " must be contiguous" +
                                        (layout == ROWS ? " along its last axis" : "") +
                                        ", got element strides " + describe(stride, rank));
        step *= shape[axis];
    }
}

template <class T, int N>
void expect(const char* name, const View<T, N>& view, const Index (&shape)[N], Layout layout = DENSE) {
    expect_axes(name, N, view.shape, view.stride, shape, layout);
}

template <class T, int N>
void expect(const char* name, const Maybe<T, N>& view, const Index (&shape)[N], Layout layout = DENSE) {
    if (view) expect(name, static_cast<const View<T, N>&>(view), shape, layout);
}

// Return the view with this shape, of which it may lack the axes on which its own length is 1.
template <class V, int N>
V broadcast(const char* name, V view, const Index (&shape)[N]) {
    for (int axis = 0; axis < N; axis++)
        if (view.shape[axis] == 1) view.shape[axis] = shape[axis], view.stride[axis] = 0;
    expect(name, view, shape, STRIDED);
    return view;
}

// Every entry of a dense table of indices must lie in [low, end).
template <int N>
void expect_range(const char* name, const View<const std::int32_t, N>& table, Index low, Index end) {
    expect(name, table, table.shape);
    const std::int32_t last = std::int32_t(std::min<Index>(end - 1, INT32_MAX)), first = std::int32_t(low);
    int outside = 0;
    for (Index i = 0, n = table.size(); i < n; i++) outside |= (table.data[i] < first) | (table.data[i] > last);
    if (outside)
        throw std::invalid_argument(std::string(name) + " must hold indices from " + std::to_string(low) +
                                    " to " + std::to_string(end - 1));
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index word_count(Index bits) { return ceil_div(bits, 32); }

}  // namespace minilow
