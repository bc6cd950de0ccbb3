// Reads the options that several families have.
#pragma once

#include "dropforge/activation.h"
#include "dropforge/attention.h"
#include "ffi/call.h"

namespace dropforge::ffi {

inline Activation read_activation(Call& call) {
  return call.choice<Activation>("activation",
                                 {"silu", "relu", "relu_squared", "gelu", "gelu_tanh", "sigmoid"});
}

inline Backend read_backend(Call& call) {
  return call.choice<Backend>("backend", {"auto", "general"});
}

inline attention::LseForm read_lse_form(Call& call) {
  return {call.flag("lse_form.base_2"), call.real("lse_form.empty")};
}

}  // namespace dropforge::ffi
