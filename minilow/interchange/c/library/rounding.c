/* From a layer's sums to the next one's integers. */

KERNEL int32_t clamp(int32_t n, int32_t low, int32_t high) {
    return n < low ? low : n > high ? high : n;
}

/* The number of the rising thresholds that a sum reaches. */
KERNEL int32_t thresholds_reached(int32_t sum, const int32_t *thresholds, int32_t count) {
    int32_t low = 0;
    while (low < count) {
        const int32_t middle = (low + count) / 2;
        if (sum >= thresholds[middle]) low = middle + 1;
        else count = middle;
    }
    return low;
}

/* How the model rounds where a line in fixed point is within `margin` of a tie. A tie itself goes down if the integer
 * above has the parity `odd_ties`. The model's floats round the other way than the line for the sorted `keys`. */
typedef struct {
    uint32_t margin;
    int32_t odd_ties, count;
    const uint32_t *keys;
} Ties;

/* Returns `above`, or the integer below it. `fraction` is that of the line plus the margin. */
SHARED int32_t settle(const Ties *ties, int32_t above, uint32_t fraction, uint32_t key) {
    int32_t down = fraction < ties->margin || (fraction == ties->margin && (above & 1) == ties->odd_ties);
    for (int32_t low = 0, high = ties->count; low < high;) {
        const int32_t middle = (low + high) / 2;
        if (ties->keys[middle] == key) return above - !down;
        if (ties->keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    return above - down;
}

/* The nearest whole number. Ties go to even. */
static float nearest(float v) {
    if (!(v > -8388608.0f && v < 8388608.0f)) return v;
    const int32_t n = (int32_t)v, away = v < 0 ? -1 : 1;
    const float rest = (v - (float)n) * (float)away;
    return (float)(rest > 0.5f || (rest == 0.5f && n % 2) ? n + away : n);
}

/* Without its fraction. A float from 2^23 on has none. */
static float truncated(float v) {
    return v > -8388608.0f && v < 8388608.0f ? (float)(int32_t)v : v;
}

/* exp(x) for x <= 0, with the very roundings of the model's softmax. */
static float decay(float x) {
    if (!(x >= -87.0f)) return 0;
    const float n = nearest(x * 1.44269504f);
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f; /* ln 2 in two parts */
    const float r2 = r * r;
    const float tail = (1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040));
    const float series = 1.0f + (r + r2 * ((0.5f + r * (1.0f / 6)) + r2 * tail));
    const union { uint32_t bits; float value; } power = {(uint32_t)((int32_t)n + 127) << 23};
    return series * power.value;
}

/* The total of 16 partial sums, in the model's order. */
static float total_of(float parts[16]) {
    for (int32_t half = 8; half; half /= 2) {
        for (int32_t i = 0; i < half; i++) parts[i] += parts[i + half];
    }
    return parts[0];
}
