// Reads bytes as floats, less their zero point.
struct CodeReader {
    bool is_plain;  // unsigned, with a zero point of 0
    std::uint8_t padding;
    Word flip;
    float offset;

    // A byte in the low bits of 2^23 adds its value.
    CodeReader(SpanFields fields, int zero) {
        const bool is_signed = CodeSpan(fields).low < 0;
        const int shift = is_signed ? 128 : 0;
        require(0 <= zero + shift && zero + shift <= 255, "a zero point must fit the bytes");
        is_plain = !is_signed && !zero;
        padding = std::uint8_t(zero);
        flip = bits_of(0x1p23f) | shift;
        offset = 0x1p23f + (shift + zero);
    }

    template <bool PLAIN = false>
    ALWAYS_INLINE Floats read(const std::uint8_t* codes) const {
        return PLAIN ? __builtin_convertvector(Ints(widened(codes)), Floats) : Floats(widened(codes) ^ flip) - offset;
    }

    void widen(const std::uint8_t* codes, Index count, float step, float* to) const {
        const CodeReader local = *this;  // a copy that no store can alias
        Index i = 0;
        for (; i + LANES <= count; i += LANES) store(to + i, local.read(codes + i) * step);
        for (; i < count; i++) to[i] = (float_of(codes[i] ^ flip) - offset) * step;
    }
};

inline void dequantize(CodesIn<1> codes, SpanFields span, int zero, float step, Out<1> out) {
    const CodeReader reader(span, zero);
    expect("codes", codes, codes.shape);
    expect("out", out, codes.shape);
    parallel_runs(codes.size(), 0.2 * codes.size(), [&](Index begin, Index end) {
        reader.widen(codes.data + begin, end - begin, step, out.data + begin);
    });
}
