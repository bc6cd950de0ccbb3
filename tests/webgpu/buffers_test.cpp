// What only WebGPU has: buffers, bindings, and their limits.
#include <algorithm>
#include <numeric>
#include <thread>

#include "support/random.h"
#include "webgpu/bindings.h"
#include "webgpu/guest.h"

namespace dropforge::test {
namespace {

using webgpu::Binding;
using webgpu::Window;
using WebGpuBuffers = WebGpuTest;

constexpr GateSpec kRawGates{DecayForm::kRaw, BetaForm::kSigmoid};

// wgpu-native lets writable bindings overlap, though WebGPU forbids it, so running proves nothing.
TEST(WebGpuBindings, ObeyTheRulesOnAliasing) {
  for (int seed = 0; seed < 2000; ++seed) {
    Random r(seed);
    std::vector<Window> windows;
    for (int role = 0; role < 11; ++role) {
      const webgpu::Address begin = webgpu::start_of_buffer(r.between(0, 3)) + r.between(0, 9000);
      windows.push_back({role, begin, begin + r.between(1, 900), r.one_in(4)});
      if (r.one_in(5)) windows.back().begin = windows.back().end = 0;
    }
    const webgpu::Limits limits{r.pick({2000U, 20000U}), r.pick({8U, 16U})};
    const std::vector<Binding> bindings = webgpu::bind(windows, webgpu::Words::kAligned, limits);
    for (const Window& w : windows) {
      const auto holds = [&](const Binding& b) {
        return (b.roles >> w.role & 1) != 0 && b.begin <= w.begin && w.end <= b.end &&
               (!w.written || (b.written && b.writable));
      };
      ASSERT_TRUE(w.begin == 0 || std::ranges::count_if(bindings, holds) == 1) << seed;
    }
    for (const Binding& a : bindings) {
      ASSERT_EQ(a.begin % 256 + a.end % 8, 0U) << seed;
      for (const Binding& b : bindings) {
        if (&a == &b || a.begin == 0 || webgpu::buffer_of(a.begin) != webgpu::buffer_of(b.begin)) {
          continue;
        }
        ASSERT_EQ(a.writable, b.writable) << seed;
        ASSERT_TRUE(!a.writable || a.end <= b.begin || b.end <= a.begin) << seed;
      }
    }
  }
}

TEST_F(WebGpuBuffers, OneHoldsEveryTensorAndTheWorkspace) {
  for (const RowLayout rows : {RowLayout::kPacked, RowLayout::kUnaligned}) {
    const Spec spec{.call = rows == RowLayout::kPacked ? Call::kPrefill : Call::kDecode,
                    .lengths = rows == RowLayout::kPacked ? std::vector{70, 3, 0} : repeated(3, 1),
                    .rows = rows,
                    .gates = kRawGates,
                    .state_indices = {2, 0, 1}};
    ASSERT_TRUE(Guest(gpu_with(), spec, Guest::Buffers::kOne).passes());
  }
}

TEST_F(WebGpuBuffers, OneMayBeLargerThanABinding) {
  const Spec spec{.call = Call::kDecode,
                  .lengths = repeated(4, 1),
                  .state = PoolSpec{.slots = 16, .gap = 4},
                  .state_indices = {0, 7, 8, 15},
                  .final_state_indices = {14, 7, 9, 1}};
  ASSERT_TRUE(Guest(gpu_with(640 << 10), spec, Guest::Buffers::kOne).passes());
}

/// Small heads, so that a few kilobytes cut a call along every axis at once.
Spec draw_small(std::uint64_t seed) {
  Random r(seed);
  Spec spec{.call = r.pick({Call::kPrefill, Call::kPrefill, Call::kPrefillBatch, Call::kDecode}),
            .heads = {r.between(1, 3), 0, r.pick({8, 12}), r.pick({8, 20})},
            .dtype = r.pick({kF32, kF16}),
            .rows = r.pick({RowLayout::kDense, RowLayout::kPacked, RowLayout::kHeadMajor}),
            .gates = {.layout = r.pick({GateLayout::kHalves, GateLayout::kHeadMajor})},
            .l2_norm = true,
            .seed = seed};
  spec.heads.value = spec.heads.key * r.pick({1, 2, 3, 5});
  const int sequences = r.between(1, 5);
  for (int n = 0; n < sequences; ++n) spec.lengths.push_back(spec.decodes() ? 1 : r.between(0, 70));
  if (spec.call == Call::kPrefillBatch) spec.lengths.assign(sequences, int{spec.lengths[0]});
  spec.state = PoolSpec{kF32, r.one_in(2), 2 * sequences, r.pick({0, 4})};
  if (r.one_in(3)) spec.final_state = spec.state;
  for (int n = 0; n < sequences && seed % 4 != 0; ++n) {
    spec.state_indices.push_back(r.one_in(5) ? -1 : 2 * (sequences - n) - 1);
    spec.has_initial_state.push_back(r.between(0, 1));
    if (spec.final_state && seed % 4 == 1) spec.final_state_indices.push_back(2 * n);
  }
  return spec;
}

TEST_F(WebGpuBuffers, TinyBindingsCutTokensHeadsAndSlots) {
  for (int seed = 0; seed < 30; ++seed) {
    ASSERT_TRUE(Guest(gpu_with(12 << 10), draw_small(seed)).passes());
  }
}

TEST_F(WebGpuBuffers, OffsetsHoldAcrossMoreSequencesThanOneDispatchTakes) {
  Integers offsets;
  for (int n = 0; n <= 2100; ++n) offsets.push_back(n == 1000 ? 1500 : 3 + n + n / 2050 * 40);
  ASSERT_TRUE(
      Guest(gpu_with(), {.lengths = {2200}, .heads = {1, 1, 8, 8}, .offsets = offsets}).passes());
}

// lavapipe cuts loops short without a word. These take the most turns for a token.
TEST_F(WebGpuBuffers, TheLongestDispatchesRunToTheirEnd) {
  for (const int keys : {127, 255}) {
    Spec spec{.lengths = {16500}, .heads = {1, 1, keys, 5}, .dtype = kF32};
    for (const Backend backend : {Backend::kAuto, Backend::kGeneral}) {
      Guest guest(gpu_with(), spec);
      guest.args.backend = backend;
      ASSERT_TRUE(guest.passes());
    }
    spec.lengths = {4200};
    spec.gates.per_key = true;
    spec.journal = JournalSpec{.capacity = 4200};
    ASSERT_TRUE(Guest(gpu_with(), spec).passes());
  }
}

TEST_F(WebGpuBuffers, OnlyPlainPrefillNeedsRecordsAndNeverMoreThanTheHeaderSays) {
  const auto bytes = [](std::int64_t tokens, Heads h, Backend backend) {
    const Device device = gpu_with().device();
    const auto rows = [&](std::uint32_t buffer, int heads, int size) {
      return Tensor::contiguous(webgpu::pointer_to(webgpu::start_of_buffer(buffer)), kF16,
                                {tokens, heads, size}, device);
    };
    return gdn::workspace_bytes({.q = rows(0, h.key, h.key_size),
                                 .k = rows(1, h.key, h.key_size),
                                 .v = rows(2, h.value, h.value_size),
                                 .out = rows(3, h.value, h.value_size),
                                 .backend = backend});
  };
  EXPECT_GE(bytes(8192, {16, 32}, Backend::kAuto), 8192U * 32 * 256);
  EXPECT_EQ(bytes(8192, {16, 32}, Backend::kGeneral), 0U);
  for (const Heads h : {Heads{16, 32}, Heads{1, 300, 4, 4}, Heads{1, 900, 256, 1}}) {
    for (const std::int64_t tokens : {20, 5000, 100000}) {
      const std::size_t rows = tokens * 2 * (2 * h.key * h.key_size + h.value * h.value_size);
      EXPECT_LE(bytes(tokens, h, Backend::kAuto), rows + (8 << 20));
    }
  }
}

TEST_F(WebGpuBuffers, ACallersDeviceAndBufferServeAtTheDefaultLimits) {
  const auto device = open_default_device();
  const webgpu::Gpu gpu({.device = device.get()});
  EXPECT_EQ(gpu.handle(), device.get());
  Guest guest(gpu, {.lengths = {40, 2}, .rows = RowLayout::kPacked, .gates = kRawGates});

  const std::size_t bytes = guest.problem.state.memory->bytes();
  auto own = make_buffer(device.get(), {.usage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc |
                                                 WGPUBufferUsage_CopyDst,
                                        .size = bytes});
  const webgpu::Buffer pool = gpu.attach(own.get());
  EXPECT_EQ(gpu.attach(own.get()), pool);
  own.reset();  // The address keeps it.
  void* const lent = std::exchange(guest.args.state->data, pool.get());
  gpu.copy(pool.get(), lent, bytes);
  guest.launch();
  gpu.copy(lent, pool.get(), bytes);
  guest.return_home();
  EXPECT_TRUE(guest.problem.verify());
}

TEST_F(WebGpuBuffers, ThreadsMayShareADevice) {
  const webgpu::Gpu& gpu = gpu_with();
  const auto work = [&](std::uint64_t seed) {
    for (int round = 0; round < 10; ++round) {
      EXPECT_TRUE(Guest(gpu, {.lengths = {20, 3}, .seed = seed}).passes());
    }
  };
  const std::jthread other(work, 1);
  work(2);
}

}  // namespace
}  // namespace dropforge::test
