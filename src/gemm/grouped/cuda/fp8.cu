// The grouped product's instances for FP8 tensor cores.

#include <cuda_fp8.h>

#include "gemm/cuda/folded.cuh"
#include "gemm/grouped/cuda/pipeline.cuh"

namespace dropforge::gemm::grouped {

void launch_fp8(const Launch& launch) {
  using Fp8 = __nv_fp8_e4m3;
  using enum Scaling;
  if (launch.plan.product.path == Path::kFp8)
    return launch_format<Mapped<1>, Fp8, kEachStep>(launch);
  switch (launch.plan.scaling) {
    case kAtTheEnd: return launch_format<cuda::Folded, Fp8, kAtTheEnd>(launch);
    case kEachStep: return launch_format<cuda::Folded, Fp8, kEachStep>(launch);
    case kEachSlice: return launch_format<cuda::Folded, Fp8, kEachSlice>(launch);
  }
}

}  // namespace dropforge::gemm::grouped
