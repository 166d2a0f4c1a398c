// Replaces the calls of cuDNN that need a device: the handle, the workspace size and the three convolutions.
// It is compiled against the real cudnn.h and linked to the real library, which keeps the descriptors.
#include <cudnn.h>
#include <math.h>
#include <string.h>

#include <vector>

extern "C" {
int refused_algorithms, refuses_nhwc;  // set by tests; the first has a bit for each algorithm
int first_workspace_mib;               // set by tests: what algorithm 1 asks for, if not 0
int convolutions, nhwc_convolutions;   // read by tests
}

namespace {

constexpr size_t workspace_bytes = 48;
struct Handle {
    bool has_stream;
};

// Finite float16 values; not every compiler has the type.
double from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    return (bits >> 15 ? -1 : 1) * (exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24));
}
uint16_t to_half(double x) {
    const int exponent = ilogb(fmax(fabs(x), 0x1p-14));
    return (x < 0) << 15 | (((exponent + 14) << 10) + (int)rint(ldexp(fabs(x), 10 - exponent)));
}

struct Array {
    cudnnDataType_t type;
    int shape[4], strides[4];
    char* data;

    Array(cudnnTensorDescriptor_t descriptor, const void* values) : data((char*)values) {
        cudnnGetTensor4dDescriptor(descriptor, &type, shape, shape + 1, shape + 2, shape + 3, strides,
                                   strides + 1, strides + 2, strides + 3);
    }
    Array(cudnnFilterDescriptor_t descriptor, const void* values) : data((char*)values) {
        cudnnTensorFormat_t format;
        cudnnGetFilter4dDescriptor(descriptor, &type, &format, shape, shape + 1, shape + 2, shape + 3);
        const bool last = format == CUDNN_TENSOR_NHWC;
        strides[0] = shape[1] * shape[2] * shape[3];
        strides[1] = last ? 1 : shape[2] * shape[3];
        strides[3] = last ? shape[1] : 1;
        strides[2] = shape[3] * strides[3];
    }
    int index(int n, int c, int h, int w) const {
        return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
    }
    double get(int i) const {
        if (type == CUDNN_DATA_HALF) return from_half(((uint16_t*)data)[i]);
        return type == CUDNN_DATA_FLOAT ? ((float*)data)[i] : ((double*)data)[i];
    }
    void set(int i, double value) const {
        if (type == CUDNN_DATA_HALF) ((uint16_t*)data)[i] = to_half(value);
        if (type == CUDNN_DATA_FLOAT) ((float*)data)[i] = value;
        if (type == CUDNN_DATA_DOUBLE) ((double*)data)[i] = value;
    }
};

struct Problem {
    cudnnHandle_t handle;
    cudnnTensorDescriptor_t x;
    cudnnFilterDescriptor_t w;
    cudnnConvolutionDescriptor_t conv;
    cudnnTensorDescriptor_t y;
    int algorithm;

    bool nhwc() const { return Array(x, nullptr).strides[3] != 1; }

    cudnnStatus_t workspace(size_t* bytes) const {
        int shape[4];
        if (auto status =
                cudnnGetConvolution2dForwardOutputDim(conv, x, w, shape, shape + 1, shape + 2, shape + 3))
            return status;
        if (!((Handle*)handle)->has_stream || algorithm > 1 ||
            memcmp(shape, Array(y, nullptr).shape, sizeof shape))
            return CUDNN_STATUS_BAD_PARAM;
        if (refused_algorithms >> algorithm & 1 || (refuses_nhwc && nhwc()))
            return CUDNN_STATUS_NOT_SUPPORTED;
        *bytes = algorithm == 1 && first_workspace_mib ? size_t(first_workspace_mib) << 20 : workspace_bytes;
        return CUDNN_STATUS_SUCCESS;
    }

