#include "gdn/webgpu/launch.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "gdn/webgpu/kernels.h"
#include "gdn/webgpu/plan.h"

namespace dropforge::gdn::wgsl {
namespace {

using webgpu::Binding;
using webgpu::Dispatch;
using webgpu::Words;

constexpr std::size_t kMaxDispatches = 1 << 16;
constexpr int kChainValues = 32;
constexpr int kHeadsPerSolve = 4;

/// As in tensors.wgsl.
struct alignas(16) View {
  std::array<std::uint32_t, 4> strides;
  std::uint32_t origin, dtype, present;
};

/// As in call.wgsl.
struct Uniforms {
  std::array<View, kRoles> views;
  Box box;
  int all_tokens, all_sequences, uniform_length, group_size, key_size, value_size;
  int source_slots, target_slots, null_slot, journal_capacity;
  float scale, l2_norm_eps;
  std::uint32_t l2_norm, decay_form, beta_form, additive;
  int span_count;
  std::uint32_t closes;
  int long_from;
  std::uint32_t carry_in, carry_out, records;
};
static_assert(sizeof(Uniforms) <= webgpu::kMaxUniformBytes);

int pieces(int size, int step) { return (size - 1) / step + 1; }

Uniforms uniforms_of(const Params& p, const Plan& plan) {
  const auto slots = [](const Pool& pool) { return std::min<std::int64_t>(pool.slots, INT_MAX); };
  return {.all_tokens = p.tokens,
          .all_sequences = p.sequences,
          .uniform_length = p.uniform_length,
          .group_size = p.value_heads / p.key_heads,
          .key_size = p.key_size,
          .value_size = p.value_size,
          .source_slots = static_cast<int>(slots(p.source)),
          .target_slots = static_cast<int>(slots(p.target)),
          .null_slot = static_cast<int>(std::clamp<std::int64_t>(p.null_slot, -1, INT_MAX)),
          .journal_capacity = p.journal.capacity,
          .scale = p.scale,
          .l2_norm_eps = p.l2_norm_eps,
          .l2_norm = p.l2_norm,
          .decay_form = static_cast<std::uint32_t>(p.decay_form),
          .beta_form = static_cast<std::uint32_t>(p.beta_form),
          .additive = p.update_rule == UpdateRule::kAdditive,
          .long_from = plan.chunked ? kLongTokens : INT_MAX,
          .records = static_cast<std::uint32_t>(2 * plan.carry)};
}

View view_of(const Operand& x, const Binding& binding) {
  const auto bytes_in = static_cast<std::int64_t>(x.address - binding.begin);  // or before
  View view{.origin = static_cast<std::uint32_t>(bytes_in / dtype_size(x.dtype)),
            .dtype = static_cast<std::uint32_t>(x.dtype),
            .present = 1};
  std::ranges::transform(x.dimensions, view.strides.begin(),
                         [](const Dimension& d) { return static_cast<std::uint32_t>(d.stride); });
  return view;
}

/// Lists a call's dispatches, so that it can still be refused before any of them has run.
class Script {
 public:
  Script(const Params& p, const Operands& operands, const Plan& plan, Words words,
         const webgpu::Limits& limits, const Checker& check)
      : p_(p), operands_(operands), plan_(plan), words_(words), limits_(limits), check_(check) {}

  std::vector<Dispatch> write() && {
    for_each_piece(kSequences, {0, p_.sequences}, [&] {
      const Range sequences = box_[kSequences];
      uniforms_.span_count = sequences.size() + (has_offsets() ? 2 : 0);
      add(kSpansKernel, Words::kUnaligned, "",
          {kOffsets, kSourceIndices, kTargetIndices, kHasInitialState, kJournalCounts}, {1, 1, 1});
      const int length = p_.uniform_length;
      const Range tokens = has_offsets() ? Range{0, p_.tokens}
                                         : Range{sequences.first * length, sequences.last * length};
      for_each_piece(kHeads, {0, p_.value_heads}, [&] {
        for_each_piece(kTokens, tokens, [&] { add_tokens(box_[kTokens].last == tokens.last); });
      });
    });
    return std::move(dispatches_);
  }

