// Reading matrices of byte codes, which may be the windows of images, into the cache.

// Copies codes minus `shift`, by whole vectors: up to one is written past the end, and read there if before `limit`.
struct CodeCopier {
    std::uint8_t shift, padding;
    const std::uint8_t* limit;

    ALWAYS_INLINE void copy(std::uint8_t* to, const std::uint8_t* from, Index count) const {
        Index i = 0;
        for (const Index safe = std::min(count, limit - from - (4 * LANES - 1)); i < safe; i += 4 * LANES)
            store(to + i, load<Bytes>(from + i) - shift);
        if (__builtin_expect(i < count, 0)) copy_singly(to + i, from + i, count - i, shift);
    }

    ALWAYS_INLINE void pad(std::uint8_t* to, Index count) const {
        for (Index i = 0; i < count; i += 4 * LANES) {
            Bytes bytes = Bytes{} + std::uint8_t(padding - shift);
            PIN(bytes);  // or this becomes a call of memset
            store(to + i, bytes);
        }
    }

    __attribute__((noinline)) static void copy_singly(std::uint8_t* to, const std::uint8_t* from, Index count,
                                                      int shift) {
        for (Index i = 0; i < count; i++) to[i] = from[i] - shift;
    }
};

// A matrix of codes minus a shift, with a line of taps x channels for each window of some images.
struct CodeLines {
    CodesIn<4> images;
    Window window;
    CodeCopier copier;

    CodeLines(CodesIn<4> images, const Window& window, int shift, int padding)
        : images(images), window(window), copier{std::uint8_t(shift), std::uint8_t(padding), images.data + 1} {
        for (int axis = 0; axis < 4; axis++)
            copier.limit += std::max<Index>(0, (images.shape[axis] - 1) * images.stride[axis]);
    }

    // A plain matrix.
    CodeLines(const std::uint8_t* data, Index lines, Index length, Index stride, int shift)
        : CodeLines({data, {1, 1, lines, length}, {0, 0, stride, 1}},
                    Window({{1, 1, 1, 0, 1, 1, 1}, {lines + !lines, 1, 1, 0, 1, lines + !lines, 1}}), shift, 0) {}

    // Call body(image, row, columns) on the runs of these windows that share a row.
    template <class Body>
    ALWAYS_INLINE void each_run(Span lines, const Body& body) const {
        const Index across = window.h.count;
        Index image = lines.begin / window.count, row = lines.begin % window.count / across,
              left = lines.begin % across;
        for (Index n = lines.begin, count; n < lines.end; n += count, left = 0) {
            count = std::min(across - left, lines.end - n);
            body(image, row, Span{left, left + count});
            if (++row == window.v.count) row = 0, image++;
        }
    }

    // Copy the elements `part` of some lines, `pitch` bytes apart. Each is followed by zeros, and then by litter.
    __attribute__((noinline)) void copy(Span lines, Span part, std::uint8_t* to, Index pitch) const {
        const Axis v = window.v, h = window.h;
        const CodeCopier codes = copier;
        const Index C = images.shape[3], length = h.ksize * C, hop = images.stride[2], top = part.begin / length;
        // In these windows, each row of the kernel reads one run of memory.
        const bool runs = h.ksize == 1 || (hop == C && h.dilate == 1);
        const Span whole = runs ? within(-h.pad, h.stride, h.count, h.size - h.ksize + 1) : Span{0, 0};
        each_run(lines, [&](Index image, Index row, Span columns) INLINED {
            for (Index u = top; u * length < part.end; u++) {
                const Index first = std::max<Index>(part.begin - u * length, 0),
                            last = std::min(part.end - u * length, length);
                const Index y = place(v, row, u), first_tap = first ? first / C : 0;
                const std::uint8_t* pixels = images.at(image, std::max<Index>(y, 0));
                std::uint8_t* target = to + (u * length + first - part.begin);
                for (Index column = columns.begin; column < columns.end;) {
                    if (y >= 0 && whole.begin <= column && column < whole.end) {
                        Index from = (column * h.stride - h.pad) * hop + first;
                        for (const Index end = std::min(columns.end, whole.end); column < end; column++)
                            codes.copy(target, pixels + from, last - first), from += h.stride * hop, target += pitch;
                        continue;
                    }
                    if (runs) {  // the run has padding at its ends
                        const Index x = column * h.stride - h.pad, left = x * C;
                        const Index begin = y < 0 ? last : std::clamp(-left, first, last);
                        const Index end = std::clamp(h.size * C - left, begin, last);
                        codes.pad(target, begin - first);
                        if (begin < end) codes.copy(target + (begin - first), pixels + (x * hop + begin), end - begin);
                        codes.pad(target + (end - first), last - end);
                    }
                    for (Index t = first_tap, at = first; !runs && at < last; at = ++t * C) {
                        const Index x = y < 0 ? -1 : place(h, column, t), size = std::min((t + 1) * C, last) - at;
                        if (x < 0) codes.pad(target + (at - first), size);
                        else codes.copy(target + (at - first), pixels + x * hop + (at - t * C), size);
                    }
                    column++, target += pitch;
                }
            }
            for (Index n = columns.begin; n < columns.end; n++, to += pitch)
                store(to + (part.end - part.begin), Word(0));
        });
    }

