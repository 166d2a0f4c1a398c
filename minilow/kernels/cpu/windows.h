// Unfolding, folding and pooling of channels-last images.

// Call move(offset, bytes) on overlapping pieces of a fixed size that cover n elements. A short memcpy is slow.
template <Index N = LANES, class Move>
ALWAYS_INLINE void in_pieces(Index n, const Move& move) {
    if constexpr (N > 1)
        if (n < N) return in_pieces<N / 2>(n, move);
    for (Index at = 0; N == LANES && at + N < n; at += N) move(at, 4 * N);
    if (N > 1 && N < LANES) move(0, 4 * N);
    if (n > 0) move(n - N, 4 * N);
}

template <class T>
ALWAYS_INLINE void copy_run(T* to, const T* from, Index n) {
    in_pieces(n, [=](Index at, Index bytes) __attribute__((always_inline)) { std::memcpy(to + at, from + at, bytes); });
}

template <class T>
ALWAYS_INLINE void clear_run(T* to, Index n) {
    in_pieces(n, [=](Index at, Index bytes) __attribute__((always_inline)) { std::memset(to + at, 0, bytes); });
}

// Kernel rows of at most two vectors. The lines are padded in a buffer, so that every window is copied alike.
constexpr Index SHORT_RUN = 64;

template <class T>
inline void gather_short_rows(View<const T, 4> x, const Window& w, T* out, double cycles) {
    w.each_run(x.shape[0], SHORT_RUN, cycles, [&](Index i, Index row, Index first, Index end) {
        const Index C = x.shape[3], length = w.h.ksize * C, hop = w.h.stride * C, next = w.taps * C;
        const Index count = end - first, left = first * w.h.stride - w.h.pad;
        const Index pixels = (count - 1) * w.h.stride + w.h.ksize;
        const Span inside = within(left, 1, pixels, w.h.size);
        T line[SHORT_RUN * 2 * LANES];
        clear_run(line, pixels * C);
        for (Index u = 0; u < w.v.ksize; u++) {
            const Index y = place(w.v, row, u), filled = (inside.end - inside.begin) * C;
            if (y < 0) clear_run(line, pixels * C);
            else if (filled > 0) copy_run(line + inside.begin * C, x.at(i, y, left + inside.begin), filled);
            T* to = out + (i * w.count + row * w.h.count + first) * next + u * length;
            in_pieces(length, [&, to](Index at, Index bytes) __attribute__((always_inline)) {
                for (Index n = 0; n < count; n++) std::memcpy(to + n * next + at, line + n * hop + at, bytes);
            });
        }
    });
}

template <class T>
inline void gather_taps(View<const T, 4> x, const Window& w, View<T, 3> out) {
    const Index B = x.shape[0], C = x.shape[3], pitch = x.stride[2], step = C > 1 ? x.stride[3] : 1;
    expect("x", x, {B, w.v.size, w.h.size, C}, STRIDED);
    const Index G = out.shape[0];
    require(G > 0 && B % G == 0, "out must have a first axis that divides the number of images");
    expect("out", out, {G, B / G * w.count, w.taps * C});
    if (out.size() == 0) return;
    const bool runs = step == 1 && pitch == C && w.h.dilate == 1 && w.h.spread == 1;  // a kernel row is one run
    const double cycles = 4.0 * B * w.count * w.v.ksize + 0.3 * out.size();
    if (runs && w.h.ksize * C <= 2 * LANES && w.h.stride <= w.h.ksize) return gather_short_rows(x, w, out.data, cycles);
    const Span whole = within(-w.h.pad, w.h.stride, w.h.count, w.h.size - w.h.ksize + 1);
    w.each_run(B, w.h.count, cycles, [&](Index i, Index row, Index first, Index end) {
        const Axis h = w.h;
        const Index length = h.ksize * C;
        T* to = out.data + (i * w.count + row * h.count + first) * w.taps * C;
        for (Index column = first; column < end; column++)
            for (Index u = 0; u < w.v.ksize; u++, to += length) {
                const Index y = place(w.v, row, u);
                const T* line = x.at(i, std::max<Index>(y, 0));
                if (y < 0) {
                    clear_run(to, length);
                } else if (runs && whole.begin <= column && column < whole.end) {
                    copy_run(to, line + (column * h.stride - h.pad) * C, length);
                } else {
                    for (Index t = 0; t < h.ksize; t++) {
                        const Index at = place(h, column, t);
                        if (at < 0) clear_run(to + t * C, C);
                        else if (step == 1) copy_run(to + t * C, line + at * pitch, C);
                        else for (Index c = 0; c < C; c++) to[t * C + c] = line[at * pitch + c * step];
                    }
                }
            }
    });
}

