#include "gemm/reference.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "gemm/dot.h"

namespace dropforge::gemm {
namespace {

/// A thread decodes kColumns columns of kSide rows of each operand at a time.
constexpr int kSide = 64;
constexpr int kColumns = 256;

/// Some columns of one row.
struct Piece {
  int batch;
  int row;
  int column;
  int columns;
};

void decode(const Matrix& m, const Piece& at, double* values) {
  for (int j = 0; j < at.columns;) {
    const int k = at.column + j;
    const double scale = m.scale(at.batch, at.row, k);
    const int end = j + std::min(at.columns - j, m.block_columns - k % m.block_columns);
    for (; j < end; ++j) values[j] = scale * m.unscaled(at.batch, at.row, at.column + j);
  }
}

void decode(const Dense& m, const Piece& at, double* values) {
  for (int j = 0; j < at.columns; ++j) values[j] = m.value(at.batch, at.row, at.column + j);
}

/// Up to kSide rows of `out` that have one expert.
struct Share {
  int expert;
  std::vector<int> rows;
};

std::vector<Share> share_out(const Grouping& g, int experts) {
  std::vector<Share> shares;
  std::vector<std::int64_t> open(experts, -1);
  for (int i = 0; i < g.runs; ++i) {
    const Run run = g.run(i);
    for (int place = run.begin; place < run.end; ++place) {
      const int row = g.row(run.expert, place);
      if (row == kNoRow) continue;
      std::int64_t& last = open[run.expert];
      if (last < 0 || shares[last].rows.size() == kSide) {
        last = std::ssize(shares);
        shares.push_back({run.expert, {}});
      }
      shares[last].rows.push_back(row);
    }
  }
  return shares;
}

class Worker {
 public:
  Worker(const Params& p, const Grouping& g) : p_(p), g_(g) {}

  void run(const Share& share, int first) {
    const int rows = std::min(kSide, p_.b.extent.rows - first);
    sum(share, first, rows);
    const int l = g_.batch(share.expert);
    for (int m = 0; m < std::ssize(share.rows); ++m) {
      const auto linear = [&](int n) {
        const int row = g_.weight_row(first + n, p_.b.extent.rows);
        return sums_[m * kSide + n] * g_.input_weight(share.rows[m]) * p_.a.factor(l) *
                   p_.b.factor(share.expert, row) +
               p_.bias_of(share.expert, row);
      };
      const int width = p_.gated ? 2 : 1;
      for (int n = 0; n < rows; n += width) {
        const double y = p_.gated ? g_.gated(linear(n), linear(n + 1)) : linear(n);
        p_.out.set(l, share.rows[m], (first + n) / width, static_cast<float>(y));
      }
    }
  }

 private:
  void sum(const Share& share, int first, int rows) {
    const auto tokens = static_cast<int>(share.rows.size());
    std::ranges::fill(sums_, 0.0);
    for (int k = 0; k < p_.b.extent.columns; k += kColumns) {
      const int columns = std::min(kColumns, p_.b.extent.columns - k);
      for (int m = 0; m < tokens; ++m) {
        const Piece at{g_.batch(share.expert), share.rows[m] / g_.top_k, k, columns};
        double* to = &a_[m * kColumns];
        p_.a.is_quantized ? decode(p_.a.quantized, at, to) : decode(p_.a.dense, at, to);
      }
      for (int n = 0; n < rows; ++n) {
        const Piece at{share.expert, g_.weight_row(first + n, p_.b.extent.rows), k, columns};
        p_.has_plain_b() ? decode(p_.plain_b, at, b_.data()) : decode(p_.b, at, b_.data());
        for (int m = 0; m < tokens; ++m) {
          sums_[m * kSide + n] += dot(&a_[m * kColumns], b_.data(), columns);
        }
      }
    }
  }

  const Params& p_;
  const Grouping& g_;
  std::vector<double> a_ = std::vector<double>(kSide * kColumns);
  std::vector<double> b_ = std::vector<double>(kColumns);
  std::vector<double> sums_ = std::vector<double>(kSide * kSide);
};

}  // namespace

void run_reference(const Params& p, const Grouping& g) {
  const std::vector<Share> shares = share_out(g, p.b.extent.batch);
  const std::int64_t row_tiles = divide_up(p.b.extent.rows, kSide);
  const std::int64_t tiles = std::ssize(shares) * row_tiles;
#pragma omp parallel if (tiles > 1)
  {
    Worker worker(p, g);
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < tiles; ++i) {
      worker.run(shares[i / row_tiles], static_cast<int>(i % row_tiles) * kSide);
    }
  }
}

}  // namespace dropforge::gemm
