// A chain warpgroup: the serial part of the recurrence, for 64 value rows.
//
// Everything is transposed, with value rows down and tokens or keys across. Each product then
// takes its left operand from the registers in which the one before left it:
//
//   R = V^T + (S K^T) recall          U = R + R ((I + M)^-1 - I)^T
//   O = (S Q^T) read + U P^T          S = S decay + (U write) K
#pragma once

#include "gdn/cuda/chunked/pipeline.cuh"
#include "gdn/cuda/chunked/state.cuh"

namespace dropforge::gdn::cuda::chain {

template <class Element>
class Recurrence {
 public:
  __device__ Recurrence(const Arguments& args, Shared& shared, int group, int warp, int lane)
      : args_(args), shared_(shared), group_(group), warp_(warp), lane_(lane) {}

  /// A task that solves its own chunks goes a pair at a time, and its start's steps come after the
  /// first pair's. In a half the second warpgroup is idle: it has no rows, but still solves.
  __device__ void run(const Task& task, uint32_t step, State& state) const {
    const bool idle = group_ >= task.tiles(), solves = task.solves();
    const bool output = task.has_output();
    const int chunks = task.chunks, tokens = task.end - task.begin;
    const int tile = task.is_half() ? 1 : group_;
    int chunk = 0;
    do {
      if (solves) solve_pair(tokens - chunk * kChunk, step);
      uint32_t passed = 0;
      if (chunk == 0) {
        start(task, idle, step + task.lead(), state);
        (solves ? passed : step) += task.start_steps();
      }
      const int count = solves ? min(2, chunks - chunk) : chunks;
      const uint32_t end = step + count;
      if (idle) {
        for (; step != end; ++step) skip(step);
      } else if (output) {
        for (; step != end; ++step) advance<true>(step, tile, state);
      } else {
        for (; step != end; ++step) advance<false>(step, tile, state);
      }
      chunk += count;
      step += passed;
    } while (chunk < chunks);

    if (task.target != kNoSlot) {
      take(step, [&](Stage& stage) {
        if (!idle) write_state(args_.pool_of(task), stage.tiles(), place(task), state);
      });
    } else if (task.lane != kNoLane && !idle) {
      write_summary<Element>(task, summary_of(args_, task.lane, task.head), place(task), state);
    }
  }

 private:
  __device__ void start(const Task& task, bool idle, uint32_t step, State& state) const {
    if (idle) {
      for (int i = 0; i < task.start_steps(); ++i) skip(step + i);
    } else if (task.source != kNoSlot) {
      take(step,
           [&](Stage& stage) { read_state(args_.p.source, stage.tiles(), place(task), state); });
    } else if (task.first_lane != kNoLane) {
      read_carry(summary_of(args_, task.first_lane, task.head), place(task), state);
      if (task.folds > 0) fold(task, step, state);
    } else if (!task.continues) {
      set_state(task.kind == JobKind::kTransition ? 1.0F : 0.0F, place(task), state);
    }
  }

  __device__ StatePlace place(const Task& task) const {
    return {uint32_t(task.first_tile() + group_), uint32_t(warp_ * kWarpSize + lane_)};
  }

  template <class Use>
  __device__ void take(uint32_t step, Use use) const {
    shared_.loaded.wait(step);
    use(shared_.stage(step));
    // An arrival can pass loads whose values are not yet used, and TMA would overwrite those.
    sm90::publish_tiles();
    shared_.done.arrive(step);
  }

  __device__ void skip(uint32_t step) const {
    take(step, [](Stage&) {});
  }

  /// Each warpgroup solves one of the next two chunks. A solver warpgroup beside the chain would
  /// overlap little: while wgmma runs, other instructions get only one cycle in four.
  __device__ void solve_pair(int tokens_left, uint32_t step) const {
    constexpr int kPairBarrier = 1;
    const int count = min(tokens_left - group_ * kChunk, kChunk);
    if (count > 0) {
      Stage& stage = shared_.stage(step + group_);
      const chunked::Solver<Element, 1> solver(args_.p, shared_.solvers[group_],
                                               kPairBarrier + 1 + group_, warp_, lane_);
      shared_.loaded.wait(step + group_);
      solver.run(stage.q, stage.k, count, 1, &stage.gates, &stage.record, [] {});
      sm90::publish_tiles();
    }
    sync_threads<kChainWarps * kWarpSize>(kPairBarrier);
  }

  /// A thread's factors for the four columns that it has of a block of 16 tokens.
  struct Columns : Vector<float, 4> {
    /// The factor of accumulator `i`.
    __device__ float operator()(int i) const { return at[i % 8 / 4 * 2 + i % 2]; }
  };

  __device__ Columns columns(const float* factors, int block) const {
    return reinterpret_cast<const Columns*>(factors)[4 * block + lane_ % 4];
  }

