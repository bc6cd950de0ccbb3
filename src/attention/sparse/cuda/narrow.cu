// Sparse attention for a few heads to a key head, which is bound by fetching the keys.
//
//   warps 0 to 7   attend, as dense decode's do (teams.cuh)
//   warps 8 to 11  fill a ring of stages, and run ahead from one unit into the next

#include "attention/cuda/teams.cuh"
#include "attention/sparse/cuda/launch.cuh"
#include "attention/sparse/cuda/results.cuh"
#include "attention/sparse/cuda/stages.cuh"

namespace dropforge::sparse::cuda {
namespace {

template <class C>
struct Shared : attention::cuda::TeamShared<C> {
  Label<C::kKeys> labels[C::kDepth];
};

template <class C>
using PartOf = Part<attention::decode_tile(C::kValueColumns, C::kBytes).rows, C::kValueColumns>;

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Plan& plan, Shared<C>& shared, int warp, int lane)
      : plan_(plan), shared_(shared), mate_(shared, warp, lane, plan.rows / 16), lane_(lane) {}

  __device__ __forceinline__ void run(const Unit& unit) {
    const Params& p = plan_.params;
    typename C::Products products(p, unit.token, unit.kv_head, mate_.row(unit.first_row),
                                  mate_.member(), lane_);
    Softmax softmax(p, lane_);
    int key = mate_.first_key();
#pragma unroll 1
    for (bool closed = false; !closed; ++turn_, key -= C::kKeys) {
      auto& stage = shared_.stages[turn_ % C::kDepth];
      shared_.loaded.wait(turn_);
      const auto label = shared_.labels[turn_ % C::kDepth];
#pragma unroll 1
      for (; key < C::kKeys; key += mate_.peers() * kSlice) {
        const uint32_t keys = label.keys >> key;
        if (__all_sync(kAllLanes, keys == 0)) continue;
        float scores[kSlice / 2];
        mate_.score(scores, products, stage, key);
        const float2 factors = softmax.absorb(scores, keys);
        if constexpr (kIsCoded<C>) {
          products.add_values(scores, factors, stage);
        } else {
          products.add_values(scores, factors, stage + (C::kLatent ? 0 : C::kFirstChunks), key);
        }
      }
      closed = __any_sync(kAllLanes, label.closes);
      shared_.released.arrive(turn_);
    }
    mate_.finish(products, softmax, p, unit.token, unit.first_row,
                 [&](int row, Total total, const auto& runs) {
                   if (plan_.parts == 1)
                     return store_row<typename C::Element>(p, unit, row, total, runs, lane_);
                   auto& part = PartOf<C>::over(shared_.stages);
                   if (lane_ == 0) part.totals[row] = {total.peak, total.sum};
#pragma unroll
                   for (int i = 0; i < PartOf<C>::kRuns; ++i) part.run(row, i, lane_) = runs[i];
                 });
  }

 private:
  const Plan& plan_;
  Shared<C>& shared_;
  attention::cuda::Teammate<C> mate_;
  int lane_;
  uint32_t turn_ = 0;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1) narrow_kernel(const __grid_constant__ Plan plan) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  shared.init(warp, lane, kFillArrivals);
  __syncthreads();
  await_previous_kernel();

  if (warp >= kAttendingWarps) {
    sm90::give_up_registers<120>();
    Filler<C, Shared<C>>(plan, shared, warp - kAttendingWarps, lane).run([] {});
    if (plan.parts > 1) PartOf<C>::stand_by();
    return;
  }
  sm90::take_registers<192>();
  Consumer<C> consumer(plan, shared, warp, lane);
  for (int i = first_unit(plan); i < plan.units; i += plan.clusters) consumer.run(plan.unit(i));
  if (plan.parts > 1)
    PartOf<C>::over(shared.stages).template join<typename C::Element>(plan, warp, lane);
}

template <class C>
void launch_config(const Launch& to) {
  launch_hopper<narrow_kernel<C>, Shared<C>>("sparse: the narrow kernel", launch_shape(to.plan), to,
                                             to.plan);
}

template <class Element, Width kWidth, bool kFp8 = false>
void launch_instance(const Launch& to) {
  using attention::cuda::TeamConfig;
  launch_config<TeamConfig<Element, key_columns(kWidth), value_columns(kWidth), kFp8>>(to);
}

}  // namespace

void launch_narrow(const Launch& to) {
  using enum Width;
  const DType cache = to.plan.params.sources[0].k.heads.dtype;
  const bool half = cache == DType::kFloat16;
  if (to.plan.coded) return launch_config<CodedConfig>(to);
  switch (to.plan.width) {
    case k128: return half ? launch_instance<fp16, k128>(to) : launch_instance<bf16, k128>(to);
    case k256:
      if (cache == DType::kFloat8E4M3) return launch_instance<bf16, k256, true>(to);
      return half ? launch_instance<fp16, k256>(to) : launch_instance<bf16, k256>(to);
    case kLatent: return launch_instance<bf16, kLatent>(to);
    case kLatentAndRotary: return launch_instance<bf16, kLatentAndRotary>(to);
  }
}

}  // namespace dropforge::sparse::cuda
