// The few types that cudnn.h takes from the CUDA runtime, whose own header needs the whole toolkit.
#pragma once
#include <library_types.h>
#include <stddef.h>
#include <stdint.h>

typedef struct CUstream_st* cudaStream_t;
typedef struct CUgraph_st* cudaGraph_t;
