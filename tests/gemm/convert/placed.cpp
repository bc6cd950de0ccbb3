#include "gemm/convert/placed.h"

#include <cmath>
#include <cstring>

namespace dropforge::test::convert {
namespace {

std::int64_t up(std::int64_t x, int step) { return (x + step - 1) / step * step; }

/// With `contiguous`, only the gaps between matrices follow the spacing.
Array make_matrices(Device device, DType dtype, std::int64_t batch, std::int64_t rows,
                    std::int64_t columns, Spacing spacing, bool contiguous = false) {
  const int gap = spacing == Spacing::kPadded ? 16 : spacing == Spacing::kOdd ? 3 : 0;
  const std::int64_t row = contiguous ? columns : columns + gap;
  const std::vector<std::int64_t> strides =
      spacing == Spacing::kTransposed && !contiguous
          ? std::vector<std::int64_t>{1, batch, batch * rows}
          : std::vector<std::int64_t>{rows * row + gap, row, 1};
  Array array = Array::make(device, dtype, {batch, rows, columns}, strides, gap);
  array.memory->upload();
  return array;
}

Tensor tensor_of(const Array& array) {
  if (array.shape[0] != 1) return *array.on_device();
  return *array.view({array.shape[1], array.shape[2]}, {array.strides[1], array.strides[2]}, 0)
              .on_device();
}

void put(const Array& array, std::int64_t at, std::uint32_t bits) {
  std::memcpy(array.memory->host() + at * dtype_size(array.dtype), &bits, dtype_size(array.dtype));
}

// The offsets within one matrix, as the engines that use them define them.

int swizzled_scale(int r, int c, int padded_columns) {
  return (r / 128 * (padded_columns / 4) + c / 4) * 512 + r % 32 * 16 + r / 32 % 4 * 4 + c % 4;
}

int aiter_code(int n, int j, int row_bytes) {
  return n / 16 * 16 * row_bytes + j / 16 * 256 + n % 16 * 16 + j % 16;
}

int aiter_scale(int n, int g, int padded_columns) {
  return n / 32 * 32 * padded_columns + g / 8 * 256 + g % 4 * 64 + n % 16 * 4 + g / 4 % 2 * 2 +
         n / 16 % 2;
}

}  // namespace

std::vector<Placement> placements_of(const Spec& spec) {
  std::vector<Placement> all;
  for (const Spacing spacing :
       {Spacing::kTight, Spacing::kPadded, Spacing::kOdd, Spacing::kTransposed}) {
    all.push_back({Layout::kRowMajor, spacing});
    if (spacing == Spacing::kTight || spec.format == Format::kFp8) continue;
    all.push_back({Layout::kSwizzledScales, spacing});
    if (spec.format == Format::kMxfp4 && spec.rows % 16 == 0 && spec.columns % 64 == 0) {
      all.push_back({Layout::kAiter, spacing});
    }
  }
  return all;
}

Floats::Floats(Device device, const Spec& spec, DType dtype, Spacing spacing)
    : array_(make_matrices(device, dtype, spec.batch, spec.rows, spec.columns, spacing)) {}

std::int64_t Floats::at(int element) const {
  const std::int64_t line = element / array_.shape[2];
  return array_.at({line / array_.shape[1], line % array_.shape[1], element % array_.shape[2]});
}

const Floats& Floats::fill(const std::vector<float>& values) const {
  for (int i = 0; i < std::ssize(values); ++i) {
    store_float(array_.memory->host(), array_.dtype, at(i), values[i]);
  }
  array_.memory->upload();
  return *this;
}

Tensor Floats::tensor() const { return tensor_of(array_); }

void Floats::expect(const std::vector<float>& values) const {
  for (int i = 0; i < std::ssize(values); ++i) {
    store_float(array_.memory->host(), array_.dtype, at(i), values[i]);
    if (std::isnan(values[i]))
      put(array_, at(i), array_.dtype == DType::kFloat32 ? 0x7FC00000 : 0x7FFF);
  }
  expect_untouched();
}

void Floats::expect_untouched() const { expect_as_on_host(array_, "values"); }

Placed::Placed(Device device, const Spec& spec, Placement placement)
    : spec_(spec), layout_(placement.layout) {
  const bool aiter = layout_ == Layout::kAiter;
  const bool swizzled = layout_ == Layout::kSwizzledScales;
  codes =
      make_matrices(device, DType::kUInt8, spec.batch, spec.rows,
                    spec.columns / (spec.format == Format::kFp8 ? 1 : 2), placement.spacing, aiter);
  const DType narrow = spec.format == Format::kNvfp4 ? DType::kFloat8E4M3 : DType::kFloat8E8M0;
  scales = make_matrices(device, spec.float_scales ? DType::kFloat32 : narrow, spec.batch,
                         up(spec.scale_rows(), aiter      ? 256
                                               : swizzled ? 128
                                                          : 1),
                         up(spec.scale_columns(), aiter      ? 8
                                                  : swizzled ? 4
                                                             : 1),
                         placement.spacing, aiter || swizzled);
  if (spec.tensor_scales.empty()) return;
  tensor_scale = Array::make(device, DType::kFloat32, {std::ssize(spec.tensor_scales)}, {2});
  write_tensor_scale(spec.tensor_scales);
  tensor_scale.memory->upload();
}

Placed::Placed(Device device, const Model& model, Placement placement)
    : Placed(device, model.spec, placement) {
  write(model);
  codes.memory->upload();
  scales.memory->upload();
}

void Placed::write_tensor_scale(const std::vector<float>& values) const {
  for (int l = 0; l < std::ssize(values); ++l) tensor_scale.set({l}, values[l]);
}

void Placed::write(const Model& model) const {
  const std::uint8_t* code = model.codes.data();
  const std::uint32_t* scale = model.scales.data();
  for (int l = 0; l < spec_.batch; ++l) {
    for (int r = 0; r < spec_.rows; ++r) {
      for (int j = 0; j < codes.shape[2]; ++j) {
        std::uint32_t byte = *code++;
        if (spec_.format != Format::kFp8) byte += *code++ * 16;
        put(codes,
            layout_ == Layout::kAiter ? codes.at({l}) + aiter_code(r, j, codes.shape[2])
                                      : codes.at({l, r, j}),
            byte);
      }
    }
    const auto offset = layout_ == Layout::kAiter ? aiter_scale : swizzled_scale;
    for (int r = 0; r < spec_.scale_rows(); ++r) {
      for (int g = 0; g < spec_.scale_columns(); ++g) {
        put(scales,
            layout_ == Layout::kRowMajor ? scales.at({l, r, g})
                                         : scales.at({l}) + offset(r, g, scales.shape[2]),
            *scale++);
      }
    }
  }
}

gemm::Quantized Placed::quantized() const {
  return {spec_.format,  tensor_of(codes), tensor_of(scales),  layout_, tensor_scale.on_device(),
          spec_.divides, spec_.block_rows, spec_.block_columns};
}

void Placed::poison_tensor_scale() const {
  if (!tensor_scale) return;
  tensor_scale.memory->poison();
  tensor_scale.memory->upload();
}

void Placed::expect(const Model& model) const {
  write(model);
  if (tensor_scale) write_tensor_scale(model.spec.tensor_scales);
  expect_untouched();
}

void Placed::expect_untouched() const {
  expect_as_on_host(codes, "codes");
  expect_as_on_host(scales, "scales");
  if (tensor_scale) expect_as_on_host(tensor_scale, "tensor scale");
}

PackedWeights::PackedWeights(const gemm::PackArgs& args)
    : memory(poisoned(args.weights.codes.device, DType::kUInt8,
                      {static_cast<std::int64_t>(gemm::packed_bytes(args))})),
      packed(gemm::pack(args, *memory.on_device())) {
  // Nothing around the bytes is written.
  memory.memory->download();
  std::memcpy(memory.memory->host(), memory.memory->result(), memory.shape[0]);
  EXPECT_EQ(memory.memory->first_change(), std::nullopt);
}

std::vector<std::uint8_t> PackedWeights::bytes() const { return bytes_of(memory); }

Array poisoned(Device device, DType dtype, const std::vector<std::int64_t>& shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  if (shape.size() == 2) strides[0] = shape[1];
  Array array = Array::make(device, dtype, shape, strides);
  array.memory->upload();
  return array;
}

std::vector<std::uint8_t> bytes_of(const Array& array) {
  array.memory->download();
  const auto* const first = reinterpret_cast<const std::uint8_t*>(array.memory->result());
  return {first, first + array.memory->bytes()};
}

void expect_as_on_host(const Array& array, const char* name) {
  array.memory->download();
  if (const std::optional<std::int64_t> at = array.memory->first_change()) {
    ADD_FAILURE() << name << ": byte " << *at << " is "
                  << std::to_integer<int>(array.memory->result()[*at]) << ", and should be "
                  << std::to_integer<int>(array.memory->host()[*at]);
  }
}

}  // namespace dropforge::test::convert
