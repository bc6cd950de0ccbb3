// A test case made real: its tensors on a target, the call, and the judgement of what came back.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gdn/reference.h"
#include "gdn/spec.h"
#include "support/array.h"
#include "support/device.h"

namespace dropforge::test {

/// Relative L2 errors, or bounds on them.
struct Errors {
  double out = 0;
  double state = 0;
};

/// A sequence that is not padding. Slots are -1 where there are none.
struct LiveSequence {
  int number;
  int begin;
  int end;
  std::int64_t source;
  std::int64_t target;
};

/// A state that a call saves on its way.
struct SavedState {
  std::vector<int> tokens;  ///< of the batch, that lead to it
  std::int64_t slot;
};

/// Whatever a call must not use holds NaN: gaps, padding rows, unread slots, out, the workspace.
class Problem {
 public:
  Problem(Target where, Spec what);

  /// Draws new inputs, to suit the offsets and indices as they now are.
  void fill(std::uint64_t seed);
  void upload();
  [[nodiscard]] gdn::Args args() const;
  [[nodiscard]] gdn::Drafts drafts() const;
  /// For the journal of a call that has left `state` alone.
  [[nodiscard]] gdn::CommitArgs commit_args(const Array& accepted) const;
  /// Calls the operator that the spec names.
  void launch(const gdn::Args& call_args, Stream stream = nullptr);

  /// Compares outputs and final states with the reference, and every other byte with what it was.
  /// The results then become the host's copy.
  testing::AssertionResult verify(Errors bound);
  testing::AssertionResult verify() { return verify(bounds()); }
  /// Uploads, launches and verifies.
  testing::AssertionResult passes();
  /// After such a call has passed, commits these tokens and judges the pools likewise.
  testing::AssertionResult commits(const Integers& accepted);
  /// Whether every byte on the device is as the host's copy has it.
  testing::AssertionResult unchanged();

  [[nodiscard]] bool is_chunked() const;
  [[nodiscard]] Errors bounds() const;
  [[nodiscard]] Errors worst() const { return worst_; }  ///< in the last verify
  /// Read from the offsets and indices by the header's rules, apart from the library's own code.
  [[nodiscard]] std::vector<LiveSequence> live_sequences() const;
  [[nodiscard]] gdn::ReferenceHead reference(const LiveSequence& sequence, int head) const;
  [[nodiscard]] std::vector<SavedState> saved_states(const LiveSequence& sequence) const;
  [[nodiscard]] Array vector_of(const Integers& values, DType dtype) const;

  const Target target;
  const Spec spec;
  const int tokens;
  const int sequences;
  /// A sequence that verify leaves out, because the test gave it NaN.
  int spoiled = -1;

  Array q, k, v, qkv, out;
  Array g, beta, a_log, dt_bias;
  Array state, final_state;
  Array offsets, state_indices, has_initial_state, final_state_indices;
  Array journal_decay, journal_k, journal_u, journal_counts, journal_rows;
  Array checkpoint_positions, checkpoint_slots, checkpoint_pool;
  Array draft_slots, draft_accepted, draft_rows, draft_parents;
  Array draft_states;  ///< as a pool, with one slot of gap after each row

 private:
  void place_rows();
  void place_gates();
  void place_indices();
  void place_journal();
  void place_saves();
  void fill_token(std::uint64_t seed, int token) const;
  void reserve_workspace(const gdn::Args& call_args);

  [[nodiscard]] const Array& written_pool() const { return final_state ? final_state : state; }
  [[nodiscard]] const Array& saved_pool() const {
    return checkpoint_pool ? checkpoint_pool : draft_states ? draft_states : state;
  }
  [[nodiscard]] gdn::Params host_params() const;
  /// The tokens of the batch that lead to a sequence's token `last`, or none for -1.
  [[nodiscard]] std::vector<int> path_to(const LiveSequence& sequence, int last) const;
  /// How many tokens the journal may hold for sequence `n`, and in which row.
  [[nodiscard]] std::pair<int, std::int64_t> journal_place(int n) const;
  [[nodiscard]] std::vector<std::pair<const char*, Memory*>> memories() const;
  [[nodiscard]] std::string first_inaccuracy(const std::vector<LiveSequence>& live, Errors bound);
  [[nodiscard]] std::string accept_results(const std::vector<LiveSequence>& live) const;
  [[nodiscard]] std::string accept_journal(const std::vector<LiveSequence>& live) const;
  [[nodiscard]] std::string first_stray_write() const;
  [[nodiscard]] testing::AssertionResult report(const std::string& fault) const;

  std::unique_ptr<Memory> workspace_;
  Errors worst_;
};

class GdnTest : public TargetTest {
 protected:
  static testing::AssertionResult passes(const Spec& spec) {
    return Problem(GetParam(), spec).passes();
  }
};

/// For the features that WebGPU refuses.
#define DROPFORGE_ON_CPU_AND_CUDA(suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                \
                           testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

}  // namespace dropforge::test
