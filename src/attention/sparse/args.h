// The checks of sparse attention's arguments.
#pragma once

#include "attention/sparse/params.h"
#include "dropforge/sparse.h"

namespace dropforge::sparse {

Params validate(const Args& args);

}  // namespace dropforge::sparse
