#include "call.h"

#include <array>
#include <initializer_list>
#include <vector>

#include "core/dtype.h"
#include "signature.h"

namespace dropforge::ort {
namespace {

/// Lays tensors side by side along the rows of one matrix.
class Columns {
 public:
  Columns(void* data, DType dtype, Device device, std::int64_t row_width)
      : next_(static_cast<std::byte*>(data)), dtype_(dtype), device_(device), width_(row_width) {}

  /// The first axis of `shape` runs over the rows.
  Tensor take(std::initializer_list<std::int64_t> shape) {
    Tensor view = Tensor::contiguous(next_, dtype_, shape, device_);
    next_ += view.strides[0] * dtype_size(dtype_);
    view.strides[0] = width_;
    return view;
  }

 private:
  std::byte* next_;
  DType dtype_;
  Device device_;
  std::int64_t width_;
};

class Binder {
 public:
  Binder(OrtKernelContext* context, const Attributes& attributes, const Provider& provider)
      : attributes_(attributes),
        call_{.context = context, .allocator = provider.allocator.get()},
        device_(provider.device) {
    read_inputs();
    signature_ = infer(inputs_, attributes.capacity);
    tokens_ = signature_.tokens.size;
    call_.sequences = signature_.sequences.size;
    key_heads_ = signature_.key_heads.size;
    key_size_ = signature_.key_size.size;
    value_heads_ = signature_.value_heads.size;
    value_size_ = signature_.value_size.size;
  }

  Call bind() {
    bind_rows();
    bind_gates();
    bind_states();
    bind_journal();
    gdn::Args& args = call_.args;
    args.offsets = input(kCuSeqlens, {call_.sequences + 1});
    args.update_rule = attributes_.update_rule;
    if (attributes_.scale != 0) args.scale = attributes_.scale;
    args.l2_norm = attributes_.l2_norm;
    args.l2_norm_eps = attributes_.gate_activation == GateActivation::kBounded ? 1e-6F : 1e-12F;
    return call_;
  }

 private:
  void read_inputs() {
    std::size_t count = 0;
    check(api->KernelContext_GetInputCount(call_.context, &count));
    for (std::size_t i = 0; i < count; ++i) {
      const OrtValue* value = nullptr;
      check(api->KernelContext_GetInput(call_.context, i, &value));
      if (value == nullptr) continue;
      Operand& operand = inputs_.at(i).emplace();
      const std::int64_t* sizes = nullptr;
      std::size_t rank = 0;
      check(api->GetTensorElementTypeAndShapeDataReference(value, &operand.type, &sizes, &rank));
      Shape& shape = operand.shape.emplace(rank);
      for (std::size_t axis = 0; axis < rank; ++axis) shape[axis].size = sizes[axis];
      // A Tensor has no const form. The kernels write to none of these.
      check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &data_[i]));
    }
  }

  [[nodiscard]] DType dtype(Input i) const { return *dtype_of(inputs_[i]->type); }

  [[nodiscard]] std::optional<Tensor> input(Input i,
                                            std::initializer_list<std::int64_t> shape) const {
    if (!inputs_[i]) return std::nullopt;
    return Tensor::contiguous(data_[i], dtype(i), shape, device_);
  }

  /// Null if the node lacks this output.
  [[nodiscard]] void* allocate(Output i) const {
    std::size_t count = 0;
    check(api->KernelContext_GetOutputCount(call_.context, &count));
    if (i >= count) return nullptr;
    std::vector<std::int64_t> sizes;
    for (const Dim& dim : *signature_.outputs[i]) sizes.push_back(dim.size);
    OrtValue* value = nullptr;
    check(api->KernelContext_GetOutput(call_.context, i, sizes.data(), sizes.size(), &value));
    void* data = nullptr;
    if (value != nullptr) check(api->GetTensorMutableData(value, &data));
    return data;
  }

