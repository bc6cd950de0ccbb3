#include "gdn/saves.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <string>

#include "gdn/args.h"
#include "gdn/views.h"

namespace dropforge::gdn {
namespace {

Entries entries(const Checker& check, const Params& p, const char* name, const Tensor& t,
                std::initializer_list<std::int64_t> entry) {
  check.floats(name, t);
  check.dtype(name, t, DType::kFloat32);
  check.shape(name, t, std::array<std::int64_t, 2>{p.journal.row_count, p.journal.capacity}, entry);
  if (entry.size() == 2) check_last_axis(check, name, t);
  check.writable(name, t);
  return {static_cast<float*>(t.data), stride_or(t, 0, 0), stride_or(t, 1, 0), stride_or(t, 2, 0)};
}

void read_draft_slots(const Checker& check, const Args& args, const Drafts& drafts, Params& p) {
  if (!drafts.slots) check.fail("drafts.accepted", "none without drafts.slots", "a tensor");
  if (!args.state) check.fail("drafts.slots", "none without a state", "a tensor");
  if (drafts.states || drafts.parents) {
    check.fail(drafts.states ? "drafts.states" : "drafts.parents", "none with drafts.slots",
               "a tensor");
  }
  p.drafts.slots = read_table(check, "drafts.slots", *drafts.slots, p.sequences);
  p.drafts.pool = p.source;
  check.writable("state", *args.state);
  if (!drafts.accepted) return;
  if (args.state_indices || args.has_initial_state) {
    check.fail(args.state_indices ? "state_indices" : "has_initial_state",
               "none with drafts.accepted", "a tensor");
  }
  p.drafts.accepted = check.indices("drafts.accepted", *drafts.accepted, p.sequences);
}

void read_draft_states(const Checker& check, const Drafts& drafts, Params& p) {
  constexpr const char* kName = "drafts.states";
  if (!drafts.states) check.fail("drafts.rows", "none without drafts.states", "a tensor");
  const Tensor& t = *drafts.states;
  check.floats(kName, t);
  if (t.rank != 5 || t.shape[1] > kMaxCount) {
    check.fail(kName, "shape [rows, C, HV, V, K]", describe(shape_of(t)));
  }
  check.shape(kName, t, shape_of(t).first(2), {p.value_heads, p.value_size, p.key_size});
  check.writable(kName, t);
  DraftsView& view = p.drafts;
  view.row_count = t.shape[0];
  if (drafts.rows) {
    view.rows = check.indices("drafts.rows", *drafts.rows, p.sequences);
  } else if (view.row_count < p.sequences) {
    check.fail(
        kName,
        "a row for each of " + std::to_string(p.sequences) + " sequences, or else drafts.rows",
        std::to_string(view.row_count));
  }
  if (is_empty(t)) return;
  if (t.data == p.source.data) check.fail(kName, "memory of its own", "that of state");

  Tensor row = t;
  std::shift_left(row.shape.begin(), row.shape.end(), 1);
  std::shift_left(row.strides.begin(), row.strides.end(), 1);
  row.rank = 4;
  view.pool = read_pool(check, p, kName, row);
  const std::int64_t token_stride = view.pool.slot_stride;
  const std::int64_t row_stride = stride_or(t, 0, token_stride);
  view.pool.slot_stride = std::gcd(row_stride, token_stride);
  view.row_step = row_stride / view.pool.slot_stride;
  view.token_step = token_stride / view.pool.slot_stride;
  view.row_tokens = static_cast<int>(t.shape[1]);
}

}  // namespace

Table read_table(const Checker& check, const char* name, const Tensor& t, int sequences) {
  if (t.rank != 2) check.fail(name, "shape [N, C]", std::to_string(t.rank) + " axes");
  if (t.shape[1] < 0 || t.shape[1] > kMaxCount) {
    check.fail(name, "0 to 2^31 - 1 columns", std::to_string(t.shape[1]));
  }
  check.shape(name, t, {}, {sequences, t.shape[1]});
  const auto stride_along = [&](int axis) {
    Tensor line{.data = t.data, .dtype = t.dtype, .device = t.device, .rank = 1};
    line.shape[0] = is_empty(t) ? 0 : t.shape[axis];
    line.strides[0] = t.strides[axis];
    return check.indices(name, line, line.shape[0]).stride;
  };
  return {{t.data, 1, t.dtype}, stride_along(0), stride_along(1), static_cast<int>(t.shape[1])};
}

void read_journal(const Checker& check, const Journal& journal, Params& p) {
  check.floats("journal.decay", journal.decay);
  if (journal.decay.rank != (p.g.per_key ? 4 : 3) || journal.decay.shape[1] > kMaxCount) {
    check.fail("journal.decay", p.g.per_key ? "shape [N, C, HV, K]" : "shape [N, C, HV]",
               describe(shape_of(journal.decay)));
  }
  JournalView& view = p.journal;
  view.capacity = static_cast<int>(journal.decay.shape[1]);
  view.row_count = journal.rows ? journal.decay.shape[0] : p.sequences;
  view.log_decay = journal.log_decay;
  const bool repeats_keys = journal.k.rank == 4 && journal.k.shape[2] == p.value_heads;
  const int key_heads = repeats_keys ? p.value_heads : p.key_heads;
  view.group = p.value_heads / key_heads;
  view.decay = p.g.per_key
                   ? entries(check, p, "journal.decay", journal.decay, {p.value_heads, p.key_size})
                   : entries(check, p, "journal.decay", journal.decay, {p.value_heads});
  view.k = entries(check, p, "journal.k", journal.k, {key_heads, p.key_size});
  view.u = entries(check, p, "journal.u", journal.u, {p.value_heads, p.value_size});
  if (journal.counts) {
    view.counts = check.indices("journal.counts", *journal.counts, p.sequences);
  }
  if (journal.rows) view.rows = check.indices("journal.rows", *journal.rows, p.sequences);
}

void read_checkpoints(const Checker& check, const Args& args, Params& p) {
  if (!args.checkpoints) return;
  const Checkpoints& checkpoints = *args.checkpoints;
  CheckpointsView& view = p.checkpoints;
  view.positions = read_table(check, "checkpoints.positions", checkpoints.positions, p.sequences);
  view.slots = read_table(check, "checkpoints.slots", checkpoints.slots, p.sequences);
  check.shape("checkpoints.slots", checkpoints.slots, shape_of(checkpoints.positions), {});
  if (!checkpoints.pool && !args.state) {
    check.fail("checkpoints.pool", "a tensor, as there is no state", "none");
  }
  const char* name = checkpoints.pool ? "checkpoints.pool" : "state";
  const Tensor& t = checkpoints.pool ? *checkpoints.pool : *args.state;
  view.pool = read_pool(check, p, name, t);
  check.writable(name, t);
  check_aliased(check, p, name, t, view.pool);
}

void read_drafts(const Checker& check, const Args& args, const Drafts& drafts, Params& p) {
  if (drafts.slots || drafts.accepted) read_draft_slots(check, args, drafts, p);
  if (drafts.states || drafts.rows) read_draft_states(check, drafts, p);
  if (drafts.parents) read_parents(check, "drafts.parents", *drafts.parents, p);
}

void read_parents(const Checker& check, const char* name, const Tensor& parents, Params& p) {
  p.drafts.parents = read_table(check, name, parents, p.sequences);
  if (parents.shape[1] <= kMaxTreeTokens) return;
  check.fail(name, "trees of at most " + std::to_string(kMaxTreeTokens) + " tokens",
             "shape " + describe(shape_of(parents)));
}

}  // namespace dropforge::gdn
