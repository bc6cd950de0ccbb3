// What the Hopper programs share: arrays, a check against the host, and a timer.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace snippets {

using bf16 = __nv_bfloat16;

/// Makes `main` know a program by its name.
struct Program {
  Program(const char* name, void (*run)());
};

int multiprocessors();
uint32_t random_bits();
float uniform(float low, float high);
/// Fails the program with `message` unless `condition` holds.
void require(bool condition, const std::string& message);

/// Bytes on the host, and their copies on the device.
struct Buffer {
  struct Free {
    void operator()(std::byte* memory) const;
  };

  std::vector<std::byte> host;
  std::unique_ptr<std::byte, Free> device;
  size_t stride = 0;
  size_t turn = 0;  ///< the copy that the call being recorded is to use

  [[nodiscard]] void* copy(size_t index) const { return device.get() + index * stride; }
};

template <class T>
struct Array {
  std::span<T> host;  ///< an input's values, or an output's after a run
  const Buffer* buffer;

  template <class As = T>
  [[nodiscard]] As* device() const {
    return static_cast<As*>(buffer->copy(buffer->turn));
  }
};

/// One problem, and the ways to solve it. Make all its arrays before the first run.
class Trial {
 public:
  /// What an output holds at an index; NaN where nothing may be written.
  using Reference = std::function<double(size_t)>;

  template <class T, class Draw>
  Array<T> input(size_t count, Draw draw) {
    const Array<T> array = add<T>(count);
    for (T& value : array.host) value = draw();
    return array;
  }

  template <class T>
  Array<T> random(size_t count, float low = -1, float high = 1) {
    return input<T>(count, [&] { return T(uniform(low, high)); });
  }

  /// Starts as zeros.
  template <class T>
  Array<T> workspace(size_t count) {
    return add<T>(count);
  }

  /// A value may be off by `tolerance` times its own size plus the typical one. With no reference,
  /// the check is left to the program.
  template <class T>
  Array<T> output(size_t count, double tolerance = 0, const Reference& reference = {}) {
    const Array<T> array = add<T>(count);
    const auto result = [values = array.host](size_t i) { return static_cast<float>(values[i]); };
    outputs_.push_back({&buffers_.back(), count, tolerance, reference, result});
    return array;
  }

  /// Records `launch` in a graph, times that if the user asked, and checks one more replay.
  void run(const std::string& variant, const std::function<void()>& launch);

 private:
  struct Output {
    Buffer* buffer;
    size_t count;
    double tolerance;
    Reference reference;
    std::function<float(size_t)> result;
    std::vector<std::pair<size_t, double>> samples;

    void check(const std::string& variant);
  };

  template <class T>
  Array<T> add(size_t count) {
    Buffer& buffer = buffers_.emplace_back();
    buffer.host.resize(count * sizeof(T));
    return {{reinterpret_cast<T*>(buffer.host.data()), count}, &buffer};
  }

  void upload();

  std::deque<Buffer> buffers_;
  std::vector<Output> outputs_;
  size_t copies_ = 0;
};

}  // namespace snippets
