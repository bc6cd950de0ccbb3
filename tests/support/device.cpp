#include "support/device.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <new>

#include "core/device.h"
#if DROPFORGE_CUDA
#include "core/cuda_check.h"
#endif

namespace dropforge::test {
namespace {

std::map<std::uint64_t, webgpu::Gpu>& gpus() {
  static auto* const by_limit = new std::map<std::uint64_t, webgpu::Gpu>;
  return *by_limit;
}

const webgpu::Gpu* find_gpu(Device device) {
  for (const auto& [limit, gpu] : gpus()) {
    if (gpu.device() == device) return &gpu;
  }
  return nullptr;
}

bool is_cuda(Target target) {
  return target == Target::kCudaGeneral || target == Target::kCudaAuto;
}

}  // namespace

const webgpu::Gpu& gpu_with(std::uint64_t max_binding_bytes) {
  const webgpu::Options options{.max_binding_bytes = max_binding_bytes};
  return gpus().try_emplace(max_binding_bytes, options).first->second;
}

std::ostream& operator<<(std::ostream& stream, Target target) {
  constexpr const char* kNames[] = {"cpu",         "cuda_general", "cuda_auto", "webgpu_general",
                                    "webgpu_auto", "webgpu_split"};
  return stream << kNames[static_cast<int>(target)];
}

Device device_of(Target target) {
  if (target == Target::kCpu) return Device::cpu();
  if (is_cuda(target)) return Device::cuda();
  // Just enough to carry one head of 256 x 256 from one dispatch to the next.
  return (target == Target::kWebGpuSplit ? gpu_with(640 << 10) : gpu_with()).device();
}

Backend backend_of(Target target) {
  const bool general = target == Target::kCudaGeneral || target == Target::kWebGpuGeneral;
  return general ? Backend::kGeneral : Backend::kAuto;
}

bool runs_hopper_kernels(Target target) {
  return target == Target::kCudaAuto && device_facts(0).compute_capability == 90;
}

std::string obstacle_to(Target target) {
  if (is_cuda(target)) return cuda_device_count() == 0 ? "no CUDA device" : "";
  try {
    device_of(target);
    return "";
  } catch (const DeviceError& error) {
    return std::string("no WebGPU device: ") + error.what();
  }
}

void TargetTest::SetUp() {
  if (const std::string why = obstacle_to(GetParam()); !why.empty()) GTEST_SKIP() << why;
}

Bytes allocate(Device device, std::size_t bytes) {
  if (const webgpu::Gpu* const gpu = find_gpu(device)) {
    const webgpu::Buffer buffer = gpu->allocate(bytes);
    return {buffer.get(), [buffer](std::byte* /*start*/) {}};
  }
  void* data = nullptr;
#if DROPFORGE_CUDA
  if (device.kind == Device::Kind::kCuda) {
    check_cuda(cudaMalloc(&data, bytes), "allocating");
    return {static_cast<std::byte*>(data), [](std::byte* start) { cudaFree(start); }};
  }
#endif
  constexpr std::size_t kHugePageBytes = 1 << 21;
  if (bytes < kHugePageBytes) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, bytes, MADV_HUGEPAGE);  // Faults on small pages would take most of the tests' time.
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

void copy(Device device, void* to, const void* from, std::size_t bytes) {
  if (const webgpu::Gpu* const gpu = find_gpu(device)) return gpu->copy(to, from, bytes);
#if DROPFORGE_CUDA
  if (device.kind == Device::Kind::kCuda) {
    check_cuda(cudaDeviceSynchronize(), "running the kernels");
    check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

#if DROPFORGE_CUDA
namespace {

std::shared_ptr<CUgraph_st> capture(const std::function<void(Stream)>& work) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamCreate(&stream), "creating a stream");
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "starting a capture");
  try {
    work(stream);
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);  // An open capture would fail every later test.
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &graph), "ending a capture");
  cudaStreamDestroy(stream);
  return {graph, cudaGraphDestroy};
}

}  // namespace
#endif

std::function<void()> record([[maybe_unused]] Device device,
                             const std::function<void(Stream)>& work) {
#if DROPFORGE_CUDA
  if (device.kind == Device::Kind::kCuda) {
    cudaGraphExec_t ready = nullptr;
    check_cuda(cudaGraphInstantiate(&ready, capture(work).get()), "instantiating a graph");
    return [owner = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
      check_cuda(cudaGraphLaunch(owner.get(), nullptr), "replaying a graph");
    };
  }
#endif
  return [work] { work(nullptr); };
}

std::size_t count_launches([[maybe_unused]] const std::function<void(Stream)>& work) {
  std::size_t nodes = 0;
#if DROPFORGE_CUDA
  check_cuda(cudaGraphGetNodes(capture(work).get(), nullptr, &nodes), "counting a graph's nodes");
#endif
  return nodes;
}

}  // namespace dropforge::test
