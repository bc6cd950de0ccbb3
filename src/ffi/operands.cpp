#include "ffi/operands.h"

#include <algorithm>
#include <limits>

#include "ffi/packing.h"
#include "gemm/matrix.h"

namespace dropforge::ffi {
namespace {

using gemm::Format;
using gemm::Layout;
using gemm::Quantized;

/// Of an operand that is packed or dense.
constexpr int kUnusedFields = 6;

int read_size(Call& call, const char* name) {
  const std::int64_t size = call.integer(name);
  if (size < 1) call.refuse(name, "at least 1", std::to_string(size));
  return static_cast<int>(std::min<std::int64_t>(size, std::numeric_limits<int>::max()));
}

/// Engines keep swizzled scales as one vector for each matrix. This gives such a vector its rows.
void unflatten_scales(Quantized& q) {
  Tensor& scales = q.scales;
  const int rank = q.codes.rank;
  if (q.layout != Layout::kSwizzledScales || rank < 2 || scales.rank != rank - 1) return;
  const std::int64_t blocks = 2 * q.codes.shape[rank - 1] / gemm::tiles::block_size(q.format);
  const std::int64_t rows = gemm::round_up(q.codes.shape[rank - 2], 128);
  const std::int64_t columns = gemm::round_up(blocks, 4);
  const std::int64_t size = scales.shape[rank - 2];
  if (columns == 0 || size % columns != 0 || size / columns != rows) return;
  scales.rank = rank;
  scales.shape[rank - 2] = rows;
  scales.shape[rank - 1] = columns;
  scales.strides[rank - 1] = scales.strides[rank - 2];
  scales.strides[rank - 2] *= columns;
}

gemm::Packed read_packed_operand(Call& call, const char* name) {
  const gemm::Packed packed = call.members_of(name, [](Call& in) {
    return gemm::Packed{read_packing(in, "packing"), in.narrow_tensor("bytes")};
  });
  call.skip_nones(kUnusedFields);
  return packed;
}

Tensor read_dense_operand(Call& call, const char* name) {
  call.skip_none();
  const Tensor dense = call.tensor(name);
  call.skip_nones(kUnusedFields);
  return dense;
}

}  // namespace

Quantized read_quantized(Call& call, const char* name) {
  Quantized q = call.members_of(name, [](Call& in) {
    // A braced list is evaluated from left to right.
    return Quantized{
        .format = in.choice<Format>("format", {"mxfp4", "nvfp4", "fp8"}),
        .codes = in.narrow_tensor("codes"),
        .scales = in.narrow_tensor("scales"),
        .layout = in.choice<Layout>("layout", {"row_major", "swizzled_scales", "aiter"}),
        .tensor_scale = in.optional_tensor("tensor_scale"),
        .divides = in.flag("divides"),
        .block_rows = read_size(in, "block_rows"),
        .block_columns = read_size(in, "block_columns")};
  });
  unflatten_scales(q);
  return q;
}

gemm::Packed read_packed(Call& call, const char* name) {
  return call.members_of(name, [](Call& in) {
    const Tensor bytes = in.narrow_tensor("bytes");
    return gemm::Packed{read_packing(in, "packing"), bytes};
  });
}

gemm::Bank read_bank(Call& call, const char* name) {
  switch (call.choice<int>(name, {"quantized", "packed", "dense"})) {
    case 0: return read_quantized(call, name);
    case 1: return read_packed_operand(call, name);
    default: return read_dense_operand(call, name);
  }
}

std::variant<Tensor, Quantized> read_input(Call& call, const char* name) {
  if (call.choice<int>(name, {"quantized", "dense"}) == 0) return read_quantized(call, name);
  return read_dense_operand(call, name);
}

std::variant<gemm::Packed, Quantized> read_weights(Call& call, const char* name) {
  if (call.choice<int>(name, {"quantized", "packed"}) == 0) return read_quantized(call, name);
  return read_packed_operand(call, name);
}

gemm::Gate read_gate(Call& call) {
  return call.members_of("gate", [](Call& in) {
    return gemm::Gate{
        .order = in.choice<gemm::Gate::Order>("order", {"interleaved", "gate_first", "up_first"}),
        .alpha = in.real("alpha"),
        .limit = in.optional_real("limit").value_or(gemm::Gate{}.limit),
        .offset = in.real("offset")};
  });
}

gemm::Quantize read_quantize(Call& call, bool to_fp8) {
  if (call.skip_none()) return to_fp8 ? gemm::Quantize::kFp8Per128 : gemm::Quantize::kNone;
  return call.choice<gemm::Quantize>("quantize", {"none", "mxfp4", "fp8_per_token", "fp8_per_128"});
}

}  // namespace dropforge::ffi
