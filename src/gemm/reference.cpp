#include "gemm/reference.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace dropforge::gemm {
namespace {

/// A thread decodes kColumns columns of kSide rows of each operand at a time.
constexpr int kSide = 64;
constexpr int kColumns = 256;

struct Patch {
  int batch;
  int row;
  int rows;
  int column;
  int columns;
};

void decode(const Matrix& m, const Patch& at, double* values) {
  for (int i = 0; i < at.rows; ++i) {
    for (int j = 0; j < at.columns;) {
      const int k = at.column + j;
      const double scale = m.scale(at.batch, at.row + i, k);
      const int end = j + std::min(at.columns - j, m.block_columns - k % m.block_columns);
      for (; j < end; ++j) {
        values[i * kColumns + j] = scale * m.unscaled(at.batch, at.row + i, at.column + j);
      }
    }
  }
}

void decode(const Activations& a, const Patch& at, double* values) {
  if (a.is_quantized) return decode(a.quantized, at, values);
  for (int i = 0; i < at.rows; ++i) {
    for (int j = 0; j < at.columns; ++j) {
      values[i * kColumns + j] = a.dense.value(at.batch, at.row + i, at.column + j);
    }
  }
}

double dot(const double* x, const double* y, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int k = 0; k < count; ++k) sum += x[k] * y[k];
  return sum;
}

class Worker {
 public:
  explicit Worker(const Params& p) : p_(p) {}

  void run(int l, int token, int row) {
    const int tokens = std::min(kSide, p_.out.extent.rows - token);
    const int rows = std::min(kSide, p_.b.extent.rows - row);
    std::ranges::fill(sums_, 0.0);
    for (int k = 0; k < p_.b.extent.columns; k += kColumns) {
      const int columns = std::min(kColumns, p_.b.extent.columns - k);
      decode(p_.a, {l, token, tokens, k, columns}, a_.data());
      decode(p_.b, {l, row, rows, k, columns}, b_.data());
      for (int m = 0; m < tokens; ++m) {
        for (int n = 0; n < rows; ++n) {
          sums_[m * kSide + n] += dot(&a_[m * kColumns], &b_[n * kColumns], columns);
        }
      }
    }
    for (int m = 0; m < tokens; ++m) {
      const auto linear = [&](int n) {
        return sums_[m * kSide + n] * p_.a.factor(l) * p_.b.factor(l, row + n) +
               p_.bias_of(l, row + n);
      };
      const int width = p_.gated ? 2 : 1;
      for (int n = 0; n < rows; n += width) {
        const double y = p_.gated ? gated_product(linear(n), linear(n + 1)) : linear(n);
        p_.out.set(l, token + m, (row + n) / width, static_cast<float>(y));
      }
    }
  }

 private:
  const Params& p_;
  std::vector<double> a_ = std::vector<double>(kSide * kColumns);
  std::vector<double> b_ = std::vector<double>(kSide * kColumns);
  std::vector<double> sums_ = std::vector<double>(kSide * kSide);
};

}  // namespace

void run_reference(const Params& p) {
  const std::int64_t row_tiles = divide_up(p.b.extent.rows, kSide);
  const std::int64_t token_tiles = divide_up(p.out.extent.rows, kSide);
  const std::int64_t tiles = p.b.extent.batch * token_tiles * row_tiles;
#pragma omp parallel if (tiles > 1)
  {
    Worker worker(p);
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < tiles; ++i) {
      worker.run(static_cast<int>(i / row_tiles / token_tiles),
                 static_cast<int>(i / row_tiles % token_tiles) * kSide,
                 static_cast<int>(i % row_tiles) * kSide);
    }
  }
}

}  // namespace dropforge::gemm
