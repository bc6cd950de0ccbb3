#include "attention/operands.h"

#include "attention/requests.h"

namespace dropforge::attention {
namespace {

/// Takes `t`'s axes as the first of [outer, rows, heads, width] from the one numbered `first`.
Heads heads_of(const Checker& check, const char* name, const Tensor& t, int first) {
  std::array<int, 4> sizes{1, 1, 1, 1};
  std::array<std::int64_t, 4> strides{};
  for (int axis = 0; axis < t.rank; ++axis) {
    check.range(name, t.shape[axis], 0, kMaxLength, " along an axis");
    sizes.at(first + axis) = static_cast<int>(t.shape[axis]);
    strides.at(first + axis) = t.shape[axis] > 1 ? t.strides[axis] : 0;
  }
  const auto [outer, rows, heads, width] = sizes;
  return {t.data, t.dtype,    outer,      rows,       heads,
          width,  strides[0], strides[1], strides[2], strides[3]};
}

}  // namespace

Heads check_heads(const Checker& check, const char* name, const Tensor& t, int rank, bool cache) {
  cache&& t.dtype == DType::kFloat8E4M3 ? check.view(name, t) : check.floats(name, t);
  check.axes(name, t, rank);
  return heads_of(check, name, t, 4 - rank);
}

Heads check_output(const Checker& check, const char* name, const Tensor& t, const Tensor& like,
                   std::int64_t width) {
  const Heads heads = check_heads(check, name, t, like.rank);
  check.shape(name, t, shape_of(like).first(like.rank - 1), {width});
  check.writable(name, t);
  return heads;
}

Heads check_lse(const Checker& check, const char* name, const Tensor& t, const Tensor& like) {
  check.view(name, t);
  check.dtype(name, t, DType::kFloat32);
  check.shape(name, t, shape_of(like).first(like.rank - 1), {});
  return heads_of(check, name, t, 4 - like.rank);
}

Ending check_ending(const Checker& check, const Tensor& out, const std::optional<Tensor>& lse,
                    const std::optional<Tensor>& sinks, LseForm form) {
  Ending ending{.form = form};
  if (lse) {
    ending.lse = check_lse(check, "lse", *lse, out);
    check.writable("lse", *lse);
  }
  if (sinks) {
    check.floats("sinks", *sinks, {}, {out.shape[out.rank - 2]});
    ending.sinks = heads_of(check, "sinks", *sinks, 2);
  }
  return ending;
}

Indices check_table(const Checker& check, const char* name, const Tensor& t, int rows) {
  const Indices entries = check.slot_ids(name, t).ids;
  check.shape(name, t, {}, {rows, t.shape[1]});
  return entries;
}

}  // namespace dropforge::attention
