// Where a workload's tensors lie in one block of memory, so that one copy moves them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "bench/codec.h"
#include "bench/worker/protocol.h"
#include "dataset/workload.h"

namespace dropforge::bench {

constexpr std::size_t kMaxWorkloadBytes = std::size_t{16} << 30;
/// Poison before and after each tensor, to show a write that strays.
constexpr std::size_t kGuardBytes = 4096;

struct Array {
  const dataset::TensorSpec* spec;
  const Codec* codec;
  dataset::Shape strides;  ///< in elements
  bool contiguous;
  std::int64_t count;
  std::size_t offset;
  std::size_t bytes;  ///< from its first element to its last

  [[nodiscard]] bool is_output() const {
    return std::holds_alternative<dataset::Output>(spec->source);
  }
  /// Of one that repeats, a block in host memory holds only the first period.
  [[nodiscard]] std::size_t held_bytes() const { return spec->period == 0 ? bytes : spec->period; }
  /// "[1, 2, 3]", for element `i` in row-major order.
  [[nodiscard]] std::string index(std::int64_t i) const;
  /// Covers the elements with runs of bytes: where each is in a copy with no gaps, and in a block.
  void for_each_run(
      const std::function<void(std::size_t dense, std::size_t at, std::size_t bytes)>& visit) const;
};

/// It borrows from the workload.
class Layout {
 public:
  /// Throws FileError if the tensors are too large, or of a dtype that has no elements.
  Layout(const dataset::Definition& definition, const dataset::Workload& workload);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// An output that is in place has its input's memory.
  [[nodiscard]] const std::map<std::string, Array>& arrays() const { return arrays_; }

  /// Whether any array repeats.
  [[nodiscard]] bool repeats() const;
  /// Splits what a block in host memory holds among the threads.
  void for_each_piece(const std::function<void(std::size_t at, std::size_t bytes)>& work) const;
  void copy_block(std::byte* to, const std::byte* from) const;

  [[nodiscard]] const Array* find(const std::string& name) const;
  /// Whether an output is in place over this input.
  [[nodiscard]] bool is_overwritten(const std::string& input) const;
  [[nodiscard]] const dataset::Definition& definition() const { return *definition_; }
  [[nodiscard]] const dataset::Workload& workload() const { return *workload_; }

  /// For a worker that keeps `sets` copies of the block: {"definition", "workload", "bytes",
  /// "sets", "autograd", "inputs", "outputs", "extras"}. Arguments come in the order of the call,
  /// each with "name" and "constant", and "value" or "dtype", "shape", "strides", "offset",
  /// "bytes" and "period". Extras are the workload's tensors that are no argument, which only the
  /// library reads.
  [[nodiscard]] Json problem(int sets) const;

 private:
  void place(const std::string& name);
  [[nodiscard]] Json describe(const dataset::Argument& argument) const;

  const dataset::Definition* definition_;
  const dataset::Workload* workload_;
  std::vector<std::string> extras_;
  std::map<std::string, Array> arrays_;
  std::size_t bytes_ = kGuardBytes;
};

/// Splits [0, bytes) among the threads.
void in_parallel(std::size_t bytes,
                 const std::function<void(std::size_t first, std::size_t bytes)>& work);

}  // namespace dropforge::bench
