#include "gemm/dense/operands.h"

#include <cstdint>
#include <cstdlib>

#include "core/carver.h"
#include "core/integers.h"

namespace dropforge::dense {
namespace {

constexpr int kHopper = 90;
constexpr int kPieceBytes = 16;

bool may_use_hopper(const Call& call, const DeviceFacts& card) {
  const Params& p = call.params;
  return card.compute_capability == kHopper && call.backend == Backend::kAuto &&
         p.a.dtype != DType::kFloat32 && !p.a.is_empty() && !p.b.is_empty();
}

/// Whether the matrix is best read down its columns. wgmma transposes only 16-bit operands.
bool lies_by_columns(const Matrix& m) {
  if (dtype_size(m.dtype) != 2 || has_aligned_rows(m)) return false;
  return has_aligned_rows(m.transposed()) || (m.rows > 1 && m.row_stride < m.column_stride);
}

bool is_readable(const Matrix& m, bool by_columns) {
  return has_aligned_rows(by_columns ? m.transposed() : m);
}

/// As a broadcast or a sliding window does, whose copy could be any number of times its size.
bool repeats_elements(const Matrix& m) {
  const std::int64_t span =
      (m.rows - 1) * std::abs(m.row_stride) + (m.columns - 1) * std::abs(m.column_stride) + 1;
  return std::int64_t{m.rows} * m.columns > span;
}

Copy carve_copy(const Matrix& m, Carver& carver) {
  const int piece = kPieceBytes / dtype_size(m.dtype);
  const std::int64_t stride = std::int64_t{ceil_div(m.columns, piece)} * piece;
  void* data = carver.take<std::byte>(m.rows * stride * dtype_size(m.dtype));
  return {m, {data, m.dtype, m.rows, m.columns, m.rows > 1 ? stride : 0, m.columns > 1 ? 1 : 0}};
}

}  // namespace

bool has_aligned_rows(const Matrix& m) {
  constexpr std::int64_t kMaxStride = std::int64_t{1} << 32;
  return reinterpret_cast<std::uintptr_t>(m.data) % kPieceBytes == 0 &&
         (m.columns == 1 || m.column_stride == 1) && (m.rows == 1 || m.row_stride > 0) &&
         m.row_stride * dtype_size(m.dtype) % kPieceBytes == 0 && m.row_stride <= kMaxStride;
}

bool suits_hopper(const Call& call, const DeviceFacts& card) {
  const Params& p = call.params;
  return may_use_hopper(call, card) && is_readable(p.a, lies_by_columns(p.a)) &&
         is_readable(p.b, lies_by_columns(p.b)) &&
         (!p.gated || is_readable(p.gate, lies_by_columns(p.b)));
}

Staged stage(const Call& call, const DeviceFacts* card, void* workspace) {
  if (card == nullptr || !may_use_hopper(call, *card)) return {call};
  Staged staged{call};
  Carver carver(workspace);
  const auto replace = [&](Matrix& m, bool by_columns) -> Copy {
    if (m.is_empty() || is_readable(m, by_columns) || repeats_elements(m)) return {};
    const Copy copy = carve_copy(by_columns ? m.transposed() : m, carver);
    m = by_columns ? copy.to.transposed() : copy.to;
    return copy;
  };
  Params& p = staged.call.params;
  // A gate's slabs alternate with B's, so it must lie as B then does.
  staged.copies = {replace(p.a, lies_by_columns(p.a)), replace(p.b, lies_by_columns(p.b)),
                   replace(p.gate, lies_by_columns(p.b))};
  staged.workspace_bytes = carver.measured_bytes();
  return suits_hopper(staged.call, *card) ? staged : Staged{call};
}

}  // namespace dropforge::dense
