// Checks attention's arguments, once for every backend.
#pragma once

#include "attention/params.h"

namespace dropforge::attention {

constexpr const char* kAttendName = "attention.attend";

Call validate(const Args& args);

}  // namespace dropforge::attention
