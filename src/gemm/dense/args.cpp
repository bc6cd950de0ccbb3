#include "gemm/dense/args.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/carver.h"
#include "core/check.h"
#include "core/integers.h"

namespace dropforge::dense {
namespace {

constexpr std::int64_t kMaxSide = 1 << 30;
constexpr std::int64_t kMaxResults = std::int64_t{1} << 40;  ///< so that an int counts their tiles

Matrix check_matrix(const Checker& check, const char* name, const Tensor& t) {
  check.rank(name, t, 2);
  if (std::max(t.shape[0], t.shape[1]) > kMaxSide) {
    check.fail(name, "sizes of at most 2^30", describe(shape_of(t)));
  }
  const auto stride = [&](int axis) {
    return t.shape[axis] > 1 && !is_empty(t) ? t.strides[axis] : 0;
  };
  return {t.data,    t.dtype,  static_cast<int>(t.shape[0]), static_cast<int>(t.shape[1]),
          stride(0), stride(1)};
}

/// As many rows as it likes, each of which can multiply one of `input`'s.
Matrix check_weights(const Checker& check, const char* name, const Tensor& t, const Matrix& input) {
  check.dtype(name, t, input.dtype);
  const Matrix weights = check_matrix(check, name, t);
  check.shape(name, t, {}, {weights.rows, input.columns});
  return weights;
}

void check_results(const Checker& check, const char* name, std::int64_t rows,
                   std::int64_t columns) {
  check.range(name, rows * columns, 0, kMaxResults, " results");
}

Matrix check_out(const Checker& check, const Tensor& t, int rows, int columns) {
  check.floats("out", t, {}, {rows, columns});
  check_results(check, "out", rows, columns);
  check.writable("out", t);
  return check_matrix(check, "out", t);
}

Matrix check_bias(const Checker& check, const Tensor& t, int columns) {
  check.floats("bias", t, {}, {columns});
  return {t.data, t.dtype, 1, columns, 0, columns > 1 ? t.strides[0] : 0};
}

void add_gate(const Checker& check, const Gate& gate, Params& p) {
  check.dtype("gate", gate.weights, p.a.dtype);
  p.gate = check_matrix(check, "gate", gate.weights);
  check.shape("gate", gate.weights, {}, {p.b.rows, p.b.columns});
  p.gated = true;
  p.activation = check.known("activation", gate.activation, Activation::kSigmoid);
}

Call start_call(const Checker& check, Device device, int max_sms, Backend backend) {
  check.range("max_sms", max_sms, 0, std::numeric_limits<int>::max());
  return {.max_sms = max_sms, .backend = backend, .device = device};
}

}  // namespace

Call validate(const Args& args) {
  const Checker check = checker_for(kMultiplyName, "a", args.a);
  Call call = start_call(check, args.a.device, args.max_sms, args.backend);
  Params& p = call.params;
  if (!is_floating(args.a.dtype) && args.a.dtype != DType::kFloat8E4M3) {
    check.fail("a", "dtype float32, float16, bfloat16 or float8_e4m3fn", dtype_name(args.a.dtype));
  }
  p.a = check_matrix(check, "a", args.a);
  p.b = check_weights(check, "b", args.b, p.a);
  p.out = check_out(check, args.out, p.a.rows, p.b.rows);
  if (args.bias) p.bias = check_bias(check, *args.bias, p.b.rows);
  check.finite("alpha", args.alpha);
  check.finite("beta", args.beta);
  p.alpha = args.alpha;
  p.beta = args.beta;
  if (args.gate) {
    add_gate(check, *args.gate, p);
    if (args.bias) check.fail("bias", "none, as there is a gate", "a tensor");
    if (args.beta != 0) check.fail("beta", "0, as there is a gate", std::to_string(args.beta));
  }
  // The likeliest of the overlaps, in which blocks would read each other's results.
  for (const Matrix* operand : {&p.a, &p.b, &p.gate}) {
    if (operand->data == p.out.data && !operand->is_empty() && !p.out.is_empty()) {
      check.fail("out", "memory of its own", "that of an operand");
    }
  }
  return call;
}

MlpCalls validate(const MlpArgs& args, void* workspace) {
  const Checker check = checker_for(kMlpName, "x", args.x);
  const Call blank = start_call(check, args.x.device, args.max_sms, args.backend);
  MlpCalls calls{blank, blank};

  Params& gated = calls.gated.params;
  check.floats("x", args.x);
  gated.a = check_matrix(check, "x", args.x);
  gated.b = check_weights(check, "up", args.up, gated.a);
  add_gate(check, {args.gate, args.activation}, gated);
  const int rows = gated.a.rows;
  const int columns = gated.b.rows;
  check_results(check, "up", rows, columns);

  // Whatever their width, rows start where TMA can read them.
  const std::int64_t stride = std::int64_t{ceil_div(columns, 8)} * 8;
  Carver carver(workspace);
  void* product = carver.take<std::byte>(rows * stride * dtype_size(args.x.dtype));
  gated.out = {product, args.x.dtype, rows, columns, rows > 1 ? stride : 0, columns > 1 ? 1 : 0};
  calls.product_bytes = carver.measured_bytes();

  Params& down = calls.down.params;
  down.a = gated.out;
  down.b = check_weights(check, "down", args.down, down.a);
  down.out = check_out(check, args.out, rows, down.b.rows);
  return calls;
}

}  // namespace dropforge::dense
