#include "gemm/dense/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "core/integers.h"
#include "gemm/dot.h"

namespace dropforge::dense {
namespace {

/// A thread widens kColumns columns of kSide rows of each operand at a time.
constexpr int kSide = 64;
constexpr int kColumns = 256;

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kSigmoid: return 1 / (1 + std::exp(-x));
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kReluSquared: return x < 0 ? 0 : x * x;
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::kGeluTanh: break;
  }
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

struct Tile {
  int row;
  int column;
  int rows;
  int columns;
};

class Worker {
 public:
  explicit Worker(const Params& p) : p_(p) {}

  void run(const Tile& tile) {
    sum(tile, p_.b, sums_);
    if (p_.gated) sum(tile, p_.gate, gates_);
    for (int m = 0; m < tile.rows; ++m) {
      for (int n = 0; n < tile.columns; ++n) {
        const int i = m * kSide + n;
        const int row = tile.row + m;
        const int column = tile.column + n;
        const double y = p_.gated ? gated(gates_[i], sums_[i]) : plain(sums_[i], row, column);
        store_float(p_.out.data, p_.out.dtype, p_.out.at(row, column), static_cast<float>(y));
      }
    }
  }

 private:
  [[nodiscard]] double plain(double sum, int row, int column) const {
    const double old = p_.beta == 0 ? 0 : p_.out.value(row, column);
    return p_.alpha * sum + p_.bias_of(column) + p_.beta * old;
  }

  [[nodiscard]] double gated(double gate, double up) const {
    const auto stored = [&](double x) -> double {
      return round_to(p_.out.dtype, static_cast<float>(x));
    };
    return stored(activated(p_.activation, stored(p_.alpha * gate))) * stored(p_.alpha * up);
  }

  void sum(const Tile& tile, const Matrix& weights, std::vector<double>& sums) {
    std::ranges::fill(sums, 0.0);
    for (int k = 0; k < p_.a.columns; k += kColumns) {
      const int count = std::min(kColumns, p_.a.columns - k);
      for (int m = 0; m < tile.rows; ++m) {
        for (int j = 0; j < count; ++j) a_[m * kColumns + j] = p_.a.value(tile.row + m, k + j);
      }
      for (int n = 0; n < tile.columns; ++n) {
        for (int j = 0; j < count; ++j) b_[j] = weights.value(tile.column + n, k + j);
        for (int m = 0; m < tile.rows; ++m) {
          sums[m * kSide + n] += gemm::dot(&a_[m * kColumns], b_.data(), count);
        }
      }
    }
  }

  const Params& p_;
  std::vector<double> a_ = std::vector<double>(kSide * kColumns);
  std::vector<double> b_ = std::vector<double>(kColumns);
  std::vector<double> sums_ = std::vector<double>(kSide * kSide);
  std::vector<double> gates_ = std::vector<double>(kSide * kSide);
};

}  // namespace

void run_reference(const Params& p) {
  const std::int64_t across = ceil_div(p.out.columns, kSide);
  const std::int64_t tiles = across * ceil_div(p.out.rows, kSide);
#pragma omp parallel if (tiles > 1)
  {
    Worker worker(p);
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < tiles; ++i) {
      const int row = static_cast<int>(i / across) * kSide;
      const int column = static_cast<int>(i % across) * kSide;
      worker.run({row, column, std::min(kSide, p.out.rows - row),
                  std::min(kSide, p.out.columns - column)});
    }
  }
}

}  // namespace dropforge::dense