inline void im2col(In<4> x, Axes axes, Out<3> out) { gather_taps(x, Window(axes, true), out); }

// `result`, which has been checked, has a row for each window.
inline void multiply_flags(Index B, In<3> nan_flags, const Window& w, WordsOut<3> result, Out<2> out) {
    expect("nan_flags", nan_flags, {B, w.v.size, w.h.size}, STRIDED);
    expect("out_flags", out, {result.shape[0], result.shape[1]});
    std::fill_n(out.data, out.size(), 1.0f);
    int saw_nan = 0;
    const bool flat = nan_flags.stride[1] == w.h.size * nan_flags.stride[2];
    const Index lines = flat ? 1 : w.v.size, length = w.v.size / lines * w.h.size;
    specialized(nan_flags.stride[2] == 1, [&](auto contiguous) {
        for (Index i = 0; i < B; i++)
            for (Index y = 0; y < lines; y++)
                for (Index n = 0; n < length; n++) saw_nan |= nan_flags.at(i, y)[contiguous ? n : n * nan_flags.stride[2]] != 1;
    });
    if (!saw_nan) return;
    w.each(B, 2.0 * out.size() * w.taps, [&](Index i, Index p, const Taps& taps) {
        taps.each([&](Index, Index row, Index column) { out.data[i * w.count + p] *= *nan_flags.at(i, row, column); });
    });
}

inline void im2col_bits(WordsIn<4> words, In<3> nan_flags, Axes axes, WordsOut<3> out, Out<2> out_flags) {
    const Window w(axes);
    gather_taps(words, w, out);
    multiply_flags(words.shape[0], nan_flags, w, out, out_flags);
}

inline void pool_bits(WordsIn<4> words, In<3> nan_flags, WordsIn<1> flips, Axes axes, WordsOut<3> out, Out<2> out_flags) {
    const Window w(axes);
    const Index B = words.shape[0], W = words.shape[3];
    expect("words", words, {B, w.v.size, w.h.size, W});
    expect("flips", flips, {W});
    expect("out", out, {B, w.count, W});
    multiply_flags(B, nan_flags, w, out, out_flags);
    w.each(B, 2.0 * out.size() * w.taps, [=](Index i, Index p, const Taps& taps) {
        const auto pool = [&](Index k, auto any) {
            const Word* image = words.at(i) + k;
            const auto flip = load<decltype(any)>(flips.data + k);
            taps.each([&](Index, Index row, Index column) {
                any |= load<decltype(any)>(image + (row * w.h.size + column) * W) ^ flip;
            });
            store(out.at(i, p) + k, any ^ flip);
        };
        for (Index k = 0; k + 1 < W; k += 2) pool(k, std::uint64_t(0));
        if (W % 2) pool(W - 1, Word(0));
    });
}

// Many contiguous channels go as `wide` vectors. The others go singly, in a vector too, which needs no branch.
inline bool is_wide(In<4> x) { return x.shape[3] > 4 && x.stride[3] == 1; }

template <class V = Floats, class T>
ALWAYS_INLINE V get(bool wide, const T* source, Index count) {
    return wide ? load_first<V>(source, count) : V(Ints{} + load<std::int32_t>(source));
}

template <class V, class T>
ALWAYS_INLINE void put(bool wide, T* target, V v, Index count) {
    wide ? store_first(target, v, count) : void(*target = v[0]);
}

// Multiplying is quicker, and for a power of two it is the same.
ALWAYS_INLINE Floats divided(Floats x, float divisor) {
    const bool power = (bits_of(divisor) & 0x7FFFFF) == 0;
    return power ? x * float_of(0x7F000000 - bits_of(divisor)) : x / divisor;
}

inline void sum_pool(In<4> x, Axes axes, float divisor, Out<3> out) {
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3];
    expect("x", x, {B, w.v.size, w.h.size, C}, STRIDED);
    expect("out", out, {B, w.count, C});
    specialized(is_wide(x), [&](auto wide) {
        w.each(B, 0.2 * out.size() * w.taps, [=](Index i, Index p, const Taps& taps) {
            for (Index c = 0; c < C; c += wide ? LANES : 1) {
                Floats sum = {};
                taps.each([&](Index, Index row, Index column) { sum += get(wide, x.at(i, row, column, c), C - c); });
                put(wide, out.at(i, p) + c, divided(sum, divisor), C - c);
            }
        });
    });
}

