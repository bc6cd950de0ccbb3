// The grouped product's instances for 16-bit tensor cores.

#include "gemm/cuda/mxfp4.cuh"
#include "gemm/cuda/nvfp4.cuh"
#include "gemm/grouped/cuda/pipeline.cuh"

namespace dropforge::gemm::grouped {
namespace {

template <class Element>
void launch_for(const Launch& launch) {
  switch (launch.plan.product.path) {
    case Path::kMxfp4: return launch_format<cuda::Mxfp4<Element>, Element>(launch);
    case Path::kNvfp4: return launch_format<cuda::Nvfp4<Element>, Element>(launch);
    default: return launch_format<Mapped<2>, Element>(launch);
  }
}

}  // namespace

void zero_counter(int* counter, Stream stream) {
  check_cuda(cudaMemsetAsync(counter, 0, sizeof *counter, stream), "gemm: zeroing the counter");
}

void launch_16_bit(const Launch& launch) {
  const DType dtype = launch.plan.product.params.a.dense.dtype;
  dtype == DType::kBFloat16 ? launch_for<bf16>(launch) : launch_for<fp16>(launch);
}

}  // namespace dropforge::gemm::grouped
