// y = a x in bf16, with 2 or 16 bytes to an access, and one or four loads in flight a thread.

#include "harness.h"

namespace snippets::vectorized_loads {

constexpr int kThreads = 256;

/// A block takes kInFlight * kThreads packs.
template <class Pack, int kInFlight>
__global__ void scale(const Pack* x, Pack* y, bf16 a, int64_t packs) {
  const int64_t first = int64_t{blockIdx.x} * kInFlight * kThreads + threadIdx.x;
  Pack held[kInFlight];
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) {  // Every load starts before the first is needed.
    if (first + j * kThreads < packs) held[j] = x[first + j * kThreads];
  }
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) {
    if (first + j * kThreads >= packs) return;
    bf16 values[sizeof(Pack) / sizeof(bf16)];
    memcpy(values, &held[j], sizeof(Pack));
    for (bf16& value : values) value *= a;
    memcpy(&held[j], values, sizeof(Pack));
    y[first + j * kThreads] = held[j];
  }
}

/// The arrays' addresses and sizes are multiples of a pack's.
template <class Pack, int kInFlight>
void launch(const Array<bf16>& x, const Array<bf16>& y, bf16 a) {
  const int64_t packs = x.host.size_bytes() / sizeof(Pack);
  const int blocks = (packs - 1) / (kInFlight * kThreads) + 1;
  scale<Pack, kInFlight><<<blocks, kThreads>>>(x.device<Pack>(), y.device<Pack>(), a, packs);
}

void run() {
  constexpr size_t kCount = 25'000'000;
  const bf16 a = 1.25F;
  Trial trial;
  const auto x = trial.random<bf16>(kCount);
  const auto y = trial.output<bf16>(kCount, 0, [&](size_t i) { return float(a * x.host[i]); });
  trial.run("2 bytes, one load", [&] { launch<uint16_t, 1>(x, y, a); });
  trial.run("2 bytes, four loads", [&] { launch<uint16_t, 4>(x, y, a); });
  trial.run("16 bytes, one load", [&] { launch<uint4, 1>(x, y, a); });
  trial.run("16 bytes, four loads", [&] { launch<uint4, 4>(x, y, a); });
}

const Program program("vectorized_loads", run);

}  // namespace snippets::vectorized_loads
