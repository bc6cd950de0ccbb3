// The serial part of prefill with a decay for each key. solve.cu has put every gate and norm into
// the operands, so a chunk is five bare products. With value rows down, and tokens or keys across:
//
//   R = V^T - S recall^T          U = R + R ((I + M)^-1 - I)^T
//   O = scale S read^T + U P^T    S = S decay + U write
//
// One persistent block per SM. Warpgroups 0 and 1 hold 64 value rows of S each in registers, and
// follow the steps that the loader posts; movers.cuh has it and the storer.

#include "core/launch.cuh"
#include "gdn/cuda/kda/movers.cuh"
#include "gdn/cuda/kernels.h"

namespace dropforge::gdn::cuda::kda {
namespace {

using chain::State;
using sm90::Operand;

constexpr int kThreads = 3 * sm90::kWarpgroupSize;
constexpr int kChainRegisters = 224;
constexpr int kMoverRegisters = 56;
static_assert(2 * kChainRegisters + kMoverRegisters == 3 * 168, "a thread starts with 168");

enum MoverWarp : int { kLoaderWarp = kChainWarps, kStorerWarp };

template <class Element>
class Recurrence {
 public:
  __device__ Recurrence(const Arguments& args, Shared& shared, int group, int warp, int lane)
      : args_(args), shared_(shared), group_(group), warp_(warp), lane_(lane) {}

  __device__ void run() {
    while (await_step().kind == Step::Kind::kStart) {
      if (step().skipped == group_) {
        sit_out();
        continue;
      }
      State state;
      start(state);
      for (shared_.front_free.arrive(front_++); belongs_to_job(await_step()); ++front_) {
        if (step().kind == Step::Kind::kChunk) {
          advance(state);
        } else {
          save(state);
          shared_.front_free.arrive(front_);
        }
      }
    }
    pass_back();
  }

 private:
  __device__ const Step& step() const { return shared_.steps[front_ % Shared::kFronts]; }

  __device__ const Step& await_step() const {
    shared_.front_loaded.wait(front_);
    return step();
  }

  static __device__ bool belongs_to_job(const Step& step) {
    return step.kind != Step::Kind::kStart && step.kind != Step::Kind::kStop;
  }

  __device__ void pass_back() {
    shared_.back_loaded.wait(back_);
    shared_.back_done.arrive(back_++);
  }

  /// Keeps in step through a half that has none of this warpgroup's rows.
  __device__ void sit_out() {
    do {
      if (step().kind == Step::Kind::kChunk) pass_back();
      shared_.front_free.arrive(front_++);
    } while (belongs_to_job(await_step()));
  }

  __device__ chain::StatePlace place() const {
    return {uint32_t(group_), uint32_t(warp_ * kWarpSize + lane_)};
  }

  __device__ void start(State& state) const {
    if (step().slot == kNoSlot) {
      for (float& x : state) x = 0.0F;
    } else {
      chain::read_state(args_.call.p.source, shared_.state_tiles(), place(), state);
      // An arrival can pass loads whose values are not yet used, and TMA would overwrite those.
      sm90::publish_tiles();
    }
  }

  __device__ void save(State& state) const {
    const bool finishes = step().kind == Step::Kind::kFinish;
    const Pool& pool = finishes ? args_.call.p.target : args_.call.p.checkpoints.pool;
    chain::write_state(pool, shared_.state_tiles(), place(), state);
    sm90::publish_tiles();
    sync_threads<sm90::kWarpgroupSize>(1 + group_);
    if (warp_ == 0 && sm90::elect_one()) {
      chain::for_each_state_tile(
          pool, finishes ? args_.target : args_.checkpoints, step().slot, step().run.head,
          1 - group_, shared_.state_tiles(),
          [](Tile& tile, sm90::TileAt at) { sm90::store_tile(at, tile, Reuse::kNever); });
      sm90::await_stores();
    }
    __syncwarp();
  }

  /// Starts d += a triangle^T, without the triangle's upper right quarter.
  static __device__ void add_product(float (&d)[32], uint32_t (&a)[16], const Back& back,
                                     Lower which) {
    const Operand top(&back.triangles), bottom(&back.triangles, kCorner), corner(&back.corners);
    sm90::wgmma_begin(a, d);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slice = 2 * int(which) + i % 2;
      sm90::wgmma_nt_half<Element, 1>(d, a + 4 * i, (i < 2 ? bottom : corner).columns(slice));
      if (i < 2) sm90::wgmma_nt_half<Element, 0>(d, a + 4 * i, top.columns(slice));
    }
    sm90::wgmma_commit();
  }

