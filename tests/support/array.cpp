#include "support/array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace dropforge::test {
namespace {

constexpr std::int64_t kPieceBytes = 1 << 21;

/// Calls `visit` with each element's place under `first`, in the order of memory.
template <typename Visit>
void for_each_under(const Array& array, std::int64_t first, Visit visit) {
  const auto size = [&](int axis) { return axis < array.rank ? array.shape[axis] : 1; };
  const int inner = array.rank == 4 && array.strides[3] == 1 ? 3 : 2;
  const int outer = 5 - inner;
  const std::int64_t count = size(inner);
  const std::int64_t stride = array.strides[inner];
  for (std::int64_t i = 0; i < size(1); ++i) {
    for (std::int64_t j = 0; j < size(outer); ++j) {
      const std::int64_t line = array.at({first, i}) + j * array.strides[outer];
      for (std::int64_t k = 0; k < count; ++k) visit(line + k * stride);
    }
  }
}

template <typename Bits>
bool accept_as(const Array& array, std::int64_t first, Bits exponent) {
  auto* const host = reinterpret_cast<Bits*>(array.memory->host());
  const auto* const result = reinterpret_cast<const Bits*>(array.memory->result());
  int special = 0;
  for_each_under(array, first, [&](std::int64_t at) {
    host[at] = result[at];
    special |= (result[at] & exponent) == exponent;
  });
  return special == 0;
}

}  // namespace

Memory::Memory(Device device, std::int64_t bytes)
    : device_(device),
      bytes_(bytes),
      host_(allocate(Device::cpu(), total_bytes())),
      on_device_(allocate(device, total_bytes())),
      result_(allocate(Device::cpu(), total_bytes())) {
  poison();
}

void Memory::poison() {
#pragma omp parallel for if (total_bytes() > kPieceBytes)
  for (std::int64_t at = 0; at < total_bytes(); at += kPieceBytes) {
    const std::int64_t size = std::min(kPieceBytes, total_bytes() - at);
    std::memset(host_.get() + at, 0xFF, size);
    std::memset(result_.get() + at, 0xFF, size);
  }
}

void Memory::upload() { copy(device_, on_device_.get(), host_.get(), total_bytes()); }
void Memory::download() { copy(device_, result_.get(), on_device_.get(), total_bytes()); }

void Memory::download_and_accept() {
  download();
  std::copy_n(result(), bytes_, host());
}

std::optional<std::int64_t> Memory::first_change() const {
  std::int64_t first = total_bytes();
#pragma omp parallel for reduction(min : first) if (total_bytes() > kPieceBytes)
  for (std::int64_t at = 0; at < total_bytes(); at += kPieceBytes) {
    const std::int64_t size = std::min(kPieceBytes, total_bytes() - at);
    const std::byte* const before = host_.get() + at;
    const std::byte* const after = result_.get() + at;
    if (std::memcmp(before, after, size) == 0) continue;
    first = std::min(first, std::mismatch(before, before + size, after).first - host_.get());
  }
  if (first == total_bytes()) return std::nullopt;
  return first - kGuardBytes;
}

Array Array::make(Device device, DType dtype, const std::vector<std::int64_t>& shape,
                  const std::vector<std::int64_t>& strides, std::int64_t offset) {
  Array array = Array{.dtype = dtype}.view(shape, strides, offset);
  std::int64_t elements = offset + 1;
  for (int axis = 0; axis < array.rank; ++axis) {
    elements += std::max<std::int64_t>(shape[axis] - 1, 0) * strides[axis];
  }
  array.memory = std::make_shared<Memory>(device, elements * dtype_size(dtype));
  return array;
}

Array Array::view(const std::vector<std::int64_t>& new_shape,
                  const std::vector<std::int64_t>& new_strides, std::int64_t skip) const {
  Array array{memory, dtype, static_cast<int>(new_shape.size()), {}, {}, offset + skip};
  std::copy(new_shape.begin(), new_shape.end(), array.shape.begin());
  std::copy(new_strides.begin(), new_strides.end(), array.strides.begin());
  return array;
}

std::optional<Tensor> Array::on_device() const {
  if (memory == nullptr) return std::nullopt;
  Tensor tensor{memory->on_device() + offset * dtype_size(dtype), dtype, memory->device(), rank};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  std::copy(strides.begin(), strides.end(), tensor.strides.begin());
  if (shape[0] == 0) tensor.data = nullptr;  // As PyTorch hands over an empty tensor.
  return tensor;
}

void Array::set_all(std::int64_t first, float value) const {
  for_each_under(*this, first,
                 [&](std::int64_t place) { store_float(memory->host(), dtype, place, value); });
}

std::vector<std::int64_t> Array::integers() const {
  std::vector<std::int64_t> values(shape[0]);
  for (int i = 0; i < shape[0]; ++i) {
    const std::byte* const from = memory->host() + at({i}) * dtype_size(dtype);
    std::memcpy(&values[i], from, dtype_size(dtype));
    if (dtype == DType::kInt32) values[i] = static_cast<std::int32_t>(values[i]);
  }
  return values;
}

void Array::set_integers(const std::vector<std::int64_t>& values) const {
  static_assert(std::endian::native == std::endian::little);
  for (int i = 0; i < shape[0]; ++i) {
    std::memcpy(memory->host() + at({i}) * dtype_size(dtype), &values.at(i), dtype_size(dtype));
  }
}

bool Array::accept(std::int64_t first) const {
  if (dtype == DType::kFloat32) return accept_as<std::uint32_t>(*this, first, 0x7F800000);
  return accept_as<std::uint16_t>(*this, first, dtype == DType::kBFloat16 ? 0x7F80 : 0x7C00);
}

}  // namespace dropforge::test