 private:
  [[nodiscard]] bool has_offsets() const { return p_.offsets.data != nullptr; }

  /// An empty range is one piece: empty sequences have states, and an empty batch may have gaps.
  template <typename Visit>
  void for_each_piece(Axis axis, Range range, Visit visit) {
    int first = range.first;
    do {
      box_[axis] = {first, first + std::min(plan_.steps[axis], range.last - first)};
      first = box_[axis].last;
      visit();
    } while (first < range.last);
  }

  void add_tokens(bool closes) {
    uniforms_.closes = closes;
    uniforms_.carry_in = uniforms_.carry_out;
    uniforms_.carry_out = plan_.carry - uniforms_.carry_in;
    if (plan_.chunked) add_solve();
    // Where all parts are whole sequences of one length, and none is padding, the chain has them.
    const bool all_long =
        plan_.chunked && plan_.carry == 0 && !has_offsets() && p_.source.indices.data == nullptr;
    for_each_piece(kSources, {0, sizes_[kSources]}, [&] {
      for_each_piece(kTargets, {0, sizes_[kTargets]}, [&] {
        if (!all_long) add_recurrent();
        if (!plan_.chunked) return;
        add(kChainKernel, words_, "", {kQ, kK, kV, kOut, kSource, kTarget, kWorkspace},
            {pieces(p_.value_size, kChainValues), box_[kHeads].size(), uniforms_.span_count});
      });
    });
  }

  void add_solve() {
    const int size = uniforms_.group_size;
    const auto group_of = [&](int head) {
      return head / size * pieces(size, kHeadsPerSolve) + head % size / kHeadsPerSolve;
    };
    add(kSolveKernel, words_, "", {kQ, kK, kG, kBeta, kALog, kDtBias, kWorkspace},
        {box_[kTokens].size() / kChunk + uniforms_.span_count,
         group_of(box_[kHeads].last - 1) - group_of(box_[kHeads].first) + 1, 1});
  }

  void add_recurrent() {
    constexpr int kStatePerWorkgroup = 4096;
    const int keys = p_.key_size <= 128 ? 128 : kMaxHeadSize;
    const bool journal = p_.journal.capacity > 0;
    const auto text = [](bool flag) { return flag ? "true" : "false"; };
    static constexpr std::array kAll{
        kQ,      kK,      kV,         kOut,          kG,        kBeta,    kALog, kDtBias,
        kSource, kTarget, kWorkspace, kJournalDecay, kJournalK, kJournalU};
    const std::vector roles(kAll.begin(), kAll.end() - (journal ? 0 : 3));
    add(kRecurrentKernel, words_,
        "const kKeys = " + std::to_string(keys) + "; const kPerKey = " + text(p_.g.per_key) +
            "; const kJournal = " + text(journal) + ";\n",
        roles,
        {pieces(p_.value_size, kStatePerWorkgroup / keys), box_[kHeads].size(),
         uniforms_.span_count});
  }

  void add(const webgpu::Kernel& kernel, Words words, std::string constants,
           const std::vector<Role>& roles, std::array<int, 3> workgroups) {
    if (dispatches_.size() == kMaxDispatches) {
      check_.fail("the call", "one that " + std::to_string(kMaxDispatches) + " dispatches can bind",
                  "more, at " + std::to_string(limits_.binding_bytes) + " bytes a binding");
    }
    std::vector<webgpu::Window> windows(roles.size());
    std::ranges::transform(roles, windows.begin(),
                           [&](Role role) { return window_of(operands_, role, box_); });
    Dispatch& dispatch = dispatches_.emplace_back(
        Dispatch{&kernel, words, std::move(constants), webgpu::bind(windows, words, limits_)});
    std::ranges::copy(workgroups, dispatch.workgroups.begin());
    if (dispatch.bindings.size() > limits_.storage_buffers) {
      check_.fail("the call",
                  "tensors in at most " + std::to_string(limits_.storage_buffers) +
                      " bindings, the device's maxStorageBuffersPerShaderStage",
                  std::to_string(dispatch.bindings.size()));
    }

    Uniforms uniforms = uniforms_;
    uniforms.box = box_;
    for (const Axis axis : {kSources, kTargets}) {
      if (box_[axis].last == sizes_[axis])
        uniforms.box[axis].last = INT_MAX;  // Size 1 is any slot.
    }
    for (const Binding& binding : dispatch.bindings) {
      for (const Role role : roles) {
        if (binding.begin == 0 || (binding.roles >> role & 1) == 0) continue;
        uniforms.views[role] = view_of(operands_[role], binding);
      }
    }
    std::memcpy(dispatch.uniforms.data(), &uniforms, sizeof uniforms);
  }

