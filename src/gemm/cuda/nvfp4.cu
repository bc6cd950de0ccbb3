// The plain product with packed NVFP4 weights.

#include "gemm/cuda/kernels.h"
#include "gemm/cuda/nvfp4.cuh"
#include "gemm/cuda/pipeline.cuh"

namespace dropforge::gemm::cuda {

void launch_nvfp4(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  launch_widened<Path::kNvfp4, Nvfp4>(plan, device, card, stream);
}

}  // namespace dropforge::gemm::cuda
