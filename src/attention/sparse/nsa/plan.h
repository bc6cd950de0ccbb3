// Lays out NSA's workspace, and states each of its steps as a call of another operator.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "attention/sparse/nsa/args.h"
#include "attention/sparse/nsa/maps.h"
#include "attention/sparse/nsa/mix.h"
#include "dropforge/attention.h"
#include "dropforge/select.h"
#include "dropforge/sparse.h"

namespace dropforge::sparse::native {

struct Compression {
  BlockMap map;
  Tensor members;
  attention::Args attention;  ///< Its k and v are the blocks' means.
};

/// For one key head.
struct Choosing {
  Indexer indexer;
  Ranges ranges;
  Choice choice;
};

/// The steps, in their order.
struct Plan {
  TokenMap tokens;
  std::optional<Compression> compressed;
  std::vector<Choosing> choosing;
  std::optional<attention::Args> window;
  std::optional<Mix> mix;
  Args selected;

  Workspace dense_workspace;
  Workspace choosing_workspace;  ///< The window's result takes its place.
  std::size_t workspace_bytes = 0;
};

/// The workspace's address changes nothing but the addresses in it.
Plan make_plan(const Call& call, void* workspace = nullptr);

}  // namespace dropforge::sparse::native
