// Gated DeltaNet as an associative memory. Two prompts store values under keys, each in its own
// slot of a state pool; one decode step then asks each of them for a value back.
//
// This runs on the CPU. For a GPU, view device memory with Device::cuda(), and give prefill a
// workspace of workspace_bytes(args).
#include <dropforge/gdn.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

using dropforge::DType;
using dropforge::Tensor;
namespace gdn = dropforge::gdn;

int main() {
  constexpr std::int64_t kSlots = 4;
  constexpr std::int64_t kKeySize = 3;  // One head, whose values are single numbers.
  std::vector<float> pool(kSlots * kKeySize);
  std::vector<std::int32_t> slots{3, 1};
  const Tensor state = Tensor::contiguous(pool.data(), DType::kFloat32, {kSlots, 1, 1, kKeySize});
  const Tensor state_indices = Tensor::contiguous(slots.data(), DType::kInt32, {2});
  const auto rows = [](std::vector<float>& data, std::int64_t size) {
    return Tensor::contiguous(data.data(), DType::kFloat32, {std::ssize(data) / size, 1, size});
  };

  // The first prompt stores 10, 20 and 30 under three keys. The second stores 40, then replaces it.
  std::vector<std::int32_t> offsets{0, 3, 5};
  std::vector<float> keys{1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 1, 0};
  std::vector<float> values{10, 20, 30, 40, 50};
  std::vector<float> out(5);
  gdn::prefill({.q = rows(keys, kKeySize),
                .k = rows(keys, kKeySize),
                .v = rows(values, 1),
                .out = rows(out, 1),
                .offsets = Tensor::contiguous(offsets.data(), DType::kInt32, {3}),
                .state = state,
                .state_indices = state_indices});

  // Both are asked for the middle key. Each forgets half, and with a beta of 0 stores nothing new.
  keys = {0, 1, 0, 0, 1, 0};
  values = {0, 0};
  out.resize(2);
  std::vector<float> decay{0.5, 0.5};
  std::vector<float> beta{0, 0};
  gdn::decode({.q = rows(keys, kKeySize),
               .k = rows(keys, kKeySize),
               .v = rows(values, 1),
               .out = rows(out, 1),
               .g = Tensor::contiguous(decay.data(), DType::kFloat32, {2, 1}),
               .beta = Tensor::contiguous(beta.data(), DType::kFloat32, {2, 1}),
               .state = state,
               .state_indices = state_indices,
               .decay_form = gdn::DecayForm::kLinear,
               .scale = 1});

  std::cout << "recalled " << out[0] << " and " << out[1] << "\n";
  return out == std::vector<float>{10, 25} ? EXIT_SUCCESS : EXIT_FAILURE;
}
