#include "bench/hardware.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <vector>

#include "bench/worker/processor.h"
#include "core/device.h"
#include "dropforge/error.h"
#include "dropforge/webgpu.h"

#if DROPFORGE_CUDA
#include "core/cuda_check.h"
#endif

namespace dropforge::bench {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

/// The best rate at which all threads read 256 MiB. One word of a cache line brings in the line.
double measure_bytes_per_us() {
  constexpr std::size_t kBytes = std::size_t{256} << 20;
  constexpr std::size_t kWordsPerLine = 8;
  const std::vector<std::uint64_t> words(kBytes / sizeof(std::uint64_t), 1);
  double best = 0;
  for (int pass = 0; pass < 5; ++pass) {
    std::uint64_t lines = 0;
    const double us = elapsed_us([&] {
#pragma omp parallel for schedule(static) reduction(+ : lines)
      for (std::size_t i = 0; i < words.size(); i += kWordsPerLine) lines += words[i];
    });
    best = std::max(best, lines * kWordsPerLine * sizeof(std::uint64_t) / us);
  }
  return best;
}

Hardware describe_cpu() {
  const double bytes_per_us = measure_bytes_per_us();
  const std::string basis = "bytes at the " + std::to_string(std::lround(bytes_per_us / 1e3)) +
                            " GB/s that this run read from memory. It leaves out arithmetic, which "
                            "bounds prefill on a CPU, and caches, which can beat it";
  constexpr double kCoreBytesPerUs = 128 * 6e3;  // two cache lines a clock, at 6 GHz
  return {.name = cpu_name(),
          .ceilings = {.bytes_per_us = bytes_per_us, .basis = basis},
          .peaks = {.bytes_per_us = kCoreBytesPerUs * omp_get_num_procs()}};
}

/// WebGPU tells nothing of an adapter's rates, so no time is too good to be true.
Hardware describe_adapter(Device device) {
  constexpr std::size_t kBytes = 64 << 20;
  constexpr int kMoves = 4;  // A copy goes by way of a third buffer.
  const webgpu::Gpu gpu;
  const webgpu::Buffer from = gpu.allocate(kBytes);
  const webgpu::Buffer to = gpu.allocate(kBytes);
  double best = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const double us = elapsed_us([&] {
      gpu.copy(to.get(), from.get(), kBytes);
      gpu.wait();
    });
    best = std::max(best, kMoves * kBytes / us);
  }
  return {.device = device,
          .name = gpu.name() + ", WebGPU",
          .ceilings = {.bytes_per_us = best,
                       .basis = "bytes at the " + std::to_string(std::lround(best / 1e3)) +
                                " GB/s that this run copied between buffers. It leaves out "
                                "arithmetic and the cost of submitting"},
          .peaks = {.bytes_per_us = std::numeric_limits<double>::infinity()},
          .is_software = gpu.is_software()};
}

#if DROPFORGE_CUDA

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "querying the card");
  return value;
}

std::string version(cudaError_t (*query)(int*)) {
  int value = 0;
  check_cuda(query(&value), "querying CUDA's version");
  return std::to_string(value / 1000) + "." + std::to_string(value % 1000 / 10);
}

Peaks peaks_of(int index) {
  // Memory moves twice a clock.
  Peaks peaks{.bytes_per_us = 2 * (attribute(cudaDevAttrMemoryClockRate, index) / 1e3) *
                              attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 8,
              .cache_bytes = static_cast<double>(attribute(cudaDevAttrL2CacheSize, index))};
  if (const DeviceFacts& facts = device_facts(index); facts.compute_capability == 90) {
    constexpr double kFlopPerClock = 8192;  // of one multiprocessor, in dense FP8
    peaks.flop_per_us =
        kFlopPerClock * facts.multiprocessors * attribute(cudaDevAttrClockRate, index) / 1e3;
  }
  return peaks;
}

/// For a card whose ceilings were never measured.
Ceilings nominal_ceilings(const Peaks& peaks) {
  return {.launch_us = h200_ceilings().launch_us,
          .bytes_per_us = peaks.bytes_per_us,
          .basis = "an H200's 1.2 us of launch, plus bytes at this card's nominal " +
                   std::to_string(std::lround(peaks.bytes_per_us / 1e3)) +
                   " GB/s, which no kernel reaches. It leaves out arithmetic"};
}

Hardware describe_card(int index) {
  const DeviceFacts& facts = device_facts(index);
  const Peaks peaks = peaks_of(index);
  return {
      Device::cuda(index),
      facts.name,
      facts.compute_capability,
      {{"cuda", version(cudaRuntimeGetVersion)}, {"cuda_driver", version(cudaDriverGetVersion)}},
      facts.name == "NVIDIA H200" ? h200_ceilings() : nominal_ceilings(peaks),
      peaks};
}

#else

Hardware describe_card(int /*index*/) {
  throw DeviceError("this build of dropforge has no CUDA; build it where nvcc can be found");
}

#endif

}  // namespace

std::string cpu_name() {
  const int threads = omp_get_max_threads();
  return processor_name() + ", " + std::to_string(threads) +
         (threads == 1 ? " thread" : " threads");
}

double Ceilings::floor_us(Cost cost) const {
  return launch_us + std::max(cost.bytes / bytes_per_us, cost.flop / flop_rate(cost));
}

Ceilings h200_ceilings() {
  // An empty kernel in a graph, a kernel that only reads, and cuBLAS on 8192^3 random bf16.
  return {1.2, 4.4e6, 795e6,
          "1.2 us of launch, plus the larger of bytes at 4.4 TB/s and FLOP at 795 TFLOP/s, as "
          "measured on an H200"};
}

double Peaks::least_us(Cost cost, int sets) const {
  return std::max((cost.bytes - cache_bytes / sets) / bytes_per_us, cost.flop / flop_per_us);
}

Rotation Hardware::rotation(Cost cost, double bank_bytes) const {
  constexpr double kRotateBytes = 256 << 20;
  constexpr double kMostBankBytes = 24e9;
  if (device == Device::cpu() || is_software) return {};
  double sets =
      std::clamp(std::ceil(kRotateBytes / cost.bytes), bank_bytes == 0 ? 2.0 : 1.0, 128.0);
  if (bank_bytes != 0) sets = std::clamp(std::floor(kMostBankBytes / bank_bytes), 1.0, sets);
  return {static_cast<int>(sets), sets == 1 ? 2 : 1};
}

Hardware describe_hardware(Device device) {
  if (device.kind == Device::Kind::kWebGpu) return describe_adapter(device);
  return device == Device::cpu() ? describe_cpu() : describe_card(device.index);
}

}  // namespace dropforge::bench
