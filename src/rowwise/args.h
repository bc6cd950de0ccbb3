// Checks a call and plans it. These are pure, so they are tested without a card.
#pragma once

#include <optional>

#include "dropforge/loss.h"
#include "dropforge/rowwise.h"
#include "rowwise/activate.h"
#include "rowwise/loss.h"
#include "rowwise/norm.h"

namespace dropforge::rowwise {

ActivateParams plan(const ActivateArgs& args);
NormParams plan(const NormArgs& args);

struct LossPlan {
  Tensor logits;    ///< the caller's, or room for a Projection's chunk
  LossParams rows;  ///< for the first chunk
  std::optional<TotalParams> total;
};

LossPlan plan(const LossArgs& args, Workspace workspace);

}  // namespace dropforge::rowwise
