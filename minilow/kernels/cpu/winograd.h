// A quicker task for dot_codes.h, for 3x3 windows with a stride of 1, where the products would have 16 bits anyway.
// Winograd's F(2x2, 3x3) (Lavin and Gray 2016) gives a square of 2x2 results from 16 products for each channel, not 36.
//
// With the filters' transform doubled along each axis, everything is an integer, and the sums come out exactly four
// times too large. A transformed pixel has 11 bits and a transformed weight 12.

#if !defined(QUAD_PRODUCTS) && !defined(GENERIC_PAIRS)
#define WINOGRAD

class WinogradTask {
public:
    static constexpr Index MOST_SQUARES = 50;

    static Index squares(const CodeProduct& p) {
        return p.a.shape[1] * ceil_div(p.window.v.count, 2) * ceil_div(p.window.h.count, 2);
    }

    static bool pays(const CodeProduct& p) {
        const auto fits = [](const Axis& a) { return a.ksize == 3 && a.stride == 1 && a.dilate == 1; };
        const Index C = p.a.shape[4], run = Multiplier(p.a_span, p.b_span.signed_peak()).run;
        if (!fits(p.window.v) || !fits(p.window.h) || p.transposed || !p.is_plain() || p.wrap) return false;
        if (C == 0 || C % (4 * LANES) || run >= 3) return false;
        // In products of 16 bits for each weight. Those of PAIRS cost three quarters as much.
        const double transforms = 1.1 + 8.0 / C + 8.0 / p.out.shape[2];
        return 16 * transforms * round_up(squares(p), CODE_ROWS) + 30 < 9 * p.out.shape[1] * (run ? 0.75 : 1);
    }

    WinogradTask(const CodeProduct& p, Index g, Span squares, Span columns)
        : p(p), g(g), first(squares.begin), count(squares.end - first), columns(columns) {
        const Index words = 16 * (pixel_pitch + filter_pitch + sum_pitch);
        pixels = static_cast<Word*>(scratch(words * sizeof(Word) + C));
        filters = pixels + 16 * pixel_pitch, sums = filters + 16 * filter_pitch;
        blank = reinterpret_cast<std::uint8_t*>(pixels + words);
        std::memset(blank, p.fill, C);
        for (Index n = 0; n < count; n++) places[n] = place_of(first + n);
    }

    void run() const {
        for (Index n = 0; n < rows; n++) transform_pixels(n);
        for (Index c = columns.begin; c < columns.end; c += TILE_WIDTH) {
            transform_filters(c);
            for (int point = 0; point < 16; point++) multiply(point);
            write(c);
        }
    }

private:
    struct Place {
        Index image, row, column;  // of a square's first result
    };
    static constexpr int V = TILE_WIDTH / LANES;
    const CodeProduct& p;
    const Index g, first, count;
    const Span columns;
    // A word holds two channels: first the even ones of each quad, then the odd ones. Each of the 16 points has a
    // matrix of pixels, filters and sums, which lie no power of two apart.
    const Index C = p.a.shape[4], depth = C / 2, rows = round_up(count, CODE_ROWS);
    const Index pixel_pitch = rows * depth + 16, filter_pitch = depth * TILE_WIDTH + 16, sum_pitch = rows * TILE_WIDTH + 16;
    Word *pixels, *filters, *sums;
    std::uint8_t* blank;
    Place places[MOST_SQUARES];

    Place place_of(Index square) const {
        const Index down = ceil_div(p.window.v.count, 2), across = ceil_div(p.window.h.count, 2);
        return {square / across / down, square / across % down * 2, square % across * 2};
    }

    // The rows that fill up the last tile repeat the last square.
    __attribute__((noinline)) void transform_pixels(Index n) const {
        const Place at = places[std::min(n, count - 1)];
        const std::uint8_t *from[16], shift = p.a_span.low;
        for (int i = 0; i < 16; i++) {
            const Index y = place(p.window.v, at.row, i / 4), x = place(p.window.h, at.column, i % 4);
            from[i] = y < 0 || x < 0 ? blank : p.a.at(g, at.image, y, x);
        }
        const Index pitch = pixel_pitch, quads = C / 4;
        Word* const to = pixels + n * depth;
        for (Index q = 0; q < quads; q += LANES)
            UNROLL for (int odd = 0; odd < 2; odd++) {
                Halves d[4][4];
                UNROLL for (int i = 0; i < 4; i++) {
                    Halves line[4];
                    UNROLL for (int j = 0; j < 4; j++) {
                        const Halves bytes = Halves(load<Bytes>(from[4 * i + j] + 4 * q) - shift);
                        line[j] = odd ? bytes >> 8 : bytes & 255;
                    }
                    d[i][0] = line[0] - line[2], d[i][1] = line[1] + line[2];
                    d[i][2] = line[2] - line[1], d[i][3] = line[1] - line[3];
                }
                UNROLL for (int j = 0; j < 4; j++) {
                    const Halves points[4] = {d[0][j] - d[2][j], d[1][j] + d[2][j], d[2][j] - d[1][j], d[1][j] - d[3][j]};
                    UNROLL for (int i = 0; i < 4; i++) store(to + (4 * i + j) * pitch + odd * quads + q, points[i]);
                }
            }
    }