  /// One chunk. Shared memory is read first: once products are running, a load waits behind them.
  __device__ void advance(State& state) {
    constexpr int kKeySteps = kTunedHeadSize / 16;
    constexpr int kBlockBytes = 16 * Tile::kRowBytes;
    const Front& front = shared_.fronts[front_ % Shared::kFronts];
    const Back& back = shared_.backs[back_ % Shared::kBacks];
    const uint32_t values = back.v[group_].transposed_block(0, 16 * warp_, lane_);
    float u[32], out[32];

    shared_.back_loaded.wait(back_);
    float decays[32];
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const auto pair = reinterpret_cast<const float2&>(back.decay[place().key(2 * i)]);
      decays[i] = pair.x, decays[i + 1] = pair.y;
    }
    uint32_t v[16];
#pragma unroll
    for (int b = 0; b < 4; ++b) sm90::load_transposed_block(v + 4 * b, values + b * kBlockBytes);
    uint32_t rounded_state[32];
    sm90::to_operand<Element>(state, rounded_state);
    sm90::wgmma_begin(rounded_state);
    sm90::wgmma_nt<Element, kKeySteps>(u, rounded_state, Operand(front.recall));
    sm90::wgmma_commit();
    sm90::wgmma_begin();
    sm90::wgmma_nt<Element, kKeySteps>(out, rounded_state, Operand(front.read));
    sm90::wgmma_commit();
    sm90::wgmma_wait<2>();  // Waits for nothing, but keeps ptxas from waiting for both here.
#pragma unroll
    for (int i = 0; i < 64; ++i) state[i] *= decays[i / 4 * 2 + i % 2];

    sm90::wgmma_wait<1>(u);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float2 pair = unpack<Element>(v[i / 2]);
      u[i] = (i % 2 == 0 ? pair.x : pair.y) - u[i];
    }
    uint32_t residual[16];
    sm90::to_operand<Element>(u, residual);
    add_product(u, residual, back, Lower::kInverse);
    sm90::wgmma_wait<1>(out);
    shared_.front_free.arrive(front_);
    // Besides, ptxas runs the products one by one if nothing rewrites `out` between two shapes.
    for (float& x : out) x *= args_.call.p.scale;

    sm90::wgmma_wait<0>(u);
    uint32_t written[16];
    sm90::to_operand<Element>(u, written);
    add_product(out, written, back, Lower::kScores);
    sm90::wgmma_begin(state);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sm90::wgmma_nn<Element>(state, written + 4 * i, Operand(back.write).rows(i));
    sm90::wgmma_commit();

    sm90::wgmma_wait<1>(out);
    uint32_t rounded_out[16];
    sm90::to_operand<Element>(out, rounded_out);
#pragma unroll
    for (int b = 0; b < 4; ++b)
      sm90::store_transposed_block(values + b * kBlockBytes, rounded_out + 4 * b);
    sm90::wgmma_wait<0>(state);
    shared_.back_done.arrive(back_++);
  }

  const Arguments& args_;
  Shared& shared_;
  int group_;
  int warp_;
  int lane_;
  uint32_t front_ = 0;
  uint32_t back_ = 0;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    chain_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == kLoaderWarp) shared.init(lane);
  if (warp == kStorerWarp && lane == 0) {
    for (const auto* rows : {&args.rows, &args.corners, &args.v, &args.out})
      sm90::hint_map(rows->map);
    if (args.call.p.source.slots > 0) sm90::hint_map(args.source.map);
    if (args.call.p.target.slots > 0) sm90::hint_map(args.target.map);
  }
  sm90::publish_tiles();
  __syncthreads();
  await_previous_kernel();

  if (warp < kChainWarps) {
    sm90::take_registers<kChainRegisters>();
    Recurrence<Element>(args, shared, warp / kGroupWarps, warp % kGroupWarps, lane).run();
  } else {
    sm90::give_up_registers<kMoverRegisters>();
    if (warp == kLoaderWarp) Loader(args, shared, lane).run();
    if (warp == kStorerWarp) run_storer(args, shared);
  }
}

template <class Element>
auto ready_kernel(Device card) {
  reserve_shared<chain_kernel<Element>>(sizeof(Shared), card);
  return chain_kernel<Element>;
}

}  // namespace

void launch_chain(const Call& call, const DeviceFacts& device, Stream stream) {
  const Params& p = call.p;
  const auto kernel =
      p.dtype == DType::kBFloat16 ? ready_kernel<bf16>(p.device) : ready_kernel<fp16>(p.device);
  const Arguments args{map_board_rows(call),
                       map_board_corners(call),
                       map_rows(p, p.v, p.value_heads),
                       map_rows(p, p.out, p.value_heads),
                       map_pool(p, p.source),
                       map_pool(p, p.target),
                       map_pool(p, p.checkpoints.pool),
                       call};
  launch("gdn: the per-key chain kernel", kernel,
         {dim3(call.plan.chain_blocks), kThreads, sizeof(Shared)}, device, stream, args);
}

}  // namespace dropforge::gdn::cuda::kda
