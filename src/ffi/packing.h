// A gemm::Packing as one line of text, which is how Python holds, stores and passes it:
//
//   version=1 format=mxfp4 activations=bfloat16 batch=1 rows=2880 columns=512 ... batched=0
//
// One string costs a call far less than a dozen numbers. Stored weights depend on the spelling.
#pragma once

#include <string>

#include "dropforge/gemm.h"
#include "ffi/call.h"

namespace dropforge::ffi {

/// `batched` says that the weights had a batch axis, which a batch of one does not show.
std::string spell_packing(const gemm::Packing& packing, bool batched);

/// Refuses any other version, whatever follows it, and text that spell_packing cannot have written.
gemm::Packing read_packing(Call& call, const char* name);

}  // namespace dropforge::ffi