  void bind_rows() {
    gdn::Args& args = call_.args;
    const auto keys = {tokens_, key_heads_, key_size_};
    const auto values = {tokens_, value_heads_, value_size_};
    if (inputs_[kKey]) {
      args.q = input(kQuery, keys);
      args.k = input(kKey, keys);
      args.v = input(kValue, values);
    } else {
      Columns packed(data_[kQuery], dtype(kQuery), device_, inputs_[kQuery]->shape->back().size);
      args.q = packed.take(keys);
      args.k = packed.take(keys);
      args.v = packed.take(values);
    }
    args.out = Tensor::contiguous(allocate(kOutput), dtype(kQuery), values, device_);
  }

  void bind_gates() {
    gdn::Args& args = call_.args;
    args.beta = input(kBeta, {tokens_, value_heads_});
    args.beta_form = attributes_.beta_form;
    const bool per_key = *signature_.per_key_decay;
    args.g = per_key ? input(kDecay, {tokens_, value_heads_, key_size_})
                     : input(kDecay, {tokens_, value_heads_});
    if (!args.g || attributes_.gate_activation == GateActivation::kNone) return;

    const Shape& bias = *inputs_[kDtBias]->shape;
    const bool bias_per_key = bias.size() == 2 || bias.front().size != value_heads_;
    const bool bounded = attributes_.gate_activation == GateActivation::kBounded;
    args.decay_form = bounded ? gdn::DecayForm::kBounded : gdn::DecayForm::kRaw;
    args.lower_bound = attributes_.gate_lower_bound;
    args.a_log = input(kALog, {value_heads_});
    args.dt_bias =
        bias_per_key ? input(kDtBias, {value_heads_, key_size_}) : input(kDtBias, {value_heads_});
  }

  void bind_states() {
    gdn::Args& args = call_.args;
    const auto shape = {call_.sequences, value_heads_, value_size_, key_size_};
    args.state = input(kInitialState, shape);
    args.update_state = false;
    if (void* data = allocate(kFinalState)) {
      args.final_state = Tensor::contiguous(data, DType::kFloat32, shape, device_);
    }
  }

  /// A sequence's row of state_update holds all its decays, then its keys, then its updates.
  void bind_journal() {
    auto* data = static_cast<float*>(allocate(kStateUpdate));
    const std::int64_t rows = call_.sequences;
    const std::int64_t width = signature_.outputs[kStateUpdate]->back().size;
    if (data == nullptr || width == 0) return;
    call_.state_update = std::span(data, rows * width);
    const auto* active = static_cast<const std::int32_t*>(data_[kStateUpdateActive]);
    if (active != nullptr && *active == 0) return;

    const std::int64_t capacity = attributes_.capacity;
    Columns row(data, DType::kFloat32, device_, width);
    call_.args.journal = {.decay = *signature_.per_key_decay
                                       ? row.take({rows, capacity, value_heads_, key_size_})
                                       : row.take({rows, capacity, value_heads_}),
                          .k = row.take({rows, capacity, key_heads_, key_size_}),
                          .u = row.take({rows, capacity, value_heads_, value_size_}),
                          .counts = input(kCaptureCount, {rows})};
  }

  const Attributes& attributes_;
  Call call_;
  Device device_;
  Operands inputs_;
  std::array<void*, kInputCount> data_{};
  Signature signature_;
  std::int64_t tokens_;
  std::int64_t key_heads_;
  std::int64_t key_size_;
  std::int64_t value_heads_;
  std::int64_t value_size_;
};

}  // namespace

Provider::Provider(const OrtKernelInfo* node, Device::Kind kind)
    : allocator(nullptr, api->ReleaseAllocator), device{kind} {
  OrtAllocator* given = nullptr;
  check(api->KernelInfoGetAllocator(node, OrtMemTypeDefault, &given));
  allocator.reset(given);
  if (kind == Device::Kind::kCuda) check(api->MemoryInfoGetId(given->Info(given), &device.index));
}

Call bind_call(OrtKernelContext* context, const Attributes& attributes, const Provider& provider) {
  return Binder(context, attributes, provider).bind();
}

}  // namespace dropforge::ort
