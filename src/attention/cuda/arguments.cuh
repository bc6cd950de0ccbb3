// What Hopper's kernels are given.
#pragma once

#include "attention/cuda/kernels.h"
#include "attention/cuda/launch.cuh"
#include "core/elements.cuh"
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

/// Its boxes have `rows` keys of one head.
inline sm90::TileMap map_cache(const Heads& t, int rows) {
  return sm90::make_tile_map(t.data, dtype_size(t.dtype), {t.width, t.rows, t.heads, t.outer},
                             {t.row_stride, t.head_stride, t.outer_stride},
                             {static_cast<unsigned>(rows)});
}

inline Arguments arguments_for(const Plan& plan) {
  const Params& p = plan.params;
  Arguments args{.p = p,
                 .box = plan.box,
                 .split = plan.split,
                 .counter = plan.counter,
                 .section = plan.section};
  if (plan.box == 0) return args;
  args.keys = map_cache(p.k, plan.box);
  args.second = map_cache(plan.width == Width::kLatent ? p.k_rotary : p.v, plan.box);
  return args;
}

/// Calls body<Element>() with the type of the queries.
template <class Body>
void with_element(const Launch& to, Body body) {
  to.plan.params.q.dtype == DType::kBFloat16 ? body.template operator()<bf16>()
                                             : body.template operator()<fp16>();
}

}  // namespace dropforge::attention::cuda
