#include "attention/sparse/indexer/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "attention/plan.h"

namespace dropforge::sparse::indexer {
namespace {

constexpr int kSwizzleRows = 8;

/// A page has the codes of all its keys, and then a float for each.
void take_apart(Scoring& p) {
  Heads& k = p.k.heads;
  p.k_scales = {.data = p.k.token({}).scales,
                .rows = k.outer,
                .heads = k.rows,
                .row_stride = k.outer_stride / 4,
                .head_stride = 1};
  k.row_stride = k.width = kHeadSize;
  p.k.format = {};
}

bool suits_products(const Scoring& p) {
  const Heads& k = p.k.heads;
  const bool fp8 = k.dtype == DType::kFloat8E4M3;
  // A packed cache is read at any alignment that it may have, but brings the only scales.
  const bool readable = p.k.format.bytes == 0 ? k.is_in_pieces() : p.k_scales.data == nullptr;
  return p.q.dtype == k.dtype && k.dtype != DType::kFloat32 && p.q.is_in_pieces() && readable &&
         p.q.width > 0 && p.q.width <= kHeadSize && p.q.heads > 0 &&
         p.q.heads <= (fp8 ? kWidePanel : kNarrowPanel) && p.keys > 0 && p.k.slots() > 0 &&
         (!fp8 || p.lse.data == nullptr) && (p.columns == 1 || p.out.head_stride == 1);
}

int choose_box(const Scoring& p) {
  const Heads& k = p.k.heads;
  if (!k.is_in_pieces() || !attention::suits_tma(k)) return 0;
  const bool one_run = p.pages.page_size == 0 && k.outer == 1;
  const int box = one_run ? kTileKeys : std::gcd(k.rows, kTileKeys);
  return box % kSwizzleRows == 0 ? box : 0;
}

void shape_panels(Plan& plan) {
  const Scoring& p = plan.p;
  const int bytes = dtype_size(p.q.dtype);
  const bool even = p.pages.page_size != 0 && p.pages.requests.values.data == nullptr;
  const int request_rows = even ? p.pages.rows_each : p.q.rows;  // at most
  plan.head_bits = std::bit_width<unsigned>(std::max(p.q.heads, least_heads(bytes)) - 1);
  const bool wide = bytes == 1 && request_rows > kNarrowPanel >> plan.head_bits;
  plan.panel_columns = wide ? kWidePanel : kNarrowPanel;
  plan.row_bits = std::countr_zero<unsigned>(plan.panel_columns) - plan.head_bits;
  const int most_rows = kMostPanels << plan.row_bits;
  plan.reads_once = request_rows <= most_rows;
  plan.band_rows = plan.reads_once ? request_rows : most_rows;
  plan.by_band_rows = Divisor(plan.band_rows);
}

/// As few crews as can look at all rows and leave no SM over.
void form_crews(int sms, Plan& plan) {
  const Scoring& p = plan.p;
  const int bands = (p.first_row + p.rows - 1) / plan.band_rows - p.first_row / plan.band_rows + 1;
  plan.crews = ceil_div(bands, kCrewRows / plan.band_rows);
  while (sms % plan.crews != 0 && plan.crews % sms != 0) ++plan.crews;
  const std::int64_t tiles = std::int64_t{p.rows} * ceil_div(p.columns, kTileKeys);
  plan.members = static_cast<int>(std::clamp<std::int64_t>(sms / plan.crews, 1, tiles));
  plan.by_members = Divisor(plan.members);
}

}  // namespace

std::optional<Plan> make_plan(const Scoring& p, const DeviceFacts* card) {
  const bool hopper = card != nullptr && card->compute_capability == 90;
  if (!hopper || p.rows == 0 || p.columns == 0 || !suits_products(p)) return std::nullopt;
  Plan plan{.p = p};
  if (p.k.format.bytes != 0) take_apart(plan.p);
  plan.box = choose_box(plan.p);
  plan.keys_in_pieces = plan.p.k.heads.is_in_pieces();
  shape_panels(plan);
  form_crews(card->multiprocessors, plan);
  return plan;
}

}  // namespace dropforge::sparse::indexer
