// Sparse MLA for many heads, which is bound by the tensor cores.
//
//   warps 0 to 7   attend, as dense MLA's do (pair.cuh)
//   warps 8 to 11  fill two stages, and gather each unit's queries

#include "attention/cuda/pair.cuh"
#include "attention/sparse/cuda/launch.cuh"
#include "attention/sparse/cuda/results.cuh"
#include "attention/sparse/cuda/stages.cuh"

namespace dropforge::sparse::cuda {
namespace {

template <Width kWidth>
struct Config {
  static constexpr int kChunks = key_columns(kWidth) / 64;
  using Pair = attention::cuda::PairShared<kChunks>;
  using Twin = attention::cuda::Twin<bf16, kChunks>;
  using Part = cuda::Part<Pair::kRows, value_columns(kWidth)>;

  static constexpr bool kLatent = true;
  static constexpr int kBytes = 2;
  static constexpr int kKeys = Pair::kKeys;
  static constexpr uint32_t kDepth = Pair::kDepth;
  static constexpr int kFirstChunks = value_columns(kWidth) / 64;
  static constexpr int kSecondChunks = kChunks - kFirstChunks;
};

template <class C>
struct Shared : C::Pair {
  Label<C::kKeys> labels[C::kDepth];
};

template <class C>
__device__ __forceinline__ void fill(const Plan& plan, Shared<C>& shared, int warp, int lane) {
  using attention::cuda::gather_queries;
  const Params& p = plan.params;
  const Range rows{16 * warp, 16 * (warp + 1)};
  uint32_t units = 0;
  Filler<C, Shared<C>>(plan, shared, warp, lane).run([&] {
    const Unit unit = plan.unit(first_unit(plan) + units * plan.clusters);
    shared.q_released.wait_lap_before(units);
    gather_queries<C::kFirstChunks, 16>(shared.q, rows, p, p.q, unit.token, unit.kv_head,
                                        unit.first_row, lane);
    if constexpr (C::kSecondChunks > 0) {
      gather_queries<C::kSecondChunks, 16>(shared.q + C::kFirstChunks, rows, p, p.q_rotary,
                                           unit.token, unit.kv_head, unit.first_row, lane);
    }
    shared.q_loaded.arrive_after_gathers(units++);
  });
}

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Plan& plan, Shared<C>& shared, int thread)
      : plan_(plan), shared_(shared), twin_(shared, thread) {}

  __device__ __forceinline__ void lead(int unit) {
    Softmax softmax(plan_.params, twin_.lane());
    Sums sums;
    typename C::Twin::Scores scores = {};
    twin_.await_queries();
    for_each_stage([&](uint64_t keys) {
      twin_.lead(sums, scores, [&](auto& scores) { return softmax.absorb(scores, keys); });
    });
    twin_.release_queries();
    const Total totals[] = {softmax.total(0), softmax.total(1)};
    twin_.give_totals(totals);
    store(plan_.unit(unit), sums, totals, 0);
  }

  __device__ __forceinline__ void follow(int unit) {
    Sums sums;
    for_each_stage([&](uint64_t) { twin_.follow(sums); });
    Total totals[2];
    twin_.take_totals(totals);
    store(plan_.unit(unit), sums, totals, C::Twin::kColumns);
  }

 private:
  using Sums = typename C::Twin::Sums;

  static constexpr int kBarrier = 1;

  /// Calls step(keys) for those of a unit, also if they have no key: a branch around it makes ptxas
  /// move and spill the sums.
  template <class Step>
  __device__ __forceinline__ void for_each_stage(Step step) {
#pragma unroll 1
    for (bool closed = false; !closed;) {
      const auto label = shared_.labels[twin_.await_stage()];
      sm90::publish_tiles();
      closed = __any_sync(kAllLanes, label.closes);
      step(label.keys);
    }
  }

  __device__ __forceinline__ void store(const Unit& unit, const Sums& sums,
                                        const Total (&totals)[2], int first_column) const {
    const int row = twin_.row(), lane = twin_.lane();
    const bool leads = first_column == 0 && lane % 4 == 0;
    if (plan_.parts == 1) {
      const Row<bf16> rows[] = {row_of<bf16>(plan_.params, unit, row, totals[0], leads),
                                row_of<bf16>(plan_.params, unit, row + 8, totals[1], leads)};
      return sums.store(rows, first_column, lane);
    }
    sync_threads<2 * kWarpgroupSize>(kBarrier);  // The twin may still be reading the last stage.
    auto& part = C::Part::over(shared_.q, shared_.stages);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (leads) part.totals[row + 8 * half] = {totals[half].peak, totals[half].sum};
      auto* to = reinterpret_cast<float2*>(part.sums[row + 8 * half] + first_column) + lane % 4;
#pragma unroll
      for (int column = 0; column < C::Twin::kColumns; column += 8) {
        const float* pair = sums.spans[column / Sums::kSpan] + column % Sums::kSpan / 2 + 2 * half;
        to[column / 2] = {pair[0], pair[1]};
      }
    }
  }

  const Plan& plan_;
  Shared<C>& shared_;
  typename C::Twin twin_;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1) wide_kernel(const __grid_constant__ Plan plan) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane, kWarpgroupSize, kFillArrivals);
  __syncthreads();
  await_previous_kernel();

  if (warp >= kAttendingWarps) {
    sm90::give_up_registers<120>();
    fill(plan, shared, warp - kAttendingWarps, lane);
    if (plan.parts > 1) C::Part::stand_by();
    return;
  }
  Consumer<C> consumer(plan, shared, threadIdx.x % kWarpgroupSize);
  if (warp < kAttendingWarps / 2) {
    sm90::take_registers<208>();
    for (int i = first_unit(plan); i < plan.units; i += plan.clusters) consumer.lead(i);
  } else {
    sm90::take_registers<176>();
    for (int i = first_unit(plan); i < plan.units; i += plan.clusters) consumer.follow(i);
  }
  if (plan.parts > 1) C::Part::over(shared.q, shared.stages).template join<bf16>(plan, warp, lane);
}

template <Width kWidth>
void launch_instance(const Launch& to) {
  using C = Config<kWidth>;
  launch_hopper<wide_kernel<C>, Shared<C>>("sparse: the wide kernel", launch_shape(to.plan), to,
                                           to.plan);
}

}  // namespace

void launch_wide(const Launch& to) {
  to.plan.width == Width::kLatent ? launch_instance<Width::kLatent>(to)
                                  : launch_instance<Width::kLatentAndRotary>(to);
}

}  // namespace dropforge::sparse::cuda
