// Validates what a call saves on its way. Each function adds its view to Params that have their
// sizes, gates and pools already.
#pragma once

#include "core/check.h"
#include "dropforge/gdn.h"
#include "gdn/params.h"

namespace dropforge::gdn {

void read_journal(const Checker& check, const Journal& journal, Params& p);
void read_checkpoints(const Checker& check, const Args& args, Params& p);
void read_drafts(const Checker& check, const Args& args, const Drafts& drafts, Params& p);
void read_parents(const Checker& check, const char* name, const Tensor& parents, Params& p);

}  // namespace dropforge::gdn
