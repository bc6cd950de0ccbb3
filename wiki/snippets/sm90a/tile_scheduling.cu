// The GEMM with its tiles taken row by row, and in bands. B is twice the size of the L2, so in row
// order each row of tiles reads it from memory again.

#include "gemm.cuh"

namespace snippets::tile_scheduling {

void run() {
  gemm::Product product(1536, 16384, 4096);  // 12 rows of tiles, so the last band is narrower
  product.run("row by row", [&] { product.launch<4>(gemm::kernel<4>, {.band = 1}); });
  product.run("bands of 8 rows", [&] { product.launch<4>(gemm::kernel<4>, {.band = 8}); });
}

const Program program("tile_scheduling", run);

}  // namespace snippets::tile_scheduling
