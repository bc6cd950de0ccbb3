// A validated call of attention, as every backend takes it.
#pragma once

#include "attention/requests.h"
#include "attention/total.h"

namespace dropforge::attention {

/// One query of one head.
struct Query {
  int token;  ///< in its request
  int head;
  Place place;
};

struct Params {
  Heads q, k, v, out;
  Heads q_rotary, k_rotary;  ///< of width 0 if there are none
  Heads k_scales, v_scales;  ///< by request and key head. Their data may be null.
  Requests requests;
  int group_size = 1;  ///< query heads to a key head
  Divisor by_group;
  float scale = 1.0F;
  float softcap = 0.0F;
  float out_scale = 1.0F;
  Ending ending;

  /// A key head's queries are its rows: token by token, and in each the heads of its group.
  [[nodiscard]] constexpr int rows(const Request& r) const { return r.queries * group_size; }

  [[nodiscard]] constexpr Query query(const Request& r, int kv_head, int row) const {
    const int token = row / by_group;
    return {token,
            kv_head * group_size + row % by_group,
            {r.first_query.outer, r.first_query.row + token}};
  }

  /// The keys that any of these rows sees. The last may lie past the request's.
  [[nodiscard]] constexpr Range visible(const Request& r, Range some) const {
    return requests.visible(r, Range{std::min(some.begin / by_group, r.queries),
                                     std::min((some.end - 1) / by_group + 1, r.queries)});
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE float score_scale(const Request& r, int kv_head) const {
    return scale * k_scales.value_or(1.0F, {r.index}, kv_head);
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE float value_scale(const Request& r, int kv_head) const {
    return out_scale * v_scales.value_or(1.0F, {r.index}, kv_head);
  }
};

/// What the host knows besides.
struct Call {
  Params params;
  int max_queries = 0;  ///< of a request
  int max_sms = 0;
  Backend backend = Backend::kAuto;
  Device device;

  [[nodiscard]] bool has_no_work() const {
    return params.requests.count == 0 || max_queries == 0 || params.q.heads == 0;
  }
};

}  // namespace dropforge::attention