    // Computes data[target] from the other two of x, w and y.
    cudnnStatus_t run(std::vector<const void*> data, int target, const void* alpha, const void* beta,
                      void* scratch, size_t scratch_bytes) const {
        size_t needed;
        if (auto status = workspace(&needed)) return status;
        const Array arrays[] = {{x, data[0]}, {w, data[1]}, {y, data[2]}};
        const auto &image = arrays[0], &filter = arrays[1], &result = arrays[2], &out = arrays[target];
        int pad[2], stride[2], dilate[2], groups;
        cudnnConvolutionMode_t mode;
        cudnnDataType_t compute;
        cudnnMathType_t math;
        cudnnGetConvolution2dDescriptor(conv, pad, pad + 1, stride, stride + 1, dilate, dilate + 1, &mode,
                                        &compute);
        cudnnGetConvolutionGroupCount(conv, &groups);
        cudnnGetConvolutionMathType(conv, &math);
        const bool wide = out.type == CUDNN_DATA_DOUBLE;
        const auto number = [&](const void* p) { return wide ? *(double*)p : *(float*)p; };
        if (mode != CUDNN_CROSS_CORRELATION || compute != (wide ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT) ||
            (out.type == CUDNN_DATA_FLOAT && math != CUDNN_FMA_MATH) || image.type != filter.type ||
            image.type != result.type || number(alpha) != 1 || number(beta) != 0 || scratch_bytes < needed)
            return CUDNN_STATUS_BAD_PARAM;
        memset(scratch, 0, needed);

        std::vector<double> sums(out.shape[0] * out.strides[0]);
        const int pixels = result.shape[2] * result.shape[3], taps = filter.shape[2] * filter.shape[3];
        for (int i = 0; i < result.shape[0] * result.shape[1] * pixels; ++i)
            for (int j = 0; j < filter.shape[1] * taps; ++j) {
                const int n = i / pixels / result.shape[1], k = i / pixels % result.shape[1];
                const int p = i % pixels / result.shape[3], q = i % result.shape[3];
                const int c = j / taps, r = j % taps / filter.shape[3], s = j % filter.shape[3];
                const int row = p * stride[0] + r * dilate[0] - pad[0];
                const int column = q * stride[1] + s * dilate[1] - pad[1];
                if (row < 0 || row >= image.shape[2] || column < 0 || column >= image.shape[3]) continue;
                const int channel = k / (filter.shape[0] / groups) * filter.shape[1] + c;
                const int at[] = {image.index(n, channel, row, column), filter.index(k, c, r, s),
                                  result.index(n, k, p, q)};
                const int a = (target + 1) % 3, b = (target + 2) % 3;
                sums[at[target]] += arrays[a].get(at[a]) * arrays[b].get(at[b]);
            }
        for (size_t i = 0; i < sums.size(); ++i) out.set(i, sums[i]);
        ++convolutions;
        nhwc_convolutions += nhwc();
        return CUDNN_STATUS_SUCCESS;
    }
};

}  // namespace

// cudnn.h has declared these extern "C", so a parameter that differs from the real one does not compile.
typedef cudnnTensorDescriptor_t Tensor;
typedef cudnnFilterDescriptor_t Filter;
typedef cudnnConvolutionDescriptor_t Conv;
typedef const void* In;

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    *handle = (cudnnHandle_t) new Handle{false};
    return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    delete (Handle*)handle;
    return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t) {
    ((Handle*)handle)->has_stream = true;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, Tensor x, Filter w, Conv conv,
                                                      Tensor y, cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
    return Problem{handle, x, w, conv, y, algorithm}.workspace(bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t handle, Filter w, Tensor y,
                                                           Conv conv, Tensor x,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t* bytes) {
    return Problem{handle, x, w, conv, y, algorithm}.workspace(bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t handle, Tensor x, Tensor y,
                                                             Conv conv, Filter w,
                                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                                             size_t* bytes) {
    return Problem{handle, x, w, conv, y, algorithm}.workspace(bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, In alpha, Tensor x, In x_data, Filter w,
                                      In w_data, Conv conv, cudnnConvolutionFwdAlgo_t algorithm,
                                      void* scratch, size_t bytes, In beta, Tensor y, void* y_data) {
    return Problem{handle, x, w, conv, y, algorithm}.run({x_data, w_data, y_data}, 2, alpha, beta, scratch,
                                                         bytes);
}
cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, In alpha, Filter w, In w_data, Tensor y,
                                           In y_data, Conv conv, cudnnConvolutionBwdDataAlgo_t algorithm,
                                           void* scratch, size_t bytes, In beta, Tensor x, void* x_data) {
    return Problem{handle, x, w, conv, y, algorithm}.run({x_data, w_data, y_data}, 0, alpha, beta, scratch,
                                                         bytes);
}
cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, In alpha, Tensor x, In x_data, Tensor y,
                                             In y_data, Conv conv, cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* scratch, size_t bytes, In beta, Filter w, void* w_data) {
    return Problem{handle, x, w, conv, y, algorithm}.run({x_data, w_data, y_data}, 1, alpha, beta, scratch,
                                                         bytes);
}

}  // extern "C"
