// The plain product with packed MXFP4 weights.

#include "gemm/cuda/kernels.h"
#include "gemm/cuda/mxfp4.cuh"
#include "gemm/cuda/pipeline.cuh"

namespace dropforge::gemm::cuda {

static_assert(spreads_every_code());

void launch_mxfp4(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  launch_widened<Path::kMxfp4, Mxfp4>(plan, device, card, stream);
}

}  // namespace dropforge::gemm::cuda
