// Two float64 sums for each channel, in an order that depends on the shape alone.
//
// A block takes `breadth` neighbouring channels (a power of two) and the slice blockIdx.y of their elements.
// Its sums go to partial (slices, 2, channels).
#pragma once

constexpr int SUM_THREADS = 256;

#define FOR_EACH_IN_SLICE(i, n, breadth) \
    STRIDE_LOOP(i, n, (blockIdx.y * SUM_THREADS + threadIdx.x) / breadth, gridDim.y * SUM_THREADS / breadth)

FORMULA i64 channel_of_thread(int breadth) { return (i64)blockIdx.x * breadth + threadIdx.x % breadth; }

FORMULA void store_sums(double first, double second, double* partial, i64 channels, int breadth) {
    __shared__ double sums[2][SUM_THREADS];
    const int t = threadIdx.x;
    sums[0][t] = first;
    sums[1][t] = second;
    for (int half = SUM_THREADS / 2; half >= breadth; half /= 2) {
        __syncthreads();
        if (t < half) sums[0][t] += sums[0][t + half], sums[1][t] += sums[1][t + half];
    }
    const i64 c = channel_of_thread(breadth);
    if (t < breadth && c < channels)
        for (int k = 0; k < 2; ++k) partial[(2 * blockIdx.y + k) * channels + c] = sums[k][t];
}