// A tap's number is kept in bytes, a plane for each digit. These move one digit of `count` channels.
ALWAYS_INLINE void put_digits(bool wide, std::uint8_t* target, Ints taps, Index count) {
    if (!wide) return void(*target = taps[0]);
    const Digits digits = narrowed(taps);
    if (count >= LANES) return store(target, digits);
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(&digits);
    UNROLL for (int piece = LANES / 2; piece > 0; piece /= 2)
        if (count & piece) std::memcpy(target, bytes, piece), target += piece, bytes += piece;
}

// `count` may reach to the end of the array, since a partial load is slow and spare lanes do no harm.
ALWAYS_INLINE Ints get_digits(bool wide, const std::uint8_t* source, Index count) {
    if (!wide) return Ints{} + *source;
    std::uint8_t last[LANES];
    if (__builtin_expect(count < LANES, 0)) store(last, load_first<Digits>(source, count)), source = last;
    std::int32_t taps[LANES];
    for (int lane = 0; lane < LANES; lane++) taps[lane] = source[lane];
    return load<Ints>(taps);
}

inline void max_pool(In<4> x, Axes axes, Out<3> out, View<std::uint8_t, 4> which) {
    const Window w(axes);
    const Index B = x.shape[0], C = x.shape[3], digits = which.shape[0];
    expect("x", x, {B, w.v.size, w.h.size, C}, STRIDED);
    expect("out", out, {B, w.count, C});
    expect("which", which, {std::min<Index>(digits, 4), B, w.count, C});
    const auto pool_all = [&](auto wide, auto chooses) {
        w.each(B, 0.4 * out.size() * w.taps, [=](Index i, Index p, const Taps& taps) {
            const auto pool = [&](Index c, auto vectors) {
                constexpr int V = decltype(vectors)::value;
                const Index n = V > 1 ? LANES : wide ? C - c : 1;
                Floats best[V];
                Ints winner[V] = {};
                UNROLL for (int v = 0; v < V; v++) best[v] = splat(-INFINITY);
                taps.each([&](Index t, Index row, Index column) {
                    const float* pixel = x.at(i, row, column, c);
                    UNROLL for (int v = 0; v < V; v++) {
                        if (wide) prefetch(pixel, v * LANES + taps.v.stride * x.stride[1]);
                        const Floats value = get(wide, pixel + v * LANES, n);
                        const Ints stays = (value <= best[v]) | (best[v] != best[v]);
                        best[v] = stays ? best[v] : value;
                        winner[v] = stays ? winner[v] : Ints{} + std::int32_t(t);
                    }
                });
                UNROLL for (int v = 0; v < V; v++) put(wide, out.at(i, p) + c + v * LANES, best[v], n);
                for (Index d = 0; chooses && d < digits; d++)
                    UNROLL for (int v = 0; v < V; v++)
                        put_digits(wide, which.at(d, i, p) + c + v * LANES, winner[v] >> int(8 * d), n);
            };
            if (wide) in_strips(C, pool);
            else for (Index c = 0; c < C; c++) pool(c, std::integral_constant<int, 1>{});
        });
    };
    specialized(is_wide(x), [&](auto wide) { specialized(digits, [&](auto chooses) { pool_all(wide, chooses); }); });
}

// Add all of columns to the pixel that each tap reads, in the order of the taps.
template <bool WIDE>
inline void add_to_rows(Index begin, Index end, In<4> columns, Window w, Out<4> out) {
    const Index C = columns.shape[3], step = WIDE ? 1 : columns.stride[3];
    for (Index n = begin; n < end; n++) {
        const Index i = n / w.v.size, y = n % w.v.size;
        each_window_over(w.v, y, [&](Index row, Index u) __attribute__((always_inline)) {
            for (Index t = 0; t < w.h.ksize; t++) {
                const Index left = t * w.h.dilate - w.h.pad, tap = u * w.h.ksize + t;
                const Span inside = within(left, w.h.stride, w.h.count, w.h.size);
                for (Index column = inside.begin; column < inside.end; column++) {
                    const float* from = columns.at(i, row * w.h.count + column, tap);
                    float* to = out.at(i, y, left + column * w.h.stride);
                    const auto add = [&](Index c, Index count) __attribute__((always_inline)) {
                        put(WIDE, to + c, get(WIDE, to + c, count) + get(WIDE, from + c * step, count), count);
                    };
                    Index c = 0;
                    for (; WIDE && c + LANES <= C; c += LANES) add(c, LANES);
                    for (; c < C; c += WIDE ? LANES : 1) add(c, WIDE ? C - c : 1);
                }
            }
        });
    }
}

