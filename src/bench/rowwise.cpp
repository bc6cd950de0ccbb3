#include "bench/rowwise.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/error.h"
#include "dropforge/rowwise.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
constexpr std::int64_t kCheckedValues = 1 << 22;

/// Adds seeded rows of an output to the reference. right(row) gives one.
template <class Right>
void sample(Reference& reference, const std::string& name, const Tensor& out, std::uint64_t seed,
            Right right) {
  const std::int64_t width = out.shape[1];
  const std::vector<Span> spans = cut(out.shape[0], (kGroupSize + width - 1) / width);
  const std::int64_t most = std::max<std::int64_t>(kCheckedValues / std::max(width, kGroupSize), 1);
  for (const std::int64_t pick :
       spread_picks(std::ssize(spans), most, RandomStream(seed, "rows"))) {
    const Span span = spans[pick];
    Group group{span.first * width, 1, span.size * width, 0, span.text("row")};
    for (std::int64_t row = span.first; row < span.first + span.size; ++row) {
      for (const double value : right(row)) group.values.push_back(value);
    }
    reference.groups[name].push_back(std::move(group));
    ++reference.groups_checked;
  }
  reference.groups_in_all += std::ssize(spans);
}

Tensor matrix(const Arguments& x, const std::string& name) {
  const Tensor t = x.shaped(name, {-1, -1});
  if (t.shape[1] == 0) throw ArgumentError(name + ": expected rows that are not empty");
  return t;
}

/// Two tensors, or the halves of one.
rowwise::ActivateArgs gate_of(const Arguments& x) {
  const Tensor out = matrix(x, "out");
  const std::int64_t rows = out.shape[0], width = out.shape[1];
  if (!x.has("x")) return {x.shaped("gate", {rows, width}), x.shaped("up", {rows, width}), out};
  Tensor gate = x.shaped("x", {rows, 2 * width});
  gate.shape[1] = width;
  Tensor up = gate;
  up.data = static_cast<std::byte*>(up.data) + width * up.strides[1] * dtype_size(up.dtype);
  return {gate, up, out};
}

Cost gate_cost(const Arguments& x) { return {.bytes = 3 * bytes_of(gate_of(x).out)}; }

Call bind_gate(const Arguments& x, Backend /*backend*/) {
  return {0, [args = gate_of(x)](Workspace, Stream stream) { rowwise::activate(args, stream); }};
}

Reference gate_reference(const Arguments& x, std::uint64_t seed) {
  const rowwise::ActivateArgs args = gate_of(x);
  Reference reference;
  sample(reference, "out", args.out, seed, [&](std::int64_t row) {
    Doubles values;
    for (std::int64_t i = 0; i < args.out.shape[1]; ++i) {
      const double gate = float_at(args.x, 0, row, i);
      values.push_back(gate / (1 + std::exp(-gate)) * float_at(args.up, 0, row, i));
    }
    return values;
  });
  return reference;
}

/// Each definition has only some of the arguments.
rowwise::NormArgs norm_of(const Arguments& x) {
  const Tensor in = matrix(x, "x");
  const std::int64_t rows = in.shape[0], width = in.shape[1];
  const auto optional = [&](const std::string& name, std::initializer_list<std::int64_t> shape) {
    return x.has(name) && x.find(name) ? std::optional(x.shaped(name, shape)) : std::nullopt;
  };
  const rowwise::NormArgs args{.x = in,
                               .out = x.shaped("out", {rows, width}),
                               .residual = optional("residual", {rows, width}),
                               .sum_out = optional("new_residual", {rows, width}),
                               .weight = optional("weight", {width}),
                               .scale = optional("scale", {-1, width}),
                               .shift = optional("shift", {-1, width}),
                               .eps = static_cast<float>(x.scalar("eps")),
                               .weight_offset = static_cast<float>(x.scalar("weight_offset"))};
  for (const std::optional<Tensor>& t : {args.scale, args.shift}) {
    if (t && (t->shape[0] == 0 || rows % t->shape[0] != 0)) {
      throw ArgumentError("scale and shift: expected a number of rows that divides x's");
    }
  }
  return args;
}

Cost norm_cost(const Arguments& x) {
  const rowwise::NormArgs args = norm_of(x);
  return {.bytes = 2 * bytes_of(args.x) + 2 * bytes_of(args.residual) + bytes_of(args.weight) +
                   bytes_of(args.scale) + bytes_of(args.shift)};
}

Call bind_norm(const Arguments& x, Backend /*backend*/) {
  return {0, [args = norm_of(x)](Workspace, Stream stream) { rowwise::rms_norm(args, stream); }};
}

Reference norm_reference(const Arguments& x, std::uint64_t seed) {
  const rowwise::NormArgs args = norm_of(x);
  const std::int64_t rows = args.x.shape[0], width = args.x.shape[1];
  const auto sum = [&](std::int64_t row) {
    Doubles values;
    for (std::int64_t i = 0; i < width; ++i) {
      values.push_back(float_at(args.x, 0, row, i) + float_at(args.residual, 0, row, i));
    }
    return values;
  };
  Reference reference;
  sample(reference, "out", args.out, seed, [&](std::int64_t row) {
    Doubles values = sum(row);
    const double root = std::sqrt(dot(values, values) / width + args.eps);
    for (std::int64_t i = 0; i < width; ++i) {
      const auto modulation = [&](const std::optional<Tensor>& t) {
        return t ? float_at(t, 0, row / (rows / t->shape[0]), i) : 0;
      };
      const double weight = args.weight ? args.weight_offset + float_at(args.weight, 0, i) : 1;
      values[i] = values[i] / root * weight * (1 + modulation(args.scale)) + modulation(args.shift);
    }
    return values;
  });
  if (args.sum_out) sample(reference, "new_residual", *args.sum_out, seed, sum);
  return reference;
}

bool never(const Arguments& /*x*/, const Hardware* /*hardware*/, Backend /*backend*/) {
  return false;
}

}  // namespace

const Operator* find_rowwise(std::string_view definition) {
  constexpr Cost kQuick{.bytes = 4e6};
  static constexpr Operator kGate{.cost = gate_cost,
                                  .bind = bind_gate,
                                  .tensor_cores = never,
                                  .reference = gate_reference,
                                  .quick_limit = kQuick};
  static constexpr Operator kNorm{.cost = norm_cost,
                                  .bind = bind_norm,
                                  .tensor_cores = never,
                                  .reference = norm_reference,
                                  .quick_limit = kQuick};
  if (definition == "swiglu" || definition == "silu_and_mul") return &kGate;
  const bool is_norm = definition == "rms_norm" || definition == "fused_add_rms_norm" ||
                       definition == "modulated_rms_norm";
  return is_norm ? &kNorm : nullptr;
}

}  // namespace dropforge::bench
