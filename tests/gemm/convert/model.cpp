#include "gemm/convert/model.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "core/dtype.h"
#include "support/random.h"

namespace dropforge::test::convert {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// The finite magnitudes, in the order of their codes.
std::span<const double> magnitudes(Format format) {
  static constexpr std::array kE2M1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  static const auto kE4M3 = [] {
    std::array<double, 127> all{};
    for (int code = 0; code < 127; ++code) {
      all[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(1 + code % 8 / 8.0, code / 8 - 7);
    }
    return all;
  }();
  return format == Format::kFp8 ? std::span<const double>(kE4M3) : kE2M1;
}

int sign_bit(Format format) { return format == Format::kFp8 ? 128 : 8; }

int nearest_code(Format format, double x) {
  const std::span<const double> all = magnitudes(format);
  const double size = std::abs(x);
  int code = std::lower_bound(all.begin() + 1, all.end() - 1, size) - all.begin();
  const double middle = (all[code - 1] + all[code]) / 2;
  if (size < middle || (size == middle && code % 2 == 1)) --code;
  return std::signbit(x) ? code + sign_bit(format) : code;
}

/// The stored tensor scale of an element's matrix.
float tensor_scale(const Spec& spec, int l) {
  return spec.tensor_scales.empty() ? 1.0F : spec.tensor_scales[l % spec.tensor_scales.size()];
}

struct Choice {
  std::uint32_t scale;
  float multiplier;  ///< 0 for codes of 0
};

Choice choose_mxfp4(float amax, Rule rule) {
  if (!std::isfinite(amax)) return {255, 0};
  int exponent = amax == 0 ? -127 : std::ilogb(amax) - 2;
  const double scaled = std::ldexp(double{amax}, -exponent);
  if ((rule == Rule::kEven && scaled >= 7) || (rule == Rule::kCeil && scaled > 6)) ++exponent;
  exponent = std::max(exponent, -127);
  return {static_cast<std::uint32_t>(exponent + 127), std::ldexp(1.0F, -exponent)};
}

Choice choose_nvfp4(float amax, float stored, bool divides) {
  if (!std::isfinite(amax)) return {0x7F, 0};
  const float g = divides ? stored : 1 / stored;
  const float d = divides ? 1 / stored : stored;
  const std::uint32_t scale = nearest_code(Format::kFp8, g * (amax * (1.0F / 6)));
  return {scale, scale == 0 ? 0 : 1 / (value_of(Format::kFp8, scale) * d)};
}

Choice choose_fp8(float amax, Rule rule, bool float_scales) {
  if (!std::isfinite(amax)) return {float_scales ? std::bit_cast<std::uint32_t>(kNan) : 255, 0};
  const float raised = std::max(amax, 1e-4F);
  float scale = raised / 448;
  if (rule == Rule::kCeil) {
    scale = std::ldexp(1.0F, std::ilogb(raised) - 9);
    while (448.0 * scale < raised) scale *= 2;
  }
  return {float_scales ? std::bit_cast<std::uint32_t>(scale) : std::ilogb(scale) + 127U, 1 / scale};
}

}  // namespace

int Spec::block_of(int element) const {
  const int line = element / columns;
  return (line / rows * scale_rows() + line % rows / block_rows) * scale_columns() +
         element % columns / block_columns;
}

Model Model::random(const Spec& spec, int seed, int low, int high) {
  Random random(seed);
  Model model{spec};
  for (auto& code : model.codes) code = random.bits() % (2 * sign_bit(spec.format));
  for (auto& scale : model.scales) {
    scale = spec.float_scales ? std::bit_cast<std::uint32_t>(random.uniform(1e-3F, 2.0F))
                              : random.between(low, high);
  }
  return model;
}

Model Model::quantized(const Spec& spec, const std::vector<float>& x, Rule rule) {
  std::vector<float> amax(spec.blocks());
  for (int i = 0; i < spec.size(); ++i) {
    float& largest = amax[spec.block_of(i)];
    largest = std::max(largest, std::isnan(x[i]) ? INFINITY : std::abs(x[i]));
  }
  Model model{spec};
  std::vector<float> multipliers;
  for (int b = 0; b < spec.blocks(); ++b) {
    const float stored = tensor_scale(spec, b / (spec.blocks() / spec.batch));
    const Choice choice = spec.format == Format::kMxfp4 ? choose_mxfp4(amax[b], rule)
                          : spec.format == Format::kNvfp4
                              ? choose_nvfp4(amax[b], stored, spec.divides)
                              : choose_fp8(amax[b], rule, spec.float_scales);
    model.scales[b] = choice.scale;
    multipliers.push_back(choice.multiplier);
  }
  for (int i = 0; i < spec.size(); ++i) {
    const float multiplier = multipliers[spec.block_of(i)];
    if (multiplier != 0) model.codes[i] = nearest_code(spec.format, x[i] * multiplier);
  }
  return model;
}

std::vector<float> Model::values() const {
  std::vector<float> all;
  for (int i = 0; i < spec.size(); ++i) {
    const int bits = scales[spec.block_of(i)];
    const float scale = spec.float_scales               ? std::bit_cast<float>(bits)
                        : spec.format == Format::kNvfp4 ? value_of(Format::kFp8, bits)
                        : bits == 255                   ? kNan
                                                        : std::ldexp(1.0F, bits - 127);
    const float stored = tensor_scale(spec, i / (spec.rows * spec.columns));
    all.push_back(value_of(spec.format, codes[i]) * scale * (spec.divides ? 1 / stored : stored));
  }
  return all;
}

float value_of(Format format, int code) {
  const std::size_t magnitude = code % sign_bit(format);
  if (magnitude == magnitudes(format).size()) return kNan;
  return magnitudes(format)[magnitude] * (code >= sign_bit(format) ? -1 : 1);
}

std::vector<float> random_values(int count, DType dtype, int seed) {
  Random random(seed);
  std::vector<float> values(count);
  float size = 1;
  for (float& value : values) {
    if (random.one_in(24)) size = std::ldexp(1.0F, random.between(-8, 4));
    value = round_to(dtype, random.normal() * size);
  }
  return values;
}

}  // namespace dropforge::test::convert
