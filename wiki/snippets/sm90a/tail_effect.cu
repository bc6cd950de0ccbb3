// The GEMM on outputs that are, for 132 SMs, one wave of tiles, a little more, and two waves.

#include "gemm.cuh"

namespace snippets::tail_effect {

void run() {
  for (const int n : {2816, 3072, 5632}) {
    gemm::Product product(1536, n, 4096);
    product.run(std::to_string(product.tiles()) + " tiles",
                [&] { product.launch<4>(gemm::kernel<4>); });
  }
}

const Program program("tail_effect", run);

}  // namespace snippets::tail_effect
