// The GEMM with rings of two to four stages, which is all that fit.

#include "gemm.cuh"

namespace snippets::pipeline_stages {

template <uint32_t... kStages>
void run_with(gemm::Product& product) {
  (product.run(std::to_string(kStages) + " stages",
               [&] { product.launch<kStages>(gemm::kernel<kStages>); }),
   ...);
}

void run() {
  gemm::Product product(4096, 4096, 4096);
  run_with<2, 3, 4>(product);
}

const Program program("pipeline_stages", run);

}  // namespace snippets::pipeline_stages