    // Whether neighbouring windows overlap by whole words, so that `copy_shared` applies.
    static bool can_share(const Window& w, Index channels) {
        return channels > 0 && channels % 4 == 0 && w.h.dilate == 1 && w.h.stride < w.h.ksize;
    }

    // For `count` windows, `copy_shared` writes rows of pixels that are this many words apart, and at most so many
    // words.
    Index shared_pitch(Index count) const {
        return ((std::min(count, window.h.count) - 1) * window.h.stride + window.h.ksize) * (images.shape[3] / 4);
    }
    Index shared_size(Index count) const { return (count / window.h.count + 2) * window.v.ksize * shared_pitch(count); }

    // Copy the padded pixels of whole lines, of which neighbours share most. Each line gets the offset of its first row
    // of taps. Returns how many words were written, apart from a vector of litter.
    Index copy_shared(Span lines, Word* to, Index* offsets) const {
        const Axis v = window.v, h = window.h;
        const CodeCopier codes = copier;
        const Index C = images.shape[3], hop = images.stride[2], pitch = shared_pitch(lines.end - lines.begin);
        // Whole rows of windows are copied if they fit, and then the next one may need only the pixels below.
        const bool whole = h.count <= lines.end - lines.begin;
        const Index fresh = whole && v.dilate == 1 ? std::min(v.stride, v.ksize) : v.ksize;
        Index end = 0;
        each_run(lines, [&](Index image, Index row, Span columns) INLINED {
            const Span copied = whole ? Span{0, h.count} : columns;
            const Index left = copied.begin * h.stride - h.pad, width = pitch / (C / 4);
            for (Index u = end && row ? v.ksize - fresh : 0; u < v.ksize; u++, end += pitch) {
                const Index y = place(v, row, u);
                const Span inside = y < 0 ? Span{0, 0} : within(left, 1, width, h.size);
                auto* target = reinterpret_cast<std::uint8_t*>(to + end);
                codes.pad(target, inside.begin * C);
                for (Index x = inside.begin, step = hop == C ? inside.end - x : 1; x < inside.end; x += step)
                    codes.copy(target + x * C, images.at(image, y, left + x), step * C);
                codes.pad(target + inside.end * C, (width - inside.end) * C);
            }
            for (Index n = columns.begin; n < columns.end; n++)
                *offsets++ = end - v.ksize * pitch + (n - copied.begin) * h.stride * (C / 4);
        });
        return end;
    }

    // Write strips, `across` words apart, in which the elements `rows` of a line are the rows, and `lines` run along K.
    void interleave(Span lines, Span rows, Word* to, Index across) const {
        constexpr Index GROUP = 32, WIDTH = 256, PITCH = WIDTH + 64;
        alignas(64) std::uint8_t group[GROUP][PITCH];
        for (Index k = lines.begin; k < lines.end; k += GROUP)
            for (Index top = rows.begin; top < rows.end; top += WIDTH) {
                const Index count = std::min(GROUP, lines.end - k), width = std::min(WIDTH, rows.end - top);
                copy({k, k + count}, {top, top + width}, group[0], PITCH);
                for (Index i = count; i % 4; i++) std::memset(group[i], 0, PITCH);
                for (Index i = 0; width % STRIP_ROWS && i < count; i++) std::memset(group[i] + width, 0, STRIP_ROWS);
                Word* strip = to + (top - rows.begin) / STRIP_ROWS * across + (k - lines.begin) / 4 * STRIP_ROWS;
                for (Index r = 0; r < width; r += STRIP_ROWS, strip += across)
                    for (Index i = 0; i < count; i += 4)
                        UNROLL for (Index c = 0; c < STRIP_ROWS; c += LANES) {
                            Words quads = {};
                            UNROLL for (int j = 0; j < 4; j++) quads |= widened(group[i + j] + r + c) << 8 * j;
                            store(strip + i / 4 * STRIP_ROWS + c, quads);
                        }
            }
    }
};