  /// Starts d += a triangle^T.
  static __device__ void add_product(float (&d)[32], uint32_t (&a)[16], const Triangle& triangle) {
    const auto slice = [&](int i) {
      return sm90::describe_matrices<4>(&triangle, i * sizeof(triangle.slices[0]));
    };
    sm90::wgmma_begin(a, d);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      sm90::wgmma_nt_half<Element, 1>(d, a + 4 * i, slice(2 + i));
      if (i < 2) sm90::wgmma_nt_half<Element, 0>(d, a + 4 * i, slice(i));
    }
    sm90::wgmma_commit();
  }

  /// One chunk, whose output goes to v[tile]. Loads and waits stand where a product is running.
  template <bool kOutput>
  __device__ void advance(uint32_t step, int tile, State& state) const {
    const Stage& stage = shared_.stage(step);
    const Record& record = stage.record;
    const Operand q(stage.q), k(stage.k);
    const uint32_t values = stage.v[group_].transposed_block(0, 16 * warp_, lane_);
    constexpr int kBlockBytes = 16 * Tile::kRowBytes;
    float u[32], out[32];

    uint32_t rounded_state[32];
    sm90::to_operand<Element>(state, rounded_state);
    shared_.loaded.wait(step);
    const float decay = record.decay;
    sm90::wgmma_begin(rounded_state);
    sm90::wgmma_nt<Element, kKeySteps>(u, rounded_state, k);
    sm90::wgmma_commit();
    shared_.values_loaded.wait(step);
    uint32_t v[16];
    Columns recall[kBlocks], read[kBlocks], write[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      sm90::load_transposed_block(v + 4 * b, values + b * kBlockBytes);
      recall[b] = columns(record.recall, b);
    }
    if constexpr (kOutput) {
      sm90::wgmma_begin();
      sm90::wgmma_nt<Element, kKeySteps>(out, rounded_state, q);
      sm90::wgmma_commit();
    }
    for (float& x : state) x *= decay;

    sm90::wgmma_wait<kOutput ? 1 : 0>(u);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float2 pair = unpack<Element>(v[i / 2]);
      u[i] = u[i] * recall[i / 8](i) + (i % 2 == 0 ? pair.x : pair.y);
    }
    uint32_t residual[16];
    sm90::to_operand<Element>(u, residual);
    if constexpr (kOutput) {
      for (int b = 0; b < kBlocks; ++b) read[b] = columns(record.read, b);
    }
    add_product(u, residual, record.inverse);
    if constexpr (kOutput) sm90::wgmma_wait<1>(out);
    for (int b = 0; b < kBlocks; ++b) write[b] = columns(record.write, b);
    if constexpr (kOutput) {
#pragma unroll
      for (int i = 0; i < 32; ++i) out[i] *= read[i / 8](i);
    }

    sm90::wgmma_wait<0>(u);
    uint32_t plain[16], written[16];
    if constexpr (kOutput) {
      sm90::to_operand<Element>(u, plain);
      add_product(out, plain, record.scores);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) u[i] *= write[i / 8](i);
    sm90::to_operand<Element>(u, written);
    sm90::wgmma_begin(written, state);
#pragma unroll
    for (int i = 0; i < 4; ++i) sm90::wgmma_nn<Element>(state, written + 4 * i, k.rows(i));
    sm90::wgmma_commit();

    if constexpr (kOutput) {
      if (tile != group_) shared_.stored.wait(step - Shared::kStages);
      const uint32_t results = values + (tile - group_) * sizeof(Tile);
      sm90::wgmma_wait<1>(out);
      uint32_t rounded_out[16];
      sm90::to_operand<Element>(out, rounded_out);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b)
        sm90::store_transposed_block(results + b * kBlockBytes, rounded_out + 4 * b);
    }
    sm90::wgmma_wait<0>(state);
    shared_.done.arrive(step);
  }

  /// Carries the state across the segments before the task's own: S = S A + E.
  __device__ void fold(const Task& task, uint32_t step, State& state) const {
    State carry;
    float2 diagonal[16];
    const auto fetch = [&](int fold) {
      Summary& summary = summary_of(args_, task.first_lane + fold, task.head);
      read_carry(summary, place(task), carry);
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        diagonal[j] =
            __ldcg(reinterpret_cast<const float2*>(summary.diagonal + place(task).key(4 * j)));
      }
    };
    fetch(1);
    for (int fold = 1; fold <= task.folds; ++fold, ++step) {
      uint32_t rounded_state[32];
      sm90::to_operand<Element>(state, rounded_state);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        state[i] = state[i] * (i % 2 == 0 ? diagonal[i / 4].x : diagonal[i / 4].y) + carry[i];
      }
      if (fold < task.folds) fetch(fold + 1);

      take(step, [&](Stage& transition) {
        constexpr int kSliceBytes = 16 * kTunedHeadSize * 2;
        sm90::wgmma_begin(rounded_state, state);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          sm90::wgmma_nn<Element>(state, rounded_state + 4 * i,
                                  sm90::describe_matrices<16>(&transition, i * kSliceBytes));
        }
        sm90::wgmma_commit();
        sm90::wgmma_wait<0>(state);
      });
    }
  }

  const Arguments& args_;
  Shared& shared_;
  int group_;
  int warp_;
  int lane_;
};

}  // namespace dropforge::gdn::cuda::chain
