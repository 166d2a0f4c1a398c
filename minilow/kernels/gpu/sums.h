// A few float64 sums for each channel, in an order that depends on the shape alone.
//
// A block takes `breadth` neighbouring channels (a power of two) and the slice blockIdx.y of their elements.
// Its sums go to partial (slices, sums, channels).
#pragma once

constexpr int SUM_THREADS = 256;

#define FOR_EACH_IN_SLICE(i, n, breadth) \
    STRIDE_LOOP(i, n, (blockIdx.y * SUM_THREADS + threadIdx.x) / breadth, gridDim.y * SUM_THREADS / breadth)

FORMULA i64 channel_of_thread(int breadth) { return (i64)blockIdx.x * breadth + threadIdx.x % breadth; }

template <int COUNT>
FORMULA void store_sums(const double (&own)[COUNT], double* partial, i64 channels, int breadth) {
    __shared__ double sums[COUNT][SUM_THREADS];
    const int t = threadIdx.x;
    for (int k = 0; k < COUNT; ++k) sums[k][t] = own[k];
    for (int half = SUM_THREADS / 2; half >= breadth; half /= 2) {
        __syncthreads();
        for (int k = 0; k < COUNT && t < half; ++k) sums[k][t] += sums[k][t + half];
    }
    const i64 c = channel_of_thread(breadth);
    if (t < breadth && c < channels)
        for (int k = 0; k < COUNT; ++k) partial[(COUNT * blockIdx.y + k) * channels + c] = sums[k][t];
}