  const Params& p_;
  const Operands& operands_;
  const Plan& plan_;
  const Words words_;
  const webgpu::Limits& limits_;
  const Checker& check_;
  const Sizes sizes_ = sizes_of(p_, operands_);

  Box box_{};
  Uniforms uniforms_ = uniforms_of(p_, plan_);
  std::vector<Dispatch> dispatches_;
};

/// Refuses a tensor that leaves its buffer. Returns whether each can be bound in pairs of words.
bool check_buffers(const Operands& operands, const webgpu::Context& context, Device device,
                   const Checker& check) {
  bool pairs_fit = true;
  for (const Operand& x : operands) {
    if (x.address == 0) continue;
    const std::uint64_t room = context.bytes_from(x.address);
    if (room < x.bytes()) {
      check.fail(x.name, std::to_string(x.bytes()) + " bytes in a buffer of " + describe(device),
                 room == 0 ? "an address in none" : std::to_string(room));
    }
    const bool is_float = is_floating(x.dtype);  // Indices are read word by word.
    pairs_fit &= !is_float || webgpu::round_up(x.address + x.bytes(), 8) <= x.address + room;
  }
  return pairs_fit;
}

void refuse_unsupported(const Params& p, const Checker& check) {
  if (p.decay_form == DecayForm::kBounded) {
    check.fail("decay_form", "log, linear or raw on WebGPU", "bounded");
  }
  if (has_checkpoints(p)) check.fail("checkpoints", "none on WebGPU", "some");
  const JournalView& journal = p.journal;
  if (journal.rows.data != nullptr) check.fail("journal.rows", "none on WebGPU", "a tensor");
  if (journal.log_decay) check.fail("journal.log_decay", "false on WebGPU", "true");
  if (journal.capacity > 0 && journal.group != p.value_heads / p.key_heads) {
    check.fail("journal.k", "k's heads on WebGPU", "v's");
  }
  if (p.batch_invariant) check.fail("batch_invariant", "false on WebGPU", "true");
}

}  // namespace

std::size_t workspace_bytes(const Params& p, const Checker& check) {
  refuse_unsupported(p, check);
  const auto context = webgpu::context_of(p.device);
  return make_plan(p, operands_of(p), context->facts().limits, check).workspace_bytes();
}

void run(const Params& p, Workspace workspace, const Checker& check) {
  refuse_unsupported(p, check);
  const auto context = webgpu::context_of(p.device);
  const webgpu::Limits& limits = context->facts().limits;
  Operands operands = operands_of(p);
  const Plan plan = make_plan(p, operands, limits, check);
  check.workspace(workspace, plan.workspace_bytes());
  if (plan.used_bytes() != 0) {
    Operand& x = operands[kWorkspace];
    x.address = webgpu::round_up(webgpu::address_of(workspace.data), webgpu::kBindingAlignment);
    x.dimensions[0] = {static_cast<std::int64_t>(plan.used_bytes() / sizeof(float)), 1};
  }
  const bool aligned =
      check_buffers(operands, *context, p.device, check) && has_aligned_quads(p, operands);
  const Words words = aligned ? Words::kAligned : Words::kUnaligned;
  context->run(Script(p, operands, plan, words, limits, check).write());
}

}  // namespace dropforge::gdn::wgsl
