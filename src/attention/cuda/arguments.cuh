// What Hopper's kernels are given.
#pragma once

#include "attention/cuda/kernels.h"
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "sm90/tensor_map.h"

namespace dropforge::attention::cuda {

struct Arguments {
  sm90::TileMap keys;
  sm90::TileMap second;  ///< the values, or a latent's rotary columns
  Params p;
  int box;
  Split split;
  int* counter;
  int section;
};

inline Arguments arguments_for(const Plan& plan) {
  const Params& p = plan.params;
  Arguments args{.p = p,
                 .box = plan.box,
                 .split = plan.split,
                 .counter = plan.counter,
                 .section = plan.section};
  const auto map = [&](const Heads& t) {
    return sm90::make_tile_map(t.data, dtype_size(t.dtype), {t.width, t.rows, t.heads, t.outer},
                               {t.row_stride, t.head_stride, t.outer_stride},
                               {static_cast<unsigned>(plan.box)});
  };
  if (plan.box == 0) return args;
  args.keys = map(p.k);
  args.second = map(plan.width == Width::kLatent ? p.k_rotary : p.v);
  return args;
}

/// One block to an SM.
template <auto kKernel, class Shared>
void launch_hopper(const char* name, int threads, const Launch& to) {
  constexpr int kBytes = sizeof(Shared);
  static_assert(kBytes > 114 * 1024 && kBytes <= 227 * 1024);
  reserve_shared<kKernel>(kBytes, to.device);
  launch(name, kKernel, {dim3(to.plan.blocks), threads, kBytes}, to.card, to.stream,
         arguments_for(to.plan));
}

/// Calls body<Element>() with the type of the queries.
template <class Body>
void with_element(const Launch& to, Body body) {
  to.plan.params.q.dtype == DType::kBFloat16 ? body.template operator()<bf16>()
                                             : body.template operator()<fp16>();
}

}  // namespace dropforge::attention::cuda
