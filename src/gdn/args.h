// Checks a call's arguments, once, for every backend. Throws ArgumentError.
#pragma once

#include "core/check.h"
#include "dropforge/gdn.h"
#include "gdn/params.h"

namespace dropforge::gdn {

/// `op` is the name that errors give.
Params validate_prefill(const Args& args, const char* op = "gdn.prefill");
Params validate_decode(const Args& args, const char* op = "gdn.decode");
Params validate_verify(const Args& args, const Drafts& drafts, const char* op = "gdn.verify");
Params validate_commit(const CommitArgs& args);

Table read_table(const Checker& check, const char* name, const Tensor& t, int sequences);

}  // namespace dropforge::gdn
