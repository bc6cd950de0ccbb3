#include "ffi/packing.h"

#include <array>
#include <charconv>
#include <concepts>
#include <string_view>

#include "core/dtype.h"

namespace dropforge::ffi {
namespace {

using gemm::Format;
using gemm::Packing;

constexpr std::string_view kVersionKey = "version=";

const char* word(Format format) {
  return format == Format::kMxfp4 ? "mxfp4" : format == Format::kNvfp4 ? "nvfp4" : "fp8";
}
const char* word(DType dtype) { return dtype_name(dtype); }
const char* word(bool flag) { return flag ? "1" : "0"; }

constexpr auto choices(Format /*unused*/) {
  return std::array{Format::kMxfp4, Format::kNvfp4, Format::kFp8};
}
constexpr auto choices(DType /*unused*/) {
  return std::array{DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3};
}
constexpr auto choices(bool /*unused*/) { return std::array{false, true}; }

/// Calls visit(key, field) for all that follows the version, until one returns false.
template <typename Visit>
bool visit_fields(Packing& packing, bool& batched, Visit visit) {
  // This stops compiling when Packing gains a field.
  auto& [version, format, activations, batch, rows, columns, block_rows, block_columns, divides,
         lowest_scale, highest_scale, has_nan, fits_float16, folded] = packing;
  return visit(" format=", format) && visit(" activations=", activations) &&
         visit(" batch=", batch) && visit(" rows=", rows) && visit(" columns=", columns) &&
         visit(" block_rows=", block_rows) && visit(" block_columns=", block_columns) &&
         visit(" divides=", divides) && visit(" lowest_scale=", lowest_scale) &&
         visit(" highest_scale=", highest_scale) && visit(" has_nan=", has_nan) &&
         visit(" fits_float16=", fits_float16) && visit(" folded=", folded) &&
         visit(" batched=", batched);
}

// Each `take` removes what it recognises from the front of `text`.

bool take(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  if (found) text.remove_prefix(prefix.size());
  return found;
}

template <typename T>
bool take(std::string_view& text, std::string_view key, T& field) {
  if (!take(text, key)) return false;
  if constexpr (std::signed_integral<T>) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
    text.remove_prefix(end - text.data());
    return error == std::errc{};
  } else {
    for (const T choice : choices(field)) {
      field = choice;
      if (take(text, word(choice))) return true;
    }
    return false;
  }
}

}  // namespace

std::string spell_packing(const Packing& packing, bool batched) {
  std::string text = std::string(kVersionKey) + std::to_string(packing.version);
  Packing fields = packing;
  visit_fields(fields, batched, [&]<typename T>(std::string_view key, T field) {
    text += key;
    if constexpr (std::signed_integral<T>) {
      text += std::to_string(field);
    } else {
      text += word(field);
    }
    return true;
  });
  return text;
}

Packing read_packing(Call& call, const char* name) {
  const tvm::ffi::String whole = call.text(name);
  std::string_view text(whole.data(), whole.size());
  Packing packing;
  const bool has_version = take(text, kVersionKey, packing.version);
  if (has_version && packing.version != Packing::kVersion) {
    call.refuse(name, "weights packed in version " + std::to_string(Packing::kVersion),
                "version " + std::to_string(packing.version) +
                    "; pack the checkpoint again with this release");
  }
  bool batched = false;
  const auto take_field = [&](std::string_view key, auto& field) { return take(text, key, field); };
  if (!has_version || !visit_fields(packing, batched, take_field) || !text.empty()) {
    call.refuse(name, "the packing that pack returned", std::string("'").append(whole) + "'");
  }
  return packing;
}

}  // namespace dropforge::ffi
