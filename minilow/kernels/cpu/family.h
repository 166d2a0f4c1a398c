// A family is a table of all the kernels, for one instruction set. reference/*.py defines what each computes.
#pragma once
#include <atomic>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <mutex>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "code_blocks.h"
#include "threads.h"
#include "view.h"

#if __has_include(<avxvnniintrin.h>)  // since GCC 11 and Clang 12
#define CAN_BUILD_AVX_VNNI
#define CAN_BUILD_AMX
#endif

namespace minilow {

using Key = std::uint64_t;
using FormatFields = std::tuple<int, int, int, int, float, int, bool, float, bool>;  // of formulas/formats.h
using LevelFields = std::tuple<int, int, int, bool, float>;                           // of formulas/rounding.h
using AxisFields = std::tuple<Index, Index, Index, Index, Index, Index, Index>;       // of formulas/windows.h
using Axes = std::tuple<AxisFields, AxisFields>;
using SpanFields = std::tuple<int, int>;                                              // of code_layout.h
using FieldFormat = std::tuple<int, int, int>;                                        // of packed_codes.h
using HalfScales = Maybe<const std::uint16_t, 3>;                                    // likewise: float16
template <int N> using MaybeIn = Maybe<const float, N>;
template <int N> using MaybeInts = Maybe<const std::int32_t, N>;

// Every kernel's name and parameters: the one list behind the Family struct, its filling and the bindings.
#define MINILOW_KERNELS(X)                                                                                   \
    X(pack, In<3>, MaybeIn<1>, bool, WordsOut<3>, Out<2>, Maybe<Word, 3>)                                    \
    X(unpack, WordsIn<2>, bool, In<1>, Out<2>)                                                               \
    X(mask_gradient, WordsIn<2>, Out<2>)                                                                     \
    X(transpose_bits, WordsIn<3>, WordsOut<3>)                                                               \
    X(arrange_into, WordsIn<3>, WordsOut<3>)                                                                 \
    X(dot_bits, WordsIn<3>, WordsIn<3>, Index, bool, bool, In<2>, In<2>, MaybeInts<3>, MaybeInts<1>,         \
      MaybeIn<2>, Out<3>)                                                                                    \
    X(convolve_bits, WordsIn<4>, bool, int, WordsIn<3>, Index, Axes, In<1>, In<1>, MaybeIn<1>, Out<4>)       \
    X(dot_real, In<3>, WordsIn<3>, bool, In<2>, Out<3>)                                                      \
    X(scatter_real, In<3>, WordsIn<3>, bool, Axes, bool, Out<4>)                                             \
    X(widen_bits, WordsIn<2>, bool, CodesOut<2>)                                                             \
    X(dequantize, CodesIn<1>, SpanFields, int, float, Out<1>)                                                \
    X(arrange_codes_into, CodesIn<3>, SpanFields, Edges, WordsOut<3>)                                        \
    X(dot_codes, CodesIn<5>, Axes, bool, int, SpanFields, WordsIn<3>, SpanFields, MaybeIn<1>, MaybeIn<2>,    \
      int, Edges, MaybeIn<3>, MaybeIn<3>, In<2>, In<2>, MaybeIn<2>, Out<3>)                                  \
    X(dot_codes_by_bits, CodesIn<3>, SpanFields, WordsIn<3>, bool, MaybeIn<3>, In<2>, In<2>, Out<3>)         \
    X(convolve_code_sums, CodesIn<4>, SpanFields, CodesIn<4>, SpanFields, Axes, float, float, Out<3>)        \
    X(dot_saturating, CodesIn<5>, Axes, int, SpanFields, MaybeIn<1>, In<3>, int, In<2>, In<2>, MaybeIn<2>,   \
      Out<3>)                                                                                                \
    X(widen_codes, WordsIn<3>, FieldFormat, Index, WordsOut<3>)                                              \
    X(dot_packed, CodesIn<2>, SpanFields, int, WordsIn<3>, FieldFormat, MaybeInts<1>, Index, HalfScales,     \
      MaybeIn<2>, In<1>, In<1>, Out<2>)                                                                      \
    X(look_up_packed, View<const Index, 1>, WordsIn<3>, FieldFormat, Index, HalfScales, In<1>, Out<2>)       \
    X(look_up_rows, View<const Index, 1>, In<2>, Out<2>)                                                     \
    X(dot_ordered, In<3>, In<3>, bool, Out<3>)                                                               \
    X(convolve, In<4>, In<5>, Axes, MaybeIn<1>, Out<4>)                                                      \
    X(convolve_sums, In<4>, In<4>, Axes, Out<4>)                                                             \
    X(depthwise, In<4>, In<2>, Axes, MaybeIn<1>, MaybeIn<1>, MaybeIn<1>, MaybeIn<1>, Out<4>)                 \
    X(depthwise_sums, In<4>, In<4>, Axes, View<double, 2>)                                                   \
    X(depthwise_codes, CodesIn<4>, SpanFields, int, In<2>, Axes, MaybeIn<1>, MaybeIn<1>, MaybeIn<1>,         \
      MaybeIn<1>, Out<4>)                                                                                    \
    X(depthwise_code_sums, CodesIn<4>, SpanFields, int, CodesIn<4>, SpanFields, Axes, View<double, 2>)       \
    X(im2col, In<4>, Axes, Out<3>)                                                                           \
    X(im2col_bits, WordsIn<4>, In<3>, Axes, WordsOut<3>, Out<2>)                                             \
    X(col2im, In<4>, Axes, Out<4>)                                                                           \
    X(pool_bits, WordsIn<4>, In<3>, WordsIn<1>, Axes, WordsOut<3>, Out<2>)                                   \
    X(sum_pool, In<4>, Axes, float, Out<3>)                                                                  \
    X(max_pool, In<4>, Axes, Out<3>, View<std::uint8_t, 4>)                                                  \
    X(max_pool_codes, CodesIn<4>, bool, Axes, CodesOut<3>)                                                   \
    X(epilogue, In<2>, View<const std::int32_t, 1>, In<2>, MaybeIn<2>, Maybe<float, 2>, Maybe<Word, 2>,      \
      Maybe<std::uint8_t, 2>, SpanFields, Out<1>)                                                            \
    X(add, In<1>, In<1>, Out<1>)                                                                             \
    X(multiply, In<1>, In<1>, Out<1>)                                                                        \
    X(unpool, In<3>, Maybe<const std::uint8_t, 4>, Axes, float, Out<4>)                                      \
    X(relu, In<1>, float, Out<1>, Maybe<Word, 1>)                                                            \
    X(relu_gradient, WordsIn<1>, In<1>, Out<1>)                                                              \
    X(divide, Out<2>, In<1>)                                                                                 \
    X(gather, In<4>, Out<4>)                                                                                 \
    X(column_sums, In<2>, In<1>, MaybeIn<2>, View<double, 2>)                                                \
    X(affine, In<2>, In<1>, In<1>, In<1>, MaybeIn<2>, MaybeIn<1>, Out<2>)                                    \
    X(normalize_columns, In<2>, In<1>, In<1>, double, double, Maybe<float, 1>, Maybe<float, 1>, Out<1>,      \
      View<double, 2>, Maybe<float, 2>)                                                                      \
    X(normalize_columns_gradient, In<2>, In<2>, In<1>, View<const double, 2>, MaybeIn<1>, float, float,      \
      Maybe<const double, 2>, Maybe<float, 2>, Maybe<float, 1>, Out<1>, Out<1>)                              \
    X(mask_by_norm, In<2>, In<2>, In<1>, In<1>, In<1>, float, float, Out<2>)                                 \
    X(step_gradient, In<2>, In<2>, float, float, int, int, Out<2>, View<double, 2>)                          \
    X(step_gradient_by_norm, In<2>, In<2>, In<1>, In<1>, In<1>, float, float, float, float, int, int,        \
      Out<1>, View<double, 2>)                                                                               \
    X(prelu, In<2>, In<1>, In<1>, In<1>, Out<2>)                                                             \
    X(prelu_gradient, In<2>, In<2>, In<1>, In<1>, bool, Out<2>, View<double, 2>)                             \
    X(adam, Out<1>, In<1>, Out<1>, Out<1>, float, float, float, float, float, float, float)                  \
    X(round_blocks, In<3>, Index, Index, FormatFields, Key, Out<3>)                                          \
    X(row_absmax, In<2>, Out<1>)                                                                             \
    X(round_to_levels, In<2>, In<1>, MaybeIn<1>, LevelFields, Key, Maybe<float, 2>, Maybe<std::uint8_t, 2>,  \
      Out<1>)                                                                                                \
    X(round_product, In<2>, In<1>, In<1>, MaybeIn<1>, int, bool, Key, CodesOut<2>, Out<1>)                   \
    X(levels_gradient, In<2>, In<2>, In<1>, MaybeIn<1>, int, int, Out<2>, Out<2>)                            \
    X(encode_blocks, In<3>, Index, Index, FormatFields, Key, CodesOut<3>, Out<3>)                            \
    X(scale_codes, CodesIn<2>, bool, View<const Index, 1>, In<2>, Out<2>)                                    \
    X(cell_forward, int, Out<2>, In<2>, MaybeIn<1>, MaybeIn<1>, In<2>, Out<2>, Out<2>)                       \
    X(cell_backward, int, In<2>, In<2>, In<2>, In<2>, In<2>, Out<2>, Out<2>, Maybe<float, 2>)                \
    X(self_gate, int, In<1>, MaybeIn<1>, Out<1>)                                                             \
    X(softmax, In<2>, bool, Out<2>)                                                                          \
    X(softmax_gradient, In<2>, In<2>, bool, Out<2>)                                                          \
    X(normalize_rows, In<2>, In<1>, MaybeIn<1>, float, Out<2>, Out<2>)                                       \
    X(normalize_rows_gradient, In<2>, In<2>, In<1>, In<2>, bool, Out<2>, View<double, 2>)                    \
    X(rotary_angles, View<const Index, 1>, View<const double, 1>, Out<2>, Out<2>)                            \
    X(rotate_pairs, In<4>, In<3>, In<3>, bool, Out<4>)                                                       \
    X(attend, In<4>, In<4>, In<4>, bool, Maybe<const std::uint8_t, 4>, MaybeIn<4>, Out<4>)                   \
    X(attend_to_cache, In<4>, In<3>, In<3>, View<const Index, 1>, Out<3>, Out<3>, Out<4>)                    \
    X(attend_gradient, In<4>, In<4>, In<4>, bool, Maybe<const std::uint8_t, 4>, MaybeIn<4>, In<4>, Out<4>,   \
      Out<4>, Out<4>, Maybe<float, 4>)                                                                       \
    X(uniform, Key, Out<1>)                                                                                  \
    X(binarize, In<3>, In<1>, bool, In<1>, In<1>, Out<3>)                                                    \
    X(abs_sums, In<2>, Out<2>)                                                                               \
    X(surrogate, In<2>, In<2>, MaybeIn<1>, int, float, float, Out<2>, Maybe<double, 2>)                      \
    X(threshold_gradient, In<3>, In<3>, In<1>, In<1>, Out<3>, View<double, 2>)

struct Family {
    const char* name;
    // `arrange_into` lays N rows of W words out as (⌈N / panel_rows⌉, panel_words(W)).
    Index panel_rows;
    Index (*panel_words)(Index);
#define X(kernel, ...) void (*kernel)(__VA_ARGS__);
    MINILOW_KERNELS(X)
#undef X
};

// The families that this CPU can run, best first.
std::vector<Family> available_families();

}  // namespace minilow
