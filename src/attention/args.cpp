#include "attention/args.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "attention/operands.h"

namespace dropforge::attention {
namespace {

using std::to_string;

/// Reads a layout's arguments into requests whose count and k_rows are known.
class KeysReader {
 public:
  KeysReader(const Checker& check, const Tensor& k, Requests& requests)
      : check_(check), k_(k), r_(requests) {}

  void operator()(Batched /*layout*/) const {
    check_.shape("k", k_, {}, {r_.count, k_.shape[1], k_.shape[2], k_.shape[3]});
  }

  void operator()(const Ragged& layout) const {
    r_.keys = Requests::Keys::kRagged;
    r_.k_offsets = Counts(check_.indices("keys.offsets", layout.offsets, r_.count + 1));
  }

  void operator()(const PageTable& layout) const {
    Indices row = check_table(check_, "keys.pages", layout.pages, r_.count);
    r_.table_stride = r_.count > 1 ? layout.pages.strides[0] * row.size() : 0;
    row.stride = layout.pages.shape[1] > 1 ? layout.pages.strides[1] : 0;
    r_.table = Counts(row);
    set_pages(Requests::Keys::kPageTable, layout.pages);
  }

  void operator()(const PageLists& layout) const {
    r_.k_offsets = Counts(check_.indices("keys.offsets", layout.offsets, r_.count + 1));
    r_.table = Counts(check_.indices("keys.pages", layout.pages, layout.pages.shape[0]));
    check_.range("keys.pages", layout.pages.shape[0], 0, kNoBound, " elements");
    if (layout.last_page_lengths) {
      r_.last_page_lengths =
          Counts(check_.indices("keys.last_page_lengths", *layout.last_page_lengths, r_.count));
    }
    set_pages(Requests::Keys::kPageLists, layout.pages);
  }

 private:
  void set_pages(Requests::Keys kind, const Tensor& table) const {
    check_.range("k", r_.k_rows, 1, kMaxLength, " rows in a page");
    r_.keys = kind;
    r_.page_size = Divisor(r_.k_rows);
    r_.pages = static_cast<int>(k_.shape[0]);
    r_.table_size = static_cast<int>(table.shape[table.rank - 1]);
    const bool dense = table.strides[table.rank - 1] == 1;
    r_.table_bytes = dense && r_.count > 0
                         ? (r_.count - 1) * r_.table_stride +
                               std::int64_t{r_.table_size} * dtype_size(table.dtype)
                         : 0;
    r_.most_pages = kMaxLength / r_.k_rows;
    r_.capacity = std::min(r_.table_size, r_.most_pages) * r_.k_rows;
  }

