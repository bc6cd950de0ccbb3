#include "bench/worker/survey.h"

#include <cmath>

#include "bench/worker/callee.h"
#include "dropforge/error.h"

namespace dropforge::bench {

void to_json(Json& json, const Launches& launches) {
  json = {{"multiprocessors", launches.multiprocessors},
          {"count", launches.count},
          {"kernels", Json::array()}};
  for (const Kernel& kernel : launches.kernels) {
    json["kernels"].push_back({{"name", kernel.name},
                               {"blocks", kernel.blocks},
                               {"threads", kernel.threads},
                               {"blocks_per_sm", kernel.blocks_per_sm},
                               {"share", std::round(kernel.share * 1000) / 1000}});
  }
}

void from_json(const Json& json, Launches& launches) {
  launches = {json.at("multiprocessors"), json.at("count"), {}};
  for (const Json& kernel : json.at("kernels")) {
    launches.kernels.push_back({kernel.at("name"), kernel.at("blocks"), kernel.at("threads"),
                                kernel.at("blocks_per_sm"), kernel.at("share")});
  }
}

}  // namespace dropforge::bench

#if DROPFORGE_CUDA

#include <cuda.h>
#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <string_view>
#include <tuple>

#include "bench/worker/owned.h"
#include "core/device.h"

namespace dropforge::bench {
namespace {

constexpr int kReplays = 5;
constexpr std::size_t kMostKernels = 16;

/// Calls the driver: this runtime does not know the kernels that PyTorch's or Triton loaded.
template <typename Function, typename... Arguments>
void drive(const char* name, Arguments... arguments) {
  constexpr unsigned kSinceCuda = 12030;
  void* function = nullptr;
  check_cuda(
      cudaGetDriverEntryPointByVersion(name, &function, kSinceCuda, cudaEnableDefault, nullptr),
      name);
  if (function == nullptr) throw DeviceError(std::string("the driver has no ") + name);
  if (const CUresult status = reinterpret_cast<Function*>(function)(arguments...)) {
    throw DeviceError(std::string(name) + " failed with status " + std::to_string(status));
  }
}

/// Without its namespaces, template arguments and parameters.
std::string short_name(const char* symbol) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  std::string name = demangled ? demangled.get() : symbol;
  constexpr std::string_view kAnonymous = "(anonymous namespace)";
  for (std::size_t at = 0; (at = name.find(kAnonymous)) != std::string::npos;) {
    name.erase(at, kAnonymous.size());
  }
  name = name.substr(0, name.find_first_of("<("));
  return name.substr(name.find_last_of(": ") + 1, 80);
}

Kernel describe(cudaGraphNode_t node) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  drive<decltype(cuGraphKernelNodeGetParams)>("cuGraphKernelNodeGetParams", node, &launch);
  if (launch.func == nullptr) {
    drive<decltype(cuKernelGetFunction)>("cuKernelGetFunction", &launch.func, launch.kern);
  }
  const char* symbol = nullptr;
  drive<decltype(cuFuncGetName)>("cuFuncGetName", &symbol, launch.func);
  Kernel kernel{
      .name = short_name(symbol),
      .blocks = std::int64_t{launch.gridDimX} * launch.gridDimY * launch.gridDimZ,
      .threads = static_cast<int>(launch.blockDimX * launch.blockDimY * launch.blockDimZ)};
  drive<decltype(cuOccupancyMaxActiveBlocksPerMultiprocessor)>(
      "cuOccupancyMaxActiveBlocksPerMultiprocessor", &kernel.blocks_per_sm, launch.func,
      kernel.threads, launch.sharedMemBytes);
  return kernel;
}

/// A copy, taken before the capture ends, since whoever captures keeps only the executable.
Owned<cudaGraph_t> record_call(Stream stream, Callee& callee) {
  cudaGraph_t copy = nullptr;
  cudaError_t status = cudaSuccess;
  callee.capture([&] {
    callee.call(0);
    cudaStreamCaptureStatus capturing{};
    cudaGraph_t so_far = nullptr;
    status = cudaStreamGetCaptureInfo(stream, &capturing, nullptr, &so_far);
    if (status == cudaSuccess) status = cudaGraphClone(&copy, so_far);
  });
  check_cuda(status, "copying the graph");
  return {copy, cudaGraphDestroy};
}

