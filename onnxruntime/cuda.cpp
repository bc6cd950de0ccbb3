// The CUDA provider. It only queues work on the node's stream, and reads no device memory.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>

#include "api.h"
#include "call.h"
#include "core/cuda_check.h"
#include "core/device.h"
#include "prologue.h"

namespace dropforge::ort {
namespace {

/// The function came in 1.28, after the headers that conda-forge has, so it is
/// found by its place in the table, which only ever grows at the end.
OrtSyncStream* stream_of(const OrtKernelContext* context) {
  using Function = OrtStatus* (*)(const OrtKernelContext*, OrtSyncStream**);
  constexpr std::size_t kPlace = 423;
#if ORT_API_VERSION >= 28
  static_assert(offsetof(OrtApi, KernelContext_GetSyncStream) == kPlace * sizeof(Function));
#endif
  OrtSyncStream* stream = nullptr;
  check(reinterpret_cast<const Function*>(api)[kPlace](context, &stream));
  return stream;
}

/// Memory from the session's arena. It belongs to the node's stream, so it may be given back as
/// soon as the kernels that use it are queued.
class Scratch {
 public:
  // A full arena throws. Inside KernelContext_GetScratchBuffer that would end the process.
  Scratch(const Call& call, std::size_t bytes) : allocator_(call.allocator) {
    if (bytes == 0) return;
    OrtSyncStream* const stream = stream_of(call.context);
    data_ = stream != nullptr ? allocator_->AllocOnStream(allocator_, bytes, stream)
                              : allocator_->Alloc(allocator_, bytes);
    if (data_ == nullptr) throw std::bad_alloc();
  }
  ~Scratch() {
    if (data_ != nullptr) allocator_->Free(allocator_, data_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class Element>
  [[nodiscard]] Element* as() const {
    return static_cast<Element*>(data_);
  }

 private:
  OrtAllocator* allocator_;
  void* data_ = nullptr;
};

/// Turns the token axis [T] into [sequences, T / sequences].
void split_tokens(Tensor& t, std::int64_t sequences) {
  std::shift_right(t.shape.begin(), t.shape.end(), 1);
  std::shift_right(t.strides.begin(), t.strides.end(), 1);
  ++t.rank;
  t.shape[0] = sequences;
  t.shape[1] /= sequences;
  t.strides[0] = t.shape[1] * t.strides[1];
}

}  // namespace

void run_on_cuda(Call& call) {
  gdn::Args& args = call.args;
  const DeviceFacts& device = device_facts(args.out.device.index);
  const DeviceGuard guard(args.out.device.index);
  void* handle = nullptr;
  check(api->KernelContext_GetGPUComputeStream(call.context, &handle));
  const auto stream = static_cast<Stream>(handle);

  if (!call.state_update.empty()) {
    check_cuda(cudaMemsetAsync(call.state_update.data(), 0, call.state_update.size_bytes(), stream),
               "zeroing state_update");
  }

  // The operator takes a sequence with bad offsets for padding, and would not write its state.
  const auto tokens = static_cast<int>(args.out.shape[0]);
  const Scratch offsets(call, args.offsets ? (call.sequences + 1) * sizeof(std::int32_t) : 0);
  if (args.offsets) {
    order_offsets(static_cast<const std::int32_t*>(args.offsets->data), call.sequences + 1, tokens,
                  offsets.as<std::int32_t>(), device, stream);
    args.offsets->data = offsets.as<std::int32_t>();
  } else {
    split_tokens(args.out, call.sequences);
    for (std::optional<Tensor>* t : {&args.q, &args.k, &args.v, &args.g, &args.beta}) {
      if (*t) split_tokens(**t, call.sequences);
    }
    if (tokens == call.sequences) return gdn::decode(args, stream);
  }

  const std::size_t bytes = gdn::workspace_bytes(args);
  const Scratch workspace(call, bytes);
  gdn::prefill(args, {workspace.as<void>(), bytes}, stream);
}

}  // namespace dropforge::ort