  const Checker& check_;
  const Tensor& k_;
  Requests& r_;
};

Requests check_requests(const Checker& check, const Args& args, const Params& p) {
  Requests r{.count = p.q.outer,
             .q_rows = p.q.rows,
             .k_rows = p.k.rows,
             .capacity = p.k.rows,
             .new_keys = args.new_keys};
  if (args.q_offsets) {
    const std::int64_t size = args.q_offsets->shape[0];
    r.q_offsets = Counts(check.indices("q_offsets", *args.q_offsets, size));
    check.range("q_offsets", size, 1, kMaxLength, " elements");
    r.count = static_cast<int>(size - 1);
  }
  std::visit(KeysReader(check, args.k, r), args.keys);
  if (args.q_lengths) r.q_lengths = Counts(check.indices("q_lengths", *args.q_lengths, r.count));
  if (args.k_lengths) r.k_lengths = Counts(check.indices("k_lengths", *args.k_lengths, r.count));
  check.range("new_keys", args.new_keys, 0, args.k_lengths ? kMaxLength : 0,
              args.k_lengths ? "" : ", as there are no k_lengths");

  const auto bound = [&](const char* name, int side) {
    if (side < -1) check.fail(name, "a count of keys, or -1", to_string(side));
    return side == -1 ? kNoBound : std::min(side, kNoBound);
  };
  r.left = bound("window.left", args.window.left);
  r.right = bound("window.right", args.window.right);
  return r;
}

Heads check_like(const Checker& check, const char* name, const Tensor& t, const Tensor& like,
                 std::int64_t width) {
  check.dtype(name, t, like.dtype);
  const Heads heads = check_heads(check, name, t, like.rank, /*cache=*/true);
  check.shape(name, t, shape_of(like).first(like.rank - 1), {width});
  return heads;
}

std::int64_t width_of(const Tensor& t) {
  return t.shape.at(std::clamp(t.rank - 1, 0, Tensor::kMaxRank - 1));
}

void check_operands(const Checker& check, const Args& args, Params& p) {
  p.q = check_heads(check, "q", args.q, args.q_offsets ? 3 : 4);
  p.k = check_heads(check, "k", args.k, std::holds_alternative<Ragged>(args.keys) ? 3 : 4,
                    /*cache=*/true);
  if (p.k.dtype != DType::kFloat8E4M3) check.dtype("k", args.k, p.q.dtype);
  check.shape("k", args.k, shape_of(args.k).first(args.k.rank - 1), {p.q.width});
  p.v = check_like(check, "v", args.v, args.k, width_of(args.v));
  if (args.rotary) {
    p.q_rotary = check_like(check, "rotary.q", args.rotary->q, args.q, width_of(args.rotary->q));
    p.k_rotary = check_like(check, "rotary.k", args.rotary->k, args.k, p.q_rotary.width);
  }
  check.range("q", p.q.width + p.q_rotary.width, 1, kMaxKeyWidth, " as the head size");
  check.range("v", p.v.width, 1, kMaxValueWidth, " as the head size");
  if (p.k.heads == 0 || p.q.heads % p.k.heads != 0) {
    check.fail("k", "a number of heads that divides q's " + to_string(p.q.heads),
               to_string(p.k.heads));
  }
  check.range("q", std::int64_t{p.q.rows} * p.q.heads, 0, kNoBound, " tokens times heads");
  p.group_size = std::max(p.q.heads / p.k.heads, 1);
  p.by_group = Divisor(p.group_size);
  p.out = check_output(check, "out", args.out, args.q, p.v.width);
  check.dtype("out", args.out, p.q.dtype);
}

Heads check_scales(const Checker& check, const char* name, const std::optional<Tensor>& t,
                   const Params& p) {
  if (!t) return {};
  check.floats(name, *t, {}, {p.requests.count, p.k.heads});
  return {.data = t->data,
          .dtype = t->dtype,
          .outer_stride = t->strides[0],
          .head_stride = t->strides[1]};
}

}  // namespace

Call validate(const Args& args) {
  const Checker check = checker_for(kAttendName, "q", args.q);
  Call call{.max_sms = args.max_sms, .backend = args.backend, .device = args.q.device};
  Params& p = call.params;
  check_operands(check, args, p);
  p.requests = check_requests(check, args, p);
  p.k_scales = check_scales(check, "k_scales", args.k_scales, p);
  p.v_scales = check_scales(check, "v_scales", args.v_scales, p);
  p.ending = check_ending(check, args.out, args.lse, args.sinks, args.lse_form);

  p.scale = args.scale.value_or(1 / std::sqrt(static_cast<float>(p.q.width + p.q_rotary.width)));
  check.positive("scale", p.scale);
  check.not_negative("softcap", p.softcap = args.softcap);
  check.finite("out_scale", p.out_scale = args.out_scale);
  check.range("max_sms", args.max_sms, 0, kNoBound);
  check.range("max_q_length", args.max_q_length, 0, kNoBound);
  const bool promised = args.q_offsets && args.max_q_length > 0;
  call.max_queries = promised ? std::min(args.max_q_length, p.q.rows) : p.q.rows;
  return call;
}

}  // namespace dropforge::attention
