// What the judge knows of an operator that the library implements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "bench/compare.h"
#include "bench/hardware.h"
#include "bench/worker/processor.h"
#include "dropforge/tensor.h"

namespace dropforge::bench {

/// A problem's arguments by name, as views of one block. It borrows the problem.
class Arguments {
 public:
  Arguments(const Json& problem, std::byte* block, Device device = Device::cpu())
      : problem_(problem), block_(block), device_(device) {}

  [[nodiscard]] bool has(const std::string& name) const { return look_up(name) != nullptr; }
  /// These throw ArgumentError if the definition has no such argument, or not one that the library
  /// can take. An optional argument that the workload leaves out gives no tensor, or 0.
  [[nodiscard]] std::optional<Tensor> find(const std::string& name) const;
  [[nodiscard]] Tensor tensor(const std::string& name) const;
  /// A tensor that must have this shape, where -1 is any size.
  [[nodiscard]] Tensor shaped(const std::string& name,
                              std::initializer_list<std::int64_t> shape) const;
  [[nodiscard]] double scalar(const std::string& name) const;
  /// A scalar that must be from 0 to `most`.
  [[nodiscard]] int count(const std::string& name, int most = 1 << 30) const;
  [[nodiscard]] bool is_constant(const std::string& name) const;
  /// In bytes, or 0. Host memory holds only the first period of a tensor that has one.
  [[nodiscard]] std::size_t period(const std::string& name) const;
  /// The same of the input that starts where this view does.
  [[nodiscard]] std::size_t period_of(const Tensor& view) const;

 private:
  [[nodiscard]] const Json* look_up(const std::string& name) const;
  [[nodiscard]] const Json& argument(const std::string& name, const std::string& kind) const;

  const Json& problem_;
  std::byte* block_;
  Device device_;
};

/// Of its elements, without any gaps.
double bytes_of(const std::optional<Tensor>& tensor);

/// An operator with its arguments.
struct Call {
  std::size_t workspace_bytes = 0;
  std::function<void(Workspace, Stream)> run;
};

/// What two cores check and time in about a second.
constexpr Cost kQuickLimit{.bytes = 60e6, .flop = 10e9};

/// All but `bind` and `load` take host memory.
struct Operator {
  /// Reads only integer inputs and `cost_reads`. Throws ArgumentError if this is no call of the
  /// operator.
  Cost (*cost)(const Arguments&);
  Call (*bind)(const Arguments&, Backend);
  /// Whether the library multiplies in 16 bits there; with no hardware, whether any solution may.
  bool (*tensor_cores)(const Arguments&, const Hardware*, Backend);
  /// Covers every output.
  Groups (*groups)(const Arguments&);
  /// Seeded samples in fp64. Null where the definition's own reference is to be run.
  Reference (*reference)(const Arguments&, std::uint64_t seed);
  /// Gives inputs the fills, and the call the extra tensors, that the definition lacks. May be
  /// null.
  void (*settle)(dataset::Workload&);
  /// In place of `bind`, for an operator that repacks its constant inputs. It is called once they
  /// hold their values, outside any timing, and the call owns what it makes of them.
  Call (*load)(const Arguments&, Backend, Processor&) = nullptr;
  /// In place of `tensor_cores`, for an operator with a bound of its own on float results.
  double (*bound)(const Hardware*, Backend) = nullptr;
  Cost quick_limit = kQuickLimit;
  std::span<const std::string_view> cost_reads = {};  ///< float inputs, such as a router's
  /// An output that the library computes in fp32, even where it has 16-bit products.
  std::string_view fp32_output = {};
  /// Whether the library can run the workload on WebGPU. Null if it can run none there.
  bool (*on_webgpu)(const dataset::Workload&) = nullptr;
};

/// Null for a definition that the library does not implement.
const Operator* find_operator(std::string_view definition);

}  // namespace dropforge::bench
