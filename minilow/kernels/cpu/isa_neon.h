// The primitives that both AArch64 families share. Each includes this inside its namespace.

constexpr int LANES = 4;
constexpr int ORDERED_ROWS = 8, CODE_ROWS = 4, CODE_STRIPS = 1;
#include "vectors.h"

ALWAYS_INLINE Word lane_bits(Ints mask) { return vaddvq_s32(mask & Ints{1, 2, 4, 8}); }
ALWAYS_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

// The look-up is by bytes, so index i becomes the bytes 4 i to 4 i + 3.
ALWAYS_INLINE Floats pick(const float* four, Words index) {
    return Floats(vqtbl1q_u8(load<Bytes>(four), Bytes((index & 3) * 0x04040404 + 0x03020100)));
}

ALWAYS_INLINE void load_columns(const float* p, Index stride, Floats (&out)[4]) {
    Floats rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = load(p + r * stride);
    const Floats a = vzip1q_f32(rows[0], rows[2]), b = vzip2q_f32(rows[0], rows[2]);
    const Floats c = vzip1q_f32(rows[1], rows[3]), d = vzip2q_f32(rows[1], rows[3]);
    out[0] = vzip1q_f32(a, c);
    out[1] = vzip2q_f32(a, c);
    out[2] = vzip1q_f32(b, d);
    out[3] = vzip2q_f32(b, d);
}

ALWAYS_INLINE Words widened(const std::uint8_t* p) { return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<Word>(p))))); }

// A table counts 128 bits in 2.7 vector operations, and `cnt` needs at least 3.
ALWAYS_INLINE Bytes load_table(const std::uint8_t* sixteen) { return load<Bytes>(sixteen); }
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
#define PIN(v) asm("" : "+w"(v))