/// A launch, and when it ends.
struct Step {
  std::optional<Kernel> kernel;  ///< none for a copy or a fill
  Owned<cudaEvent_t> end;
  std::vector<float> ends_ms = {};

  [[nodiscard]] float median_ms() const { return ends_ms[kReplays / 2]; }
};

Owned<cudaEvent_t> add_event(cudaGraph_t graph, const std::vector<cudaGraphNode_t>& after) {
  Owned<cudaEvent_t> event = make_event();
  cudaGraphNode_t node = nullptr;
  check_cuda(cudaGraphAddEventRecordNode(&node, graph, after.data(), after.size(), event.get()),
             "adding an event to the graph");
  return event;
}

std::vector<Step> mark_steps(cudaGraph_t graph) {
  std::size_t count = 0;
  check_cuda(cudaGraphGetNodes(graph, nullptr, &count), "reading the graph");
  if (count == 0) return {};
  std::vector<cudaGraphNode_t> nodes(count);
  check_cuda(cudaGraphGetNodes(graph, nodes.data(), &count), "reading the graph");
  std::vector<Step> steps;
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type{};
    check_cuda(cudaGraphNodeGetType(node, &type), "reading the graph");
    if (type == cudaGraphNodeTypeKernel) {
      steps.push_back({describe(node), add_event(graph, {node})});
    } else if (type == cudaGraphNodeTypeMemcpy || type == cudaGraphNodeTypeMemset) {
      steps.push_back({std::nullopt, add_event(graph, {node})});
    }
  }
  return steps;
}

/// Leaves the steps in the order in which they end.
void time_steps(Processor& processor, cudaGraph_t graph, std::vector<Step>& steps) {
  const Owned<cudaEvent_t> start = add_event(graph, {});
  const auto executable = create("instantiating the graph", cudaGraphInstantiateWithFlags,
                                 cudaGraphExecDestroy, graph, 0ULL);
  for (int replay = 0; replay < kReplays; ++replay) {
    processor.time_us(std::bit_cast<Graph>(executable.get()), {});
    for (Step& step : steps) {
      check_cuda(cudaEventElapsedTime(&step.ends_ms.emplace_back(), start.get(), step.end.get()),
                 "reading the events");
    }
  }
  for (Step& step : steps) std::ranges::sort(step.ends_ms);
  std::ranges::sort(steps, {}, &Step::median_ms);
}

}  // namespace

Launches survey(Processor& processor, Callee& callee) {
  const Owned<cudaGraph_t> graph = record_call(processor.stream(), callee);
  std::vector<Step> steps = mark_steps(graph.get());
  time_steps(processor, graph.get(), steps);

  // A launch is charged with the time since the one before it ended.
  std::map<std::tuple<std::string, std::int64_t, int, int>, Kernel> alike;
  float before_ms = 0;
  for (const Step& step : steps) {
    const float end_ms = std::max(step.median_ms(), before_ms);
    if (const auto& kernel = step.kernel; kernel && end_ms > 0) {
      const std::tuple key{kernel->name, kernel->blocks, kernel->threads, kernel->blocks_per_sm};
      alike.emplace(key, *kernel).first->second.share +=
          (end_ms - before_ms) / steps.back().median_ms();
    }
    before_ms = end_ms;
  }

  Launches launches{
      device_facts(processor.device().index).multiprocessors, static_cast<int>(steps.size()), {}};
  for (const auto& [key, kernel] : alike) launches.kernels.push_back(kernel);
  std::ranges::stable_sort(launches.kernels, std::greater(), &Kernel::share);
  launches.kernels.resize(std::min(alike.size(), kMostKernels));
  return launches;
}

}  // namespace dropforge::bench

#else

dropforge::bench::Launches dropforge::bench::survey(Processor& /*processor*/, Callee& /*callee*/) {
  throw DeviceError("the worker was built without CUDA");
}

#endif
