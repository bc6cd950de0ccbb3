// A definition: the axes, inputs and outputs of an operator, and its reference.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dataset/expression.h"
#include "dataset/findings.h"
#include "dataset/json.h"

namespace dropforge::dataset {

constexpr std::size_t kMaxEntries = 128;  ///< axes, inputs, outputs or constraints; axes of a shape

enum class Dialect : std::uint8_t {
  kFlashInfer,  ///< with what its tracer writes, and its schema of 2025
  kSolExecBench,
  kKernelFactory,
};

/// With neither member, each workload gives the value.
struct Axis {
  std::optional<std::int64_t> value;
  std::optional<Expression> expression;  ///< over other axes
};

/// Seeded values. docs/dataset.md defines each fill.
struct Random {
  enum class Fill : std::uint8_t {
    kNormal,
    kUnitRows,
    kSigmoid,
    kUniform,
    kLogDecay,
    kMxfp4Codes,
    kMxfp4Scales,
    kNvfp4Codes,
    kNvfp4Scales,
    kFp8Codes,
    kFp8Scales,
    kChoices,
    kSlots,
    kKeyPages,
    // No file names the rest. They are what `random` means to other harnesses: see bench/domain.h.
    kSoftmax,
    kFanIn,       ///< N(0, 1) over the square root of the last axis
    kPositive,    ///< |N(0, 1)| + 0.1
    kCoin,        ///< 0 or 1
    kCosine,      ///< of N(0, 1), within pi
    kSine,        ///< of the same
    kCausalMask,  ///< `low` above the diagonal, and 0 elsewhere
    kRunningSum,  ///< of uniform values, along the last axis
  };
  Fill fill = Fill::kNormal;
  double low = 0;
  double high = 0;
  bool stated = false;  ///< A file names the fill.
  double skew = 0;      ///< of kChoices
  double holes = 0;     ///< of kSlots

  [[nodiscard]] bool is_quantized() const {
    return fill >= Fill::kMxfp4Codes && fill <= Fill::kFp8Scales;
  }
};

/// The values that an integer input may hold: `low` <= x < `high`.
template <typename Bound>
struct IndexRange {
  Bound low;
  Bound high;
  bool distinct = false;  ///< No value comes twice.
};

struct Argument {
  std::string name;
  std::string dtype;                              ///< a name that find_element knows
  std::optional<std::vector<std::string>> shape;  ///< axis names or digits; none for a host scalar
  bool optional = false;                          ///< A workload may leave this input out.
  bool constant = false;  ///< This input has the same values in every call, as weights do.
  std::string in_place;   ///< of an output: the input whose memory it is, or empty
  std::vector<Expression> strides;  ///< in elements; empty if contiguous
  std::optional<IndexRange<Expression>> range;
  Random random;  ///< how to draw an input when the workload does not say
};

struct Definition {
  [[nodiscard]] bool in_trace_format() const { return imported || dialect == Dialect::kFlashInfer; }

  std::string place;                       ///< its file
  Dialect dialect = Dialect::kFlashInfer;  ///< whose rules draw its inputs and compare its outputs
  bool imported = false;  ///< Its files are FlashInfer Trace, though its dialect is another.
  bool legacy = false;    ///< The schema of 2025, whose workloads have no uuid.
  std::string name;
  std::string op_type;  ///< "other" where SOL-ExecBench gives none
  std::string description;
  std::vector<std::string> tags;
  std::map<std::string, Axis> axes;
  std::vector<std::string> derived;  ///< the axes with expressions, each after those it reads
  std::vector<Argument> inputs;      ///< in the order of the call
  std::vector<Argument> outputs;
  std::vector<Expression> constraints;
  std::string reference;      ///< Python with a top-level `run`; the tracer may leave it empty
  std::string custom_inputs;  ///< the function in `reference` that makes Custom inputs, or empty
  std::string custom_correctness;  ///< the function there that judges results, or empty
  std::string text;                ///< the document
};

/// The result is whole only if no error was added to `findings`.
Definition parse_definition(const Field& document, Dialect dialect, Findings& findings);

/// A name that becomes one step of a path, as those of definitions, op types and authors do.
std::string parse_file_name(const Field& field);

/// The parameters of a fill other than a workload's own, for an input of that dtype.
Random parse_random(const Field& recipe, const std::string& dtype);

}  // namespace dropforge::dataset
