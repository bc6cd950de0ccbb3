// The GEMM with a block for each tile, whose loop then runs once, and with a block for each SM.

#include "gemm.cuh"

namespace snippets::persistent_kernels {

void run() {
  for (const int k : {512, 4096}) {
    gemm::Product product(4096, 4096, k);
    const auto run_on = [&](const std::string& name, int blocks) {
      product.run("k = " + std::to_string(k) + ", " + name,
                  [&] { product.launch<4>(gemm::kernel<4>, {.blocks = blocks}); });
    };
    run_on("a block for each tile", product.tiles());
    run_on("a block for each SM", multiprocessors());
  }
}

const Program program("persistent_kernels", run);

}  // namespace snippets::persistent_kernels
