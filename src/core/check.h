// Argument checks that operators share. A check that passes builds no string.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "core/choices.h"
#include "core/indices.h"
#include "dropforge/tensor.h"

namespace dropforge {

using Extents = std::span<const std::int64_t>;

inline Extents shape_of(const Tensor& t) { return Extents(t.shape).first(t.rank); }
inline Extents strides_of(const Tensor& t) { return Extents(t.strides).first(t.rank); }
bool is_empty(const Tensor& t);

std::string describe(Extents extents);  ///< "[2, 3]"
std::string describe(Device device);    ///< "cpu", "cuda:0" or "webgpu:0"

/// The checks of one call. Each throws ArgumentError("op: name: expected ..., got ...").
///
/// A stride that is never stepped along, on an axis of size 1 or in an empty tensor, may be
/// anything, and an empty tensor's data may be null.
class Checker {
 public:
  Checker(const char* op, Device device) : op_(op), device_(device) {}

  [[noreturn]] void fail(const char* name, const std::string& expected,
                         const std::string& got) const;

  /// A well-formed view on the call's device. The checks from `axes` on assume this.
  void view(const char* name, const Tensor& t) const;
  /// Such a view of float32, float16 or bfloat16 elements.
  void floats(const char* name, const Tensor& t) const;
  /// The same, whose shape is `leading` and then `trailing`.
  void floats(const char* name, const Tensor& t, Extents leading,
              std::initializer_list<std::int64_t> trailing) const;
  /// Such a view of int32 or int64 elements.
  void integers(const char* name, const Tensor& t) const;
  /// Such a view with this many axes.
  void rank(const char* name, const Tensor& t, int count) const;
  /// A vector of `size` int32 or int64 elements.
  [[nodiscard]] Indices indices(const char* name, const Tensor& t, std::int64_t size) const;
  /// A vector of `size` bools.
  [[nodiscard]] Indices flags(const char* name, const Tensor& t, std::int64_t size) const;

  /// A matrix of at most 2^30 int32 or int64 elements.
  [[nodiscard]] SlotIds slot_ids(const char* name, const Tensor& t) const;
  /// The arguments `expert_map` and `first_expert`, for `count` experts on this device.
  [[nodiscard]] LocalExperts local_experts(int count, const std::optional<Tensor>& map,
                                           int first) const;

  void range(const char* name, std::int64_t value, std::int64_t low, std::int64_t high,
             const char* unit = "") const;
  void finite(const char* name, float value) const;
  void positive(const char* name, float value) const;      ///< and finite
  void not_negative(const char* name, float value) const;  ///< and finite
  /// Returns an enumerator that is not past `last`.
  template <typename Enum>
  Enum known(const char* name, Enum value, Enum last) const {
    if (value <= last) return value;
    fail(name, "one of its enumerators", std::to_string(static_cast<int>(value)));
  }
  void axes(const char* name, const Tensor& t, int count) const;
  void dtype(const char* name, const Tensor& t, DType expected) const;
  /// The shape is `leading` and then `trailing`.
  void shape(const char* name, const Tensor& t, Extents leading,
             std::initializer_list<std::int64_t> trailing) const;
  /// No two elements share an address, as an output needs.
  void writable(const char* name, const Tensor& t) const;
  void workspace(Workspace given, std::size_t needed_bytes) const;

 private:
  [[nodiscard]] Indices vector(const char* name, const Tensor& t, std::int64_t size) const;

  const char* op_;
  Device device_;
};

/// For an operator that only the CPU and CUDA have, on the device of `leader`. Refuses any other.
Checker checker_for(const char* op, const char* name, const Tensor& leader);

}  // namespace dropforge