    // The vector of b's own sums at column c. Its quads follow. The last strip stands in for any beyond it.
    const Word* strip_at(Index c) const { return p.b.at(g, std::min(c / STRIP_ROWS, p.b.shape[1] - 1), c % STRIP_ROWS); }

    __attribute__((noinline)) void transform_filters(Index c) const {
        const Index pitch = filter_pitch, quads = C / 4;
        for (int v = 0; v < V; v++) {
            const Word* from = strip_at(c + v * LANES) + STRIP_ROWS;
            Word* const to = filters + v * LANES;
            for (Index q = 0; q < quads; q++)
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    Shorts w[3][4];
                    UNROLL for (int i = 0; i < 3; i++) {
                        Shorts line[3];
                        UNROLL for (int j = 0; j < 3; j++) {
                            const Words bytes = load<Words>(from + ((3 * i + j) * quads + q) * STRIP_ROWS);
                            line[j] = odd ? odd_bytes(bytes) : even_bytes(bytes);
                        }
                        const Shorts ends = line[0] + line[2];
                        w[i][0] = line[0] + line[0], w[i][1] = ends + line[1];
                        w[i][2] = ends - line[1], w[i][3] = line[2] + line[2];
                    }
                    UNROLL for (int j = 0; j < 4; j++) {
                        const Shorts ends = w[0][j] + w[2][j];
                        const Shorts points[4] = {w[0][j] + w[0][j], ends + w[1][j], ends - w[1][j], w[2][j] + w[2][j]};
                        UNROLL for (int i = 0; i < 4; i++)
                            store(to + (4 * i + j) * pitch + (odd * quads + q) * TILE_WIDTH, points[i]);
                    }
                }
        }
    }

    __attribute__((noinline)) void multiply(int point) const {
        Index offsets[CODE_ROWS];
        UNROLL for (int r = 0; r < CODE_ROWS; r++) offsets[r] = r * depth;
        const StripQuads b = {filters + point * filter_pitch, TILE_WIDTH, STRIP_ROWS};
        const Index steps = depth;
        const Word* a = pixels + point * pixel_pitch;
        for (Word *to = sums + point * sum_pitch, *end = to + rows * TILE_WIDTH; to < end; a += CODE_ROWS * steps) {
            Ints tile[CODE_ROWS][V] = {};
            Multiplier::add_shorts({a, 1, offsets}, b, steps, tile);
            UNROLL for (int r = 0; r < CODE_ROWS; r++)
                UNROLL for (int v = 0; v < V; v++, to += LANES) store(to, tile[r][v]);
        }
    }

    __attribute__((noinline)) void write(Index c) const {
        const Index width = std::min(TILE_WIDTH, columns.end - c), pitch = sum_pitch;
        const Index down = p.window.v.count, across = p.window.h.count;
        float factors[TILE_WIDTH] = {}, biases[TILE_WIDTH] = {};
        for (Index i = 0; i < width; i++)
            factors[i] = *p.b_factor.at(g, c + i), biases[i] = p.bias ? *p.bias.at(g, c + i) : -0.0f;
        Ints lacking[V];
        UNROLL for (int v = 0; v < V; v++) lacking[v] = load<Ints>(strip_at(c + v * LANES)) * (p.a_span.low - int(p.a_zero));
        for (Index n = 0; n < count; n++) {
            Words results[2][2][V];  // sums on the way may wrap
            UNROLL for (int v = 0; v < V; v++) {
                Words m[4][2];
                UNROLL for (int i = 0; i < 4; i++) {
                    const auto at = [&](int j) INLINED { return load<Words>(sums + (4 * i + j) * pitch + n * TILE_WIDTH + v * LANES); };
                    m[i][0] = at(0) + at(1) + at(2), m[i][1] = at(1) - at(2) - at(3);
                }
                UNROLL for (int j = 0; j < 2; j++)
                    results[0][j][v] = m[0][j] + m[1][j] + m[2][j], results[1][j][v] = m[1][j] - m[2][j] - m[3][j];
            }
            const Place at = places[n];
            UNROLL for (int i = 0; i < 4; i++) {
                if (at.row + i / 2 >= down || at.column + i % 2 >= across) continue;
                const Index m = (at.image * down + at.row + i / 2) * across + at.column + i % 2;
                const ResultRow row = {*p.a_factor.at(g, m), p.out.at(g, m, c), factors, biases, width};
                UNROLL for (int v = 0; v < V; v++)
                    row.write(v * LANES, __builtin_convertvector((Ints(results[i / 2][i % 2][v]) >> 2) + lacking[v], Floats));
            }
        }
    }
};
#endif
