// A workload: one call of a definition, with the shape and the source of every argument.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "dataset/definition.h"
#include "dataset/findings.h"
#include "dataset/folder.h"
#include "dataset/json.h"

namespace dropforge::dataset {

using Axes = std::map<std::string, std::int64_t>;

/// Integers that follow from lengths: themselves, their running sum from 0, or the run that each
/// row is in.
struct Offsets {
  std::vector<std::int64_t> values;
};

/// A tensor of a safetensors file.
struct Stored {
  std::filesystem::path file;  ///< inside the dataset
  std::string key;
};

/// Kernel Factory's stored tensor for each rank of a job on several cards.
struct Shards {
  std::vector<Stored> parts;
};

/// Made by the definition's `custom_inputs` function.
struct Custom {};

struct Output {};

struct TensorSpec {
  std::string dtype;
  Shape shape;
  std::variant<Random, Offsets, Stored, Output, Custom, Shards> source;
  Shape strides = {};  ///< in elements; empty if contiguous. Stored data is always contiguous.
  std::optional<IndexRange<std::int64_t>> range = {};  ///< Random integers are drawn from it.
  std::string in_place = {};  ///< of an output: the input whose memory it is, or empty
  bool constant = false;
  /// If not 0, random values repeat after so many bytes. No file sets it: see bench/bank.h.
  std::size_t period = 0;

  /// The one stored tensor, the shards, or nothing.
  [[nodiscard]] std::span<const Stored> stored() const;
};

/// SOL-ExecBench's rule: an element misses when its error is above atol + rtol |reference|.
struct Tolerance {
  double atol = 0.01;
  double rtol = 0.01;
  double required_matched_ratio = 0.99;
  std::optional<double> max_error;
  bool allow_negative_inf = false;
};

/// An optional input that it leaves out is in none of `tensors`, `scalars` and `strings`.
struct Workload {
  enum class Mode : std::uint8_t { kFull, kCorrectnessOnly, kBenchmarkOnly };

  std::string place;  ///< "file:line"
  std::string definition;
  std::string op_type;
  std::string uuid;
  std::set<std::string> tags;
  std::uint64_t seed = 0;
  std::string provenance;  ///< where its tensors come from: a text or a model, or empty
  Axes axes;               ///< every axis of the definition
  std::map<std::string, TensorSpec> tensors;   ///< inputs and outputs
  std::map<std::string, double> scalars;       ///< a bool is 0 or 1
  std::map<std::string, std::string> strings;  ///< Kernel Factory's inputs of that type
  std::optional<Tolerance> tolerance;          ///< none: FlashInfer's rule applies
  Mode mode = Mode::kFull;
  std::string text;  ///< the JSON that a trace embeds, "dropforge" and uuid included

  /// These throw FileError if the definition has no such argument.
  [[nodiscard]] const TensorSpec& tensor(const std::string& name) const;
  [[nodiscard]] double scalar(const std::string& name) const;

  /// The tensor files that it reads.
  [[nodiscard]] std::set<std::filesystem::path> files() const;
};

/// `body` is the workload itself, without the line around it. Its paths start at `base`. The result
/// is whole only if no error was added to `findings`.
Workload parse_workload(const Field& body, const Definition& definition, Folder& folder,
                        const std::filesystem::path& base, Findings& findings);

}  // namespace dropforge::dataset
