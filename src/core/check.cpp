#include "core/check.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge {
namespace {

constexpr std::int64_t kMaxIndices = 1 << 30;
constexpr std::size_t kWorkspaceAlignment = 16;
// Far beyond any memory, and small enough that sums of byte offsets cannot overflow.
constexpr std::int64_t kMaxReach = std::int64_t{1} << 56;

std::size_t misalignment(const void* data, std::size_t power_of_two) {
  return reinterpret_cast<std::uintptr_t>(data) & (power_of_two - 1);
}

std::string describe_layout(const Tensor& t) {
  return "strides " + describe(strides_of(t)) + " for shape " + describe(shape_of(t));
}

}  // namespace

bool is_empty(const Tensor& t) {
  for (const std::int64_t size : shape_of(t)) {
    if (size == 0) return true;
  }
  return false;
}

std::string describe(Extents extents) {
  std::string text = "[";
  for (const std::int64_t extent : extents) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(extent);
  }
  return text + "]";
}

std::string describe(Device device) {
  if (device.kind == Device::Kind::kCpu) return "cpu";
  return (device.kind == Device::Kind::kWebGpu ? "webgpu:" : "cuda:") +
         std::to_string(device.index);
}

Checker checker_for(const char* op, const char* name, const Tensor& leader) {
  const Checker check(op, leader.device);
  if (leader.device.kind == Device::Kind::kWebGpu) {
    check.fail(name, "a CPU or CUDA tensor", describe(leader.device));
  }
  return check;
}

void Checker::fail(const char* name, const std::string& expected, const std::string& got) const {
  throw ArgumentError(std::string(op_) + ": " + name + ": expected " + expected + ", got " + got);
}

void Checker::view(const char* name, const Tensor& t) const {
  if (t.rank < 0 || t.rank > Tensor::kMaxRank) {
    fail(name, "at most " + std::to_string(Tensor::kMaxRank) + " axes", std::to_string(t.rank));
  }
  const bool both_cpu = t.device.kind == Device::Kind::kCpu && device_.kind == Device::Kind::kCpu;
  if (t.device != device_ && !both_cpu) {
    fail(name, "device " + describe(device_), describe(t.device));
  }
  for (const std::int64_t size : shape_of(t)) {
    if (size < 0) fail(name, "a shape with no negative size", describe(shape_of(t)));
  }
  if (is_empty(t)) return;

  if (t.data == nullptr) fail(name, "data", "a null pointer");
  if (const std::size_t past = misalignment(t.data, dtype_size(t.dtype)); past != 0) {
    fail(name, "data aligned to " + std::to_string(dtype_size(t.dtype)) + " bytes",
         "an address off by " + std::to_string(past));
  }
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] == 1) continue;
    if (t.strides[axis] < 0) fail(name, "no negative stride", describe_layout(t));
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(t.shape[axis], t.strides[axis], &reach) || reach > kMaxReach) {
      fail(name, "strides that stay inside memory", describe_layout(t));
    }
  }
}

void Checker::floats(const char* name, const Tensor& t) const {
  if (!is_floating(t.dtype)) fail(name, "dtype float32, float16 or bfloat16", dtype_name(t.dtype));
  view(name, t);
}

void Checker::floats(const char* name, const Tensor& t, Extents leading,
                     std::initializer_list<std::int64_t> trailing) const {
  floats(name, t);
  shape(name, t, leading, trailing);
}

void Checker::integers(const char* name, const Tensor& t) const {
  if (t.dtype != DType::kInt32 && t.dtype != DType::kInt64) {
    fail(name, "dtype int32 or int64", dtype_name(t.dtype));
  }
  view(name, t);
}

void Checker::rank(const char* name, const Tensor& t, int count) const {
  view(name, t);
  axes(name, t, count);
}

Indices Checker::vector(const char* name, const Tensor& t, std::int64_t size) const {
  shape(name, t, {}, {size});
  return {t.data, size > 1 ? t.strides[0] : 1, t.dtype};
}

Indices Checker::indices(const char* name, const Tensor& t, std::int64_t size) const {
  integers(name, t);
  return vector(name, t, size);
}

