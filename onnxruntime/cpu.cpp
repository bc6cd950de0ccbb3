// The CPU provider. The work runs on the session's own threads, so intra_op_num_threads governs it
// and no second pool competes with ONNX Runtime's, whose idle threads spin. To that end a call is
// cut into shares, each a call of its own on one thread.
#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api.h"
#include "call.h"
#include "core/dtype.h"

namespace dropforge::ort {
namespace {

// State elements times tokens. Less work than this does not repay a call and a thread's waking.
constexpr std::int64_t kShareWork = 1 << 16;
// A whole head is the least work. Its halves go apart only if some cores would otherwise have none.
constexpr std::int64_t kShareRows = 128;
constexpr std::int64_t kShareHeads = 4;

template <class Body>
void parallel_for(OrtKernelContext* context, std::size_t count, Body body) {
  std::exception_ptr error;
  std::once_flag first;
  auto guarded = [&](std::size_t i) noexcept {
    try {
      body(i);
    } catch (...) {
      std::call_once(first, [&] { error = std::current_exception(); });
    }
  };
  const auto step = [](void* data, std::size_t i) { (*static_cast<decltype(guarded)*>(data))(i); };
  check(api->KernelContext_ParallelFor(context, step, count, 0, &guarded));
  if (error) std::rethrow_exception(error);
}

/// Keeps the kernels on the calling thread. OpenMP holds this setting for each thread apart.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(previous_); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int previous_ = omp_get_max_threads();
};

struct Range {
  std::int64_t first;
  std::int64_t count;
};

/// Some value rows of some heads of one sequence.
struct Share {
  std::int64_t sequence;
  Range tokens;
  Range heads;  ///< one value head, or all those of some key heads
  Range rows;
};

/// Offsets are refused where ONNX Runtime's own CPU kernel refuses them.
std::vector<Range> sequences_of(const Call& call) {
  const std::int64_t tokens = call.args.out.shape[0];
  const auto offset = [&](std::int64_t n) -> std::int64_t {
    if (!call.args.offsets) return n * (tokens / call.sequences);
    return static_cast<const std::int32_t*>(call.args.offsets->data)[n];
  };
  const auto fail = [&](std::int64_t n) {
    refuse("cu_seqlens", "offsets from 0 to " + std::to_string(tokens) + " that never decrease",
           std::to_string(offset(n)) + " at index " + std::to_string(n));
  };
  if (offset(0) != 0) fail(0);
  std::vector<Range> sequences;
  for (std::int64_t n = 1; n <= call.sequences; ++n) {
    if (offset(n) < offset(n - 1) || offset(n) > tokens) fail(n);
    sequences.push_back({offset(n - 1), offset(n) - offset(n - 1)});
  }
  if (offset(call.sequences) != tokens) fail(call.sequences);
  return sequences;
}

std::int64_t group_size(const gdn::Args& args) { return args.v->shape[1] / args.k->shape[1]; }

std::vector<Share> shares_of(const Call& call) {
  const gdn::Args& args = call.args;
  const std::int64_t heads = args.v->shape[1];
  const std::int64_t rows = args.v->shape[2];
  const std::int64_t group = group_size(args);
  static const int cores = omp_get_num_procs();
  const std::int64_t share_rows = call.sequences * heads < cores ? kShareRows / 2 : kShareRows;
  // Neighbouring heads run faster together, but each core should still get several turns.
  const std::int64_t abreast =
      std::min<std::int64_t>(call.sequences * heads / cores / 4, kShareHeads);
  std::vector<Share> shares;
  for (std::int64_t n = 0; const Range tokens : sequences_of(call)) {
    const std::int64_t head_work =
        std::max<std::int64_t>(tokens.count, 1) * rows * args.k->shape[2];
    // A journal's keys belong to a whole group, and must have one writer.
    const bool cut_heads = head_work >= 2 * kShareWork && !args.journal && abreast < group;
    const std::int64_t head_step =
        cut_heads ? 1
                  : group * std::max(abreast / group, 1 + (kShareWork - 1) / (group * head_work));
    const std::int64_t row_step = cut_heads ? share_rows : rows;
    for (std::int64_t head = 0; head < heads; head += head_step) {
      for (std::int64_t row = 0; row < rows; row += row_step) {
        shares.push_back({n,
                          tokens,
                          {head, std::min(head_step, heads - head)},
                          {row, std::min(row_step, rows - row)}});
      }
    }
    ++n;
  }
  return shares;
}

/// Narrows the leading axes of a view, one to each range.
void narrow(Tensor& t, std::initializer_list<Range> ranges) {
  for (int axis = 0; const Range range : ranges) {
    t.data = static_cast<std::byte*>(t.data) + range.first * t.strides[axis] * dtype_size(t.dtype);
    t.shape[axis++] = range.count;
  }
}

void narrow(std::optional<Tensor>& t, std::initializer_list<Range> ranges) {
  if (t) narrow(*t, ranges);
}

void run_share(gdn::Args args, const Share& share) {
  const auto& [n, tokens, heads, rows] = share;
  const Range sequence{n, 1};
  const std::int64_t group = group_size(args);
  const Range key_heads{heads.first / group, (heads.count + group - 1) / group};
  args.offsets.reset();
  narrow(args.q, {tokens, key_heads});
  narrow(args.k, {tokens, key_heads});
  narrow(args.v, {tokens, heads, rows});
  narrow(args.out, {tokens, heads, rows});
  narrow(args.g, {tokens, heads});
  narrow(args.beta, {tokens, heads});
  narrow(args.a_log, {heads});
  narrow(args.dt_bias, {heads});
  narrow(args.state, {sequence, heads, rows});
  narrow(args.final_state, {sequence, heads, rows});
  if (args.journal) {
    const Range entries{0, args.journal->u.shape[1]};
    narrow(args.journal->decay, {sequence, entries, heads});
    narrow(args.journal->k, {sequence, entries, key_heads});
    narrow(args.journal->u, {sequence, entries, heads});
    narrow(args.journal->counts, {sequence});
  }

  const OneThread one_thread;
  if (tokens.count == 1) return gdn::decode(args);
  gdn::prefill(args);
}

}  // namespace

void run_on_cpu(Call& call) {
  const std::vector<Share> shares = shares_of(call);
  std::ranges::fill(call.state_update, 0.0F);
  parallel_for(call.context, shares.size(),
               [&](std::size_t i) { run_share(call.args, shares[i]); });
}

}  // namespace dropforge::ort
