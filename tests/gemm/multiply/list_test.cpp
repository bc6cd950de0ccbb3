// Lists of products whose shapes all differ.
#include <deque>

#include "gemm/multiply/product.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

class List : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    if (IsSkipped()) return;
    for (const Shape shape :
         {Shape{80, 130, 64}, Shape{0, 16, 32}, Shape{176, 256, 288}, Shape{3, 40, 1024}}) {
      list.push_back(
          products.emplace_back(GetParam(), pair_named("nvfp4 x nvfp4").with(shape)).args());
    }
    const auto bytes = static_cast<std::int64_t>(gemm::workspace_bytes(list));
    memory = std::make_unique<Memory>(device_of(GetParam()), bytes);
    memory->upload();
  }

  [[nodiscard]] std::string refusal(std::size_t bytes) const {
    return test::refusal([&] { gemm::multiply(list, {memory->on_device(), bytes}); });
  }

  std::deque<Product> products;
  std::vector<gemm::Args> list;
  std::unique_ptr<Memory> memory;
};
DROPFORGE_ON_PRODUCT_TARGETS(List);

TEST_P(List, GivesEachItsOwnResult) {
  for (Product& product : products) {
    EXPECT_TRUE(product.run([&] { EXPECT_EQ(refusal(memory->bytes()), "none"); }).is_close());
  }
}

TEST_P(List, IsRefusedWholeAndNamesTheProduct) {
  list.back().out.shape[0] = 2;
  EXPECT_EQ(refusal(memory->bytes()),
            "gemm.multiply: out: expected shape [3, 40], got [2, 40] (in product 3)");
  for (Product& product : products) EXPECT_TRUE(product.is_untouched());
}

TEST_P(List, MayBeEmpty) {
  list.clear();
  EXPECT_EQ(gemm::workspace_bytes(list), 0);
  EXPECT_EQ(refusal(0), "none");
}

}  // namespace
}  // namespace dropforge::test
