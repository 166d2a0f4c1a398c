// Sliding windows over channels-last images. reference/windows.py defines each kernel.
// Each output element gathers its inputs, so it has one writer and a fixed order of addition.

struct Extent {
    i64 size;                   // of the output
    i64 sources, places, taps;  // pixels or windows of the input, rows of the table, and its columns
    i64 channels;
};

// The coordinates of element i of (batch, place, channel), or of (batch, place, tap, channel).
struct Element {
    i64 batch, place, tap, channel;
};
FORMULA Element element_at(i64 i, Extent extent, i64 taps = 1) {
    const i64 row = i / extent.channels, window = row / taps;
    return {window / extent.places, window % extent.places, row % taps, i % extent.channels};
}

KERNEL void unfold(const float* x, Strides step, const int* taps, float* out, Extent extent) {
    FOR_EACH(i, extent.size) {
        const Element e = element_at(i, extent, extent.taps);
        const int pixel = taps[e.place * extent.taps + e.tap];
        out[i] = pixel < 0 ? 0.0f : x[e.batch * step.s0 + pixel * step.s1 + e.channel * step.s2];
    }
}

KERNEL void unfold_bits(const u32* words, Strides step, const float* taint, const int* taps, u32* out,
                        float* out_taint, Extent extent) {
    FOR_EACH(i, extent.size) {
        const Element e = element_at(i, extent, extent.taps);
        const int* window = taps + e.place * extent.taps;
        const int pixel = window[e.tap];
        out[i] = pixel < 0 ? 0 : words[e.batch * step.s0 + pixel * step.s1 + e.channel * step.s2];
        if (e.tap == 0 && e.channel == 0) {
            float product = 1.0f;
            for (int t = 0; t < extent.taps; ++t)
                if (window[t] >= 0) product *= taint[e.batch * extent.sources + window[t]];
            out_taint[e.batch * extent.places + e.place] = product;
        }
    }
}

KERNEL void fold(const float* columns, Strides step, const int* taps, float* out, Extent extent) {
    FOR_EACH(i, extent.size) {
        const Element e = element_at(i, extent);
        float sum = 0.0f;
        for (int t = 0; t < extent.taps; ++t) {
            const int window = taps[e.place * extent.taps + t];
            if (window >= 0)
                sum += columns[e.batch * step.s0 + window * step.s1 + t * step.s2 + e.channel * step.s3];
        }
        out[i] = sum;
    }
}

KERNEL void max_pool(const float* x, Strides step, const int* taps, float* out, int* which, Extent extent) {
    FOR_EACH(i, extent.size) {
        const Element e = element_at(i, extent);
        float best = float_of(0xFF800000u);  // -inf
        int winner = 0;
        for (int t = 0; t < extent.taps && !is_nan(best); ++t) {
            const int pixel = taps[e.place * extent.taps + t];
            if (pixel < 0) continue;
            const float value = x[e.batch * step.s0 + pixel * step.s1 + e.channel * step.s2];
            if (!above(best, value, false)) best = value, winner = t;
        }
        out[i] = best;
        which[i] = winner;
    }
}

KERNEL void max_unpool(const float* g, const int* which, const int* taps, float* out, Extent extent) {
    FOR_EACH(i, extent.size) {
        const Element e = element_at(i, extent);
        float sum = 0.0f;
        for (int t = 0; t < extent.taps; ++t) {
            const int window = taps[e.place * extent.taps + t];
            const i64 at = (e.batch * extent.sources + window) * extent.channels + e.channel;
            if (window >= 0 && which[at] == t) sum += g[at];
        }
        out[i] = sum;
    }
}