inline void col2im(In<4> columns, Axes axes, Out<4> out) {
    const Window w(axes);
    const Index B = columns.shape[0];
    expect("columns", columns, {B, w.count, w.taps, columns.shape[3]}, STRIDED);
    expect("out", out, {B, w.v.size, w.h.size, columns.shape[3]}, ROWS);
    const auto add = is_wide(columns) ? add_to_rows<true> : add_to_rows<false>;
    const double cycles = 0.3 * B * w.count * w.taps * columns.shape[3];
    parallel_runs(B * w.v.size, cycles, [&](Index begin, Index end) { add(begin, end, columns, w, out); });
}

using Choices = Maybe<const std::uint8_t, 4>;

// Each pixel of a stretch gathers from the windows over it, so it is written once. `w` is transposed.
template <bool WIDE, bool CHOSEN>
inline void gather_from_windows(const In<3>& g, const Choices& which, const Window& w, Stretch s, float divisor,
                                float* out) {
    const Index C = g.shape[2], pitch = g.stride[1], step = WIDE ? 1 : g.stride[2];
    const Index digits = which.shape[0], plane = g.size(), hop = w.h.spread * C, line = w.h.count * C;
    const float* gradients = g.at(s.image);
    const std::uint8_t *choices = which.data, *end = CHOSEN ? choices + plane : nullptr;
    const Index image = s.image * g.shape[1];
    in_groups<4>(0, s.count, [&](Index p, auto pixels) INLINED {
        const auto gather = [&](Index c, Index n) INLINED {
            constexpr int R = decltype(pixels)::value;
            Floats sums[R] = {};
            for (const Read* read = s.begin; read < s.end; read++)
                UNROLL for (int r = 0; r < R; r++) {
                    const Index window = read->pixel + p + r;
                    Ints value = get<Ints>(WIDE, gradients + window * pitch + c * step, n);
                    if (CHOSEN) {
                        const std::uint8_t* chosen = choices + (image + window) * C + c;
                        const Index readable = n == LANES ? LANES : end - chosen;
                        Ints taps = get_digits(WIDE, chosen, readable);
                        for (Index d = 1; __builtin_expect(d < digits, 0); d++)
                            taps |= get_digits(WIDE, chosen + d * plane, readable) << int(8 * d);
                        value &= taps == int(read->tap);
                    }
                    sums[r] += Floats(value);
                }
            UNROLL for (int r = 0; r < R; r++) {
                put(WIDE, out + (p + r) * hop + c, CHOSEN ? sums[r] : divided(sums[r], divisor), n);
                if (WIDE) prefetch(out, (p + r) * hop + c + line);
            }
        };
        Index c = 0;
        for (; WIDE && c + LANES <= C; c += LANES) gather(c, LANES);
        for (; c < C; c += WIDE ? LANES : 1) gather(c, WIDE ? C - c : 1);
    });
}

inline void unpool(In<3> g, Choices which, Axes axes, float divisor, Out<4> out) {
    const Window w(axes), over = w.transposed();
    const Index B = g.shape[0], C = g.shape[2];
    expect("g", g, {B, w.count, C}, STRIDED);
    expect("which", which, {std::clamp<Index>(which.shape[0], 1, 4), B, w.count, C});
    expect("out", out, {B, w.v.size, w.h.size, C});
    if (out.size() == 0) return;
    specialized(C > 4 && g.stride[2] == 1, [&](auto wide) {
        specialized(which.given, [&](auto chosen) {
            each_stretch(over, BY_ROWS, B, 0.2 * (out.size() + g.size() * w.taps), [&](Stretch s) {
                constexpr bool WIDE = decltype(wide)::value, CHOSEN = decltype(chosen)::value;
                gather_from_windows<WIDE, CHOSEN>(g, which, over, s, divisor, out.at(s.image, s.row, s.column));
            });
        });
    });
}
