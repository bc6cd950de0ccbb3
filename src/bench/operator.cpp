#include "bench/operator.h"

#include <algorithm>

#include "bench/attention.h"
#include "bench/dense.h"
#include "bench/gdn.h"
#include "bench/gdn_layer.h"
#include "bench/gdn_verify.h"
#include "bench/gemm.h"
#include "bench/grouped.h"
#include "bench/loss.h"
#include "bench/merge.h"
#include "bench/moe.h"
#include "bench/moe_layer.h"
#include "bench/nsa.h"
#include "bench/pool.h"
#include "bench/quantize.h"
#include "bench/rope.h"
#include "bench/rowwise.h"
#include "bench/sparse.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

DType parse_dtype(const std::string& name, const std::string& dtype) {
  if (dtype == "int8") return DType::kUInt8;  // FlashInfer-Bench's only plain byte
  for (const DType known : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt32,
                            DType::kInt64, DType::kBool, DType::kFloat8E4M3}) {
    if (dtype == dtype_name(known)) return known;
  }
  throw ArgumentError(name + ": no operator takes the dtype " + dtype);
}

}  // namespace

const Json* Arguments::look_up(const std::string& name) const {
  for (const char* side : {"inputs", "outputs", "extras"}) {
    for (const Json& argument : problem_.at(side)) {
      if (argument.at("name") == name) return &argument;
    }
  }
  return nullptr;
}

const Json& Arguments::argument(const std::string& name, const std::string& kind) const {
  if (const Json* found = look_up(name)) return *found;
  throw ArgumentError(problem_.at("definition").get<std::string>() + " has no " + kind + " " +
                      name);
}

std::optional<Tensor> Arguments::find(const std::string& name) const {
  const Json& given = argument(name, "tensor");
  if (!given.contains("shape")) return std::nullopt;
  if (given.at("shape").size() > Tensor::kMaxRank) {
    throw ArgumentError(name + ": more than " + std::to_string(Tensor::kMaxRank) + " axes");
  }
  Tensor tensor{.data = block_ + given.at("offset").get<std::size_t>(),
                .dtype = parse_dtype(name, given.at("dtype")),
                .device = device_,
                .rank = static_cast<int>(given.at("shape").size())};
  std::ranges::copy(given.at("shape").get<dataset::Shape>(), tensor.shape.begin());
  std::ranges::copy(given.at("strides").get<dataset::Shape>(), tensor.strides.begin());
  return tensor;
}

Tensor Arguments::tensor(const std::string& name) const {
  if (const std::optional<Tensor> found = find(name)) return *found;
  throw ArgumentError(name + ": expected a tensor");
}

Tensor Arguments::shaped(const std::string& name, std::initializer_list<std::int64_t> shape) const {
  const Tensor found = tensor(name);
  const dataset::Shape given(found.shape.begin(), found.shape.begin() + found.rank);
  if (std::ranges::equal(shape, given, [](auto a, auto b) { return a == -1 || a == b; }))
    return found;
  throw ArgumentError(name + ": expected the shape " + Json(dataset::Shape(shape)).dump() +
                      ", got " + Json(given).dump());
}

double Arguments::scalar(const std::string& name) const {
  const Json value = argument(name, "scalar").value("value", Json("a tensor"));
  if (value.is_string()) throw ArgumentError(name + ": expected a number");
  return value.is_number() ? value.get<double>() : value == true;
}

int Arguments::count(const std::string& name, int most) const {
  const double value = scalar(name);
  if (value >= 0 && value <= most) return static_cast<int>(value);
  throw ArgumentError(name + ": expected 0 to " + std::to_string(most) + ", got " +
                      std::to_string(static_cast<std::int64_t>(value)));
}

std::size_t Arguments::period(const std::string& name) const {
  return argument(name, "tensor").value("period", std::size_t{0});
}

std::size_t Arguments::period_of(const Tensor& view) const {
  for (const Json& input : problem_.at("inputs")) {
    if (input.contains("offset") && block_ + input.at("offset").get<std::size_t>() == view.data) {
      return input.at("period");
    }
  }
  return 0;
}

bool Arguments::is_constant(const std::string& name) const {
  return argument(name, "input").at("constant");
}

double bytes_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return 0;
  double bytes = dtype_size(tensor->dtype);
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

const Operator* find_operator(std::string_view definition) {
  for (const auto find :
       {find_attention, find_dense, find_gdn, find_gdn_layer, find_gdn_verify, find_gemm,
        find_grouped, find_loss, find_merge, find_moe, find_moe_layer, find_nsa, find_pool,
        find_quantize, find_rope, find_rowwise, find_sparse}) {
    if (const Operator* found = find(definition)) return found;
  }
  return nullptr;
}

}  // namespace dropforge::bench
