#include "bench/layout.h"

#include <algorithm>
#include <cstring>

#include "dataset/element.h"

namespace dropforge::bench {
namespace {

using dataset::FileError;

constexpr std::size_t kAlignment = 512;  // as PyTorch's CUDA allocator gives

[[noreturn]] void too_large(const std::string& place, const std::string& what) {
  throw FileError(place + ": " + what + " past the limit of " +
                  std::to_string(kMaxWorkloadBytes >> 30) + " GiB");
}

Array describe_array(const dataset::TensorSpec& spec, const std::string& place) {
  Array array{.spec = &spec, .codec = find_codec(spec.dtype), .strides = spec.shape, .count = 1};
  if (array.codec == nullptr) throw FileError(place + ": a tensor cannot hold " + spec.dtype);

  const auto most = static_cast<std::int64_t>(kMaxWorkloadBytes) / array.codec->bytes;
  std::int64_t stride = 1;
  for (auto axis = std::ssize(spec.shape); axis-- > 0;) {
    if (spec.shape[axis] > most / stride) {
      too_large(place, "the shape " + Json(spec.shape).dump() + " is");
    }
    array.strides[axis] = stride;
    stride *= std::max<std::int64_t>(spec.shape[axis], 1);
    array.count *= spec.shape[axis];
  }
  array.contiguous = spec.strides.empty() || spec.strides == array.strides;
  if (!array.contiguous) array.strides = spec.strides;

  double last = 0;
  for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
    last += (spec.shape[axis] - 1.0) * array.strides[axis];
  }
  if (last >= most) too_large(place, "the strides reach");
  array.bytes = array.count == 0 ? 0 : (static_cast<std::size_t>(last) + 1) * array.codec->bytes;
  return array;
}

}  // namespace

std::string Array::index(std::int64_t i) const {
  std::string text;
  for (auto axis = std::ssize(spec->shape); axis-- > 0; i /= spec->shape[axis]) {
    text.insert(0, (axis == 0 ? "" : ", ") + std::to_string(i % spec->shape[axis]));
  }
  return "[" + text + "]";
}

void Array::for_each_run(
    const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) const {
  if (contiguous) {
    in_parallel(bytes, [&](std::size_t at, std::size_t run) { visit(at, offset + at, run); });
    return;
  }
  const std::int64_t run = strides.back() == 1 ? spec->shape.back() : 1;
  for (std::int64_t first = 0; first < count; first += run) {
    std::int64_t at = 0;
    for (auto rest = first, axis = std::ssize(strides); axis-- > 0; rest /= spec->shape[axis]) {
      at += rest % spec->shape[axis] * strides[axis];
    }
    visit(first * codec->bytes, offset + at * codec->bytes, run * codec->bytes);
  }
}

Layout::Layout(const dataset::Definition& definition, const dataset::Workload& workload)
    : definition_(&definition), workload_(&workload) {
  for (const auto* side : {&definition.inputs, &definition.outputs}) {
    for (const dataset::Argument& argument : *side) {
      if (workload.tensors.contains(argument.name)) place(argument.name);
    }
  }
  for (const auto& [name, spec] : workload.tensors) {
    if (!arrays_.contains(name)) place(extras_.emplace_back(name));
  }
  if (bytes_ > kMaxWorkloadBytes) too_large(workload.place, "the tensors together are");
}

void Layout::place(const std::string& name) {
  const dataset::TensorSpec& spec = workload_->tensor(name);
  if (const auto input = arrays_.find(spec.in_place); input != arrays_.end()) {
    (arrays_[name] = input->second).spec = &spec;
    return;
  }
  Array& array = arrays_[name] = describe_array(spec, workload_->place + ": " + name);
  array.offset = bytes_;
  bytes_ += (array.bytes + kAlignment - 1) / kAlignment * kAlignment + kGuardBytes;
}

bool Layout::repeats() const {
  return std::ranges::any_of(arrays_,
                             [](const auto& entry) { return entry.second.spec->period != 0; });
}

void Layout::for_each_piece(const std::function<void(std::size_t, std::size_t)>& work) const {
  std::map<std::size_t, std::size_t> holes{{bytes_, bytes_}};
  for (const auto& [name, array] : arrays_) {
    if (array.spec->period != 0)
      holes[array.offset + array.held_bytes()] = array.offset + array.bytes;
  }
  std::size_t first = 0;
  for (const auto& [start, end] : holes) {
    in_parallel(start - first, [&](std::size_t at, std::size_t bytes) { work(first + at, bytes); });
    first = end;
  }
}

void Layout::copy_block(std::byte* to, const std::byte* from) const {
  for_each_piece([&](std::size_t at, std::size_t run) { std::memcpy(to + at, from + at, run); });
}

const Array* Layout::find(const std::string& name) const {
  const auto found = arrays_.find(name);
  return found == arrays_.end() ? nullptr : &found->second;
}

bool Layout::is_overwritten(const std::string& input) const {
  return std::ranges::any_of(
      arrays_, [&](const auto& entry) { return entry.second.spec->in_place == input; });
}

Json Layout::problem(int sets) const {
  Json problem{{"definition", definition_->name},
               {"workload", workload_->uuid},
               {"bytes", bytes_},
               {"sets", sets},
               {"autograd", workload_->tolerance.has_value()},  // SOL-ExecBench leaves it on.
               {"inputs", Json::array()},
               {"outputs", Json::array()},
               {"extras", Json::array()}};
  for (const std::string& name : extras_) problem["extras"].push_back(describe({.name = name}));
  for (const auto& input : definition_->inputs) problem["inputs"].push_back(describe(input));
  for (const auto& output : definition_->outputs) problem["outputs"].push_back(describe(output));
  return problem;
}

Json Layout::describe(const dataset::Argument& argument) const {
  const std::string& name = argument.name;
  if (const auto found = arrays_.find(name); found != arrays_.end()) {
    const Array& array = found->second;
    return {{"name", name},
            {"dtype", array.spec->dtype},
            {"shape", array.spec->shape},
            {"strides", array.strides},
            {"offset", array.offset},
            {"bytes", array.bytes},
            {"period", array.spec->period},
            {"constant", argument.constant}};
  }
  Json value;
  if (workload_->strings.contains(name)) value = workload_->strings.at(name);
  if (workload_->scalars.contains(name)) {
    const double scalar = workload_->scalar(name);
    const dataset::Element& element = *dataset::find_element(argument.dtype);
    value = scalar;
    if (element.is_integer()) value = static_cast<std::int64_t>(scalar);
    if (element.kind == dataset::Element::Kind::kBool) value = scalar != 0;
  }
  return {{"name", name}, {"value", value}, {"constant", argument.constant}};
}

void in_parallel(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& work) {
  constexpr std::size_t kPiece = 1 << 20;
#pragma omp parallel for schedule(static) if (bytes > kPiece)
  for (std::size_t first = 0; first < bytes; first += kPiece) {
    work(first, std::min(kPiece, bytes - first));
  }
}

}  // namespace dropforge::bench
