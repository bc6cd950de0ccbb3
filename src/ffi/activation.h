// An activation by its name in Python.
#pragma once

#include "dropforge/activation.h"
#include "ffi/call.h"

namespace dropforge::ffi {

inline Activation read_activation(Call& call) {
  return call.choice<Activation>("activation",
                                 {"silu", "relu", "relu_squared", "gelu", "gelu_tanh"});
}

}  // namespace dropforge::ffi
