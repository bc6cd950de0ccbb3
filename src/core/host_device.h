// Marks a function that host code and kernels share.
#pragma once

#ifdef __CUDACC__
#define DROPFORGE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define DROPFORGE_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define DROPFORGE_UNROLL _Pragma("unroll")
#else
#define DROPFORGE_UNROLL
#endif
