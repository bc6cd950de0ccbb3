// wiki_snippets [--time] [PROGRAM...] checks the programs named, or all, and with --time times
// them. Exit status: 1 for a wrong result or a fault, 2 for bad usage, and 77 without a Hopper GPU.

#include "harness.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "core/cuda_check.h"

namespace snippets {
namespace {

using dropforge::check_cuda;

constexpr size_t kRotatedBytes = size_t{256} << 20;  // four times the L2
constexpr size_t kFewestCalls = 16;                  // in a timed graph
constexpr size_t kSamples = 16384;
constexpr int kPoison = 0xFF;  // NaN in every floating-point type

bool timed = false;
uint64_t random_state = 0;

auto& programs() {
  static std::map<std::string, void (*)()> all;
  return all;
}

using Graph = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

/// The programs are compiled so that a launch with no stream goes to cudaStreamPerThread.
Graph record(const std::function<void()>& launches) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeRelaxed), "capture");
  launches();
  check_cuda(cudaGetLastError(), "launch");
  check_cuda(cudaStreamEndCapture(cudaStreamPerThread, &graph), "capture");
  check_cuda(cudaGraphInstantiate(&executable, graph), "instantiate");
  cudaGraphDestroy(graph);
  return {executable, cudaGraphExecDestroy};
}

void replay(const Graph& graph) {
  check_cuda(cudaGraphLaunch(graph.get(), cudaStreamPerThread), "replay");
}

/// Each replay's microseconds, in rising order. All are queued at once, so none waits for the host.
auto time_replays(const Graph& graph) {
  std::array<float, 15> times{};
  std::array<cudaEvent_t, times.size() + 1> ends{};
  for (cudaEvent_t& end : ends) check_cuda(cudaEventCreate(&end), "event");
  for (cudaEvent_t end : ends) {
    replay(graph);
    check_cuda(cudaEventRecord(end, cudaStreamPerThread), "event");
  }
  check_cuda(cudaDeviceSynchronize(), "run");
  for (size_t i = 0; i < times.size(); ++i) {
    check_cuda(cudaEventElapsedTime(&times[i], ends[i], ends[i + 1]), "event");
    times[i] *= 1000;
  }
  for (cudaEvent_t end : ends) cudaEventDestroy(end);
  std::ranges::sort(times);
  return times;
}

int run_programs(std::vector<std::string> names) {
  timed = std::erase(names, "--time") > 0;
  if (!std::ranges::all_of(names, [](const auto& name) { return programs().contains(name); })) {
    std::fputs("usage: wiki_snippets [--time] [PROGRAM...], where the programs are\n", stderr);
    for (const auto& [name, run] : programs()) std::fprintf(stderr, "  %s\n", name.c_str());
    return 2;
  }
  cudaDeviceProp card{};
  if (cudaGetDeviceProperties(&card, 0) != cudaSuccess || card.major != 9) {
    std::puts("skipped: there is no Hopper GPU");
    return 77;
  }
  std::puts(card.name);
  for (const auto& [name, run] : programs()) {
    if (!names.empty() && std::ranges::count(names, name) == 0) continue;
    std::puts(name.c_str());
    random_state = 0;
    run();
  }
  return 0;
}

}  // namespace

Program::Program(const char* name, void (*run)()) { programs()[name] = run; }

int multiprocessors() {
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  return count;
}

uint32_t random_bits() {  // Knuth's MMIX generator, for its speed
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return random_state >> 32;
}

float uniform(float low, float high) {
  return low + (high - low) * 0x1p-24F * static_cast<float>(random_bits() >> 8);
}

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

void Buffer::Free::operator()(std::byte* memory) const { cudaFree(memory); }

/// Compares all of a small output. Of a large one, it takes a value from each of kSamples equal
/// parts, and any that is not finite, as those are which nothing wrote.
void Trial::Output::check(const std::string& variant) {
  const size_t parts = std::min(count, kSamples);
  for (size_t part = samples.size(); part < parts; ++part) {
    const size_t first = part * count / parts;
    const size_t i = first + random_bits() % ((part + 1) * count / parts - first);
    samples.emplace_back(i, reference(i));
  }
  double squares = 0;
  for (const auto& [i, expected] : samples)
    squares += std::isnan(expected) ? 0 : expected * expected;
  const double typical = std::sqrt(squares / static_cast<double>(parts));

  const auto compare = [&](size_t i, double expected) {
    if (std::isnan(expected) && std::isnan(result(i))) return;
    require(std::abs(result(i) - expected) <= tolerance * (std::abs(expected) + typical),
            variant + ": value " + std::to_string(i) + " is " + std::to_string(result(i)) +
                ", where the host has " + std::to_string(expected));
  };
  for (const auto& [i, expected] : samples) compare(i, expected);
  for (size_t i = 0; i < count; ++i) {
    if (!std::isfinite(result(i))) compare(i, reference(i));
  }
}

void Trial::upload() {
  size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.host.size();
  copies_ = timed ? kRotatedBytes / bytes + 1 : 1;
  for (Buffer& buffer : buffers_) {
    const size_t size = buffer.host.size();
    buffer.stride = (size + 255) / 256 * 256;
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, (copies_ - 1) * buffer.stride + size), "allocate");
    buffer.device.reset(static_cast<std::byte*>(memory));
    for (size_t i = 0; i < copies_; ++i) {
      const void* from = i == 0 ? buffer.host.data() : memory;
      check_cuda(cudaMemcpy(buffer.copy(i), from, size, cudaMemcpyDefault), "upload");
    }
  }
}

void Trial::run(const std::string& variant, const std::function<void()>& launch) {
  if (copies_ == 0) upload();
  const size_t calls = timed ? (kFewestCalls + copies_ - 1) / copies_ * copies_ : 1;
  const Graph graph = record([&] {
    for (size_t call = 0; call < calls; ++call) {
      for (Buffer& buffer : buffers_) buffer.turn = call % copies_;
      launch();
    }
  });
  replay(graph);
  const auto times = timed ? time_replays(graph) : decltype(time_replays(graph)){};

  for (const Output& output : outputs_) {
    check_cuda(cudaMemset(output.buffer->copy(0), kPoison, output.buffer->host.size()), "run");
  }
  replay(graph);
  for (Output& output : outputs_) {
    std::vector<std::byte>& host = output.buffer->host;
    check_cuda(cudaMemcpy(host.data(), output.buffer->copy(0), host.size(), cudaMemcpyDefault),
               "run");
    if (output.reference) output.check(variant);
  }

  std::printf("  %-44s right", variant.c_str());
  if (timed) {
    const float median = times[times.size() / 2];
    std::printf(" %9.2f us, spread %.1f%%", median / static_cast<float>(calls),
                100 * (times.back() - times.front()) / median);
  }
  std::puts("");
}

}  // namespace snippets

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return snippets::run_programs({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
  }
}
