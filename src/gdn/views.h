// Checks of single tensors, which the parts of validation share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "core/check.h"
#include "core/dtype.h"
#include "gdn/params.h"

namespace dropforge::gdn {

constexpr std::int64_t kMaxCount = std::numeric_limits<int>::max();

/// The stride of an axis. One that is never stepped along gets `dense`, so kernels can trust it.
inline std::int64_t stride_or(const Tensor& t, int axis, std::int64_t dense) {
  return t.shape[axis] > 1 && !is_empty(t) ? t.strides[axis] : dense;
}

inline bool is_contiguous(const Tensor& t, int axis) { return stride_or(t, axis, 1) == 1; }

inline void check_last_axis(const Checker& check, const char* name, const Tensor& t) {
  if (is_contiguous(t, t.rank - 1)) return;
  check.fail(name, "a contiguous last axis", "strides " + describe(strides_of(t)));
}

inline void check_pool_rank(const Checker& check, const char* name, const Tensor& t) {
  check.floats(name, t);
  if (t.rank != 4) check.fail(name, "shape [slots, HV, V, K]", describe(shape_of(t)));
}

/// A pool of the states that `p` has the sizes of.
inline Pool read_pool(const Checker& check, const Params& p, const char* name, const Tensor& t) {
  check_pool_rank(check, name, t);
  check.shape(name, t, shape_of(t).first(1), {p.value_heads, p.value_size, p.key_size});
  if (!is_contiguous(t, 2) && !is_contiguous(t, 3)) {
    check.fail(name, "one of the last two axes to be contiguous",
               "strides " + describe(strides_of(t)));
  }
  Pool view{.data = t.data, .slots = t.shape[0], .dtype = t.dtype};
  view.key_stride = stride_or(t, 3, 1);
  view.value_stride = stride_or(t, 2, view.key_stride == 1 ? p.key_size : 1);
  view.head_stride =
      stride_or(t, 1, std::max(p.value_size * view.value_stride, p.key_size * view.key_stride));
  view.slot_stride = stride_or(t, 0, p.value_heads * view.head_stride);
  return view;
}

/// Kernels cut a head between workers, which is safe in place only if the two views agree.
inline void check_aliased(const Checker& check, const Params& p, const char* name, const Tensor& t,
                          const Pool& to) {
  const Pool& from = p.source;
  if (from.slots == 0 || to.slots == 0 || from.data != to.data) return;
  if (from.dtype != to.dtype || from.head_stride != to.head_stride ||
      from.value_stride != to.value_stride || from.key_stride != to.key_stride) {
    check.fail(name, "state's dtype and strides, as it shares state's memory",
               dtype_name(to.dtype) + (" with strides " + describe(strides_of(t))));
  }
}

}  // namespace dropforge::gdn