Indices Checker::flags(const char* name, const Tensor& t, std::int64_t size) const {
  dtype(name, t, DType::kBool);
  view(name, t);
  return vector(name, t, size);
}

SlotIds Checker::slot_ids(const char* name, const Tensor& t) const {
  integers(name, t);
  axes(name, t, 2);
  const auto [tokens, top_k] = std::pair(t.shape[0], t.shape[1]);
  if (tokens > kMaxIndices || top_k > kMaxIndices || tokens * top_k > kMaxIndices) {
    fail(name, "at most 2^30 elements", describe(shape_of(t)));
  }
  return {{t.data, 1, t.dtype},
          t.strides[0],
          t.strides[1],
          Divisor(std::max(static_cast<int>(top_k), 1))};
}

LocalExperts Checker::local_experts(int count, const std::optional<Tensor>& map, int first) const {
  range("first_expert", first, 0, kMaxIndices);
  if (!map) return {.count = count, .first = first, .ids = count};
  if (first != 0) fail("first_expert", "0, as there is an expert_map", std::to_string(first));
  const std::int64_t ids = map->shape[0];
  range("expert_map", ids, 1, kMaxIndices, " elements");
  return {.count = count, .map = indices("expert_map", *map, ids), .ids = static_cast<int>(ids)};
}

void Checker::range(const char* name, std::int64_t value, std::int64_t low, std::int64_t high,
                    const char* unit) const {
  if (value >= low && value <= high) return;
  fail(name, std::to_string(low) + " to " + std::to_string(high) + unit, std::to_string(value));
}

void Checker::finite(const char* name, float value) const {
  if (!std::isfinite(value)) fail(name, "a finite number", std::to_string(value));
}

void Checker::positive(const char* name, float value) const {
  finite(name, value);
  if (value <= 0) fail(name, "a positive number", std::to_string(value));
}

void Checker::not_negative(const char* name, float value) const {
  if (std::isfinite(value) && value >= 0) return;
  fail(name, "a finite number, at least 0", std::to_string(value));
}

void Checker::axes(const char* name, const Tensor& t, int count) const {
  if (t.rank == count) return;
  fail(name, std::to_string(count) + (count == 1 ? " axis" : " axes"),
       "shape " + describe(shape_of(t)));
}

void Checker::dtype(const char* name, const Tensor& t, DType expected) const {
  if (t.dtype == expected) return;
  fail(name, std::string("dtype ") + dtype_name(expected), dtype_name(t.dtype));
}

void Checker::shape(const char* name, const Tensor& t, Extents leading,
                    std::initializer_list<std::int64_t> trailing) const {
  bool same = t.rank == std::ssize(leading) + std::ssize(trailing);
  int axis = 0;
  for (const std::int64_t size : leading) same = same && t.shape[axis++] == size;
  for (const std::int64_t size : trailing) same = same && t.shape[axis++] == size;
  if (same) return;

  std::vector<std::int64_t> expected(leading.begin(), leading.end());
  for (const std::int64_t size : trailing) expected.push_back(size);
  fail(name, "shape " + describe(expected), describe(shape_of(t)));
}

void Checker::writable(const char* name, const Tensor& t) const {
  if (is_empty(t)) return;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < t.rank; ++axis) {
    std::int64_t reach = 0;
    for (int inner = 0; inner < t.rank; ++inner) {
      if (inner == axis || t.strides[inner] > t.strides[axis]) continue;
      reach += (t.shape[inner] - 1) * t.strides[inner];
    }
    if (t.shape[axis] > 1 && t.strides[axis] <= reach) {
      fail(name, "strides under which no elements overlap", describe_layout(t));
    }
  }
}

void Checker::workspace(Workspace given, std::size_t needed_bytes) const {
  if (needed_bytes == 0) return;
  if (given.data == nullptr || given.bytes < needed_bytes) {
    fail("workspace", "at least " + std::to_string(needed_bytes) + " bytes",
         given.data == nullptr ? "none" : std::to_string(given.bytes));
  }
  if (const std::size_t past = misalignment(given.data, kWorkspaceAlignment); past != 0) {
    fail("workspace", "data aligned to " + std::to_string(kWorkspaceAlignment) + " bytes",
         "an address off by " + std::to_string(past));
  }
}

}  // namespace dropforge
