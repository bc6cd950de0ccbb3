// Every instance of the kernel in every kind of team, on shapes that suit the sanitizers. Without a
// card, the teams that it would have are played on the CPU, a thread at a time.
#include <any>
#include <cmath>
#include <vector>

#include "rowwise/args.h"
#include "rowwise/run.h"
#include "support/array.h"
#include "support/random.h"

namespace dropforge::rowwise {
namespace {

using test::Array;
using test::Target;

/// One thread of a card's team. A job is played twice: first only as far as `total`, to find it.
struct PlayedTeam {
  using Sum = float;
  struct Stop {};

  int rank;
  int size;
  bool adding;
  std::any& sum;

  static void await() {}
  static void hint(const void* /*from*/, int /*bytes*/) {}

  template <class T>
  T total(T x) const {
    if (!adding) return std::any_cast<T>(sum);
    sum = sum.has_value() ? std::any_cast<T>(sum) + x : x;
    throw Stop{};
  }
};

template <class Params>
void play(const Params& p) {
  p.choose([&]<class Job>(Job) {
    for (int job = 0; job < p.teams.jobs; ++job) {
      std::any sum;
      for (const bool adding : {true, false}) {
        for (int rank = 0; rank < p.teams.size && (adding || sum.has_value()); ++rank) {
          try {
            Job::run(p, job, PlayedTeam{rank, p.teams.size, adding, sum});
          } catch (const PlayedTeam::Stop&) {
          }
        }
      }
    }
  });
}

class Teamwork : public test::TargetTest {
 protected:
  static constexpr int kRows = 3;

  /// Calls `test` for each dtype, and for widths from one thread's to more than a team holds.
  template <class Test>
  void for_each_shape(Test test) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const int width : {1, 13, 128, 1000, 2563, 8203, 33000}) {
        SCOPED_TRACE(testing::Message() << dtype_name(dtype) << ", width " << width);
        dtype_ = dtype;
        width_ = width;
        test();
      }
    }
  }

  /// Rows with a gap after each, which keeps them aligned if their width does.
  Array rows() { return rows(dtype_); }

  Array rows(DType dtype) {
    Array x = Array::make(device(), dtype, {kRows, width_}, {width_ + 8, 1});
    for (int i = 0; i < kRows * width_; ++i) x.set({i / width_, i % width_}, 2 * random_.normal());
    x.memory->upload();
    return x;
  }

  template <class Params>
  static void perform(const Params& p) {
    GetParam() == Target::kCpu ? play(p) : run(p, device(), nullptr);
  }

  /// Each value is the nearest to wanted(row, column), but for fp32's errors, and no other changed.
  template <class Wanted>
  static void expect(const Array& out, Wanted wanted) {
    out.memory->download();
    const double bound = out.dtype == DType::kFloat32 ? 1e-5 : 0x1p-8 + 1e-5;
    for (int row = 0; row < out.shape[0]; ++row) {
      for (int column = 0; column < out.shape[1]; ++column) {
        const double value = wanted(row, column);
        ASSERT_NEAR(out.result({row, column}), value, bound * std::abs(value) + 2e-6)
            << "at " << row << ", " << column;
      }
    }
    for (int row = 0; row < out.shape[0]; ++row) EXPECT_TRUE(out.accept(row));
    EXPECT_EQ(out.memory->first_change(), std::nullopt);
  }

  static Device device() { return test::device_of(GetParam()); }

  DType dtype_ = DType::kFloat32;
  int width_ = 0;
  test::Random random_{0};
};
DROPFORGE_ON_BOTH_DEVICES(Teamwork);

TEST_P(Teamwork, Activate) {
  for_each_shape([&] {
    const Array x = rows(), up = rows();
    perform(plan(ActivateArgs{.x = *x.on_device(), .up = up.on_device(), .out = *x.on_device()}));
    expect(x, [&](int row, int column) {
      const double gate = x.get({row, column});
      return gate / (1 + std::exp(-gate)) * up.get({row, column});
    });
  });
}

TEST_P(Teamwork, Norm) {
  for (const int variant : {0, 1, 2, 3}) {
    const bool adds = variant % 2 == 1, alike = variant < 2;
    for_each_shape([&] {
      const DType other = dtype_ == DType::kFloat32 ? DType::kFloat16 : DType::kFloat32;
      const Array x = rows(), residual = adds ? rows() : Array{};
      const Array scale = rows(alike ? dtype_ : other);
      perform(plan(NormArgs{.x = *x.on_device(),
                            .out = *x.on_device(),
                            .residual = residual.on_device(),
                            .sum_out = residual.on_device(),
                            .scale = scale.on_device()}));
      const auto sum = [&](int row, int column) -> double {
        return x.get({row, column}) + (adds ? residual.get({row, column}) : 0);
      };
      std::vector<double> squares(kRows);
      std::vector<double> sums;
      for (int i = 0; i < kRows * width_; ++i) {
        sums.push_back(sum(i / width_, i % width_));
        squares[i / width_] += sums.back() * sums.back();
      }
      expect(x, [&](int row, int column) {
        return sums[row * width_ + column] / std::sqrt(squares[row] / width_ + 1e-6) *
               (1 + scale.get({row, column}));
      });
      if (adds) expect(residual, [&](int row, int column) { return sums[row * width_ + column]; });
    });
  }
}

TEST_P(Teamwork, Loss) {
  for (const float smoothing : {0.0F, 0.25F}) {
    for_each_shape([&] {
      const Array logits = rows(), labels = Array::make(device(), DType::kInt64, {kRows}, {1});
      const std::vector<std::int64_t> classes{width_ - 1, -100, width_ / 2};
      labels.set_integers(classes);
      const Array loss = Array::make(device(), DType::kFloat32, {1, 1}, {1, 1});
      test::Memory workspace(device(), 1024);
      for (test::Memory* memory : {labels.memory.get(), loss.memory.get(), &workspace}) {
        memory->upload();
      }
      const LossPlan planned = plan(
          LossArgs{.logits = *logits.on_device(),
                   .labels = *labels.on_device(),
                   .loss = Tensor::contiguous(loss.on_device()->data, loss.dtype, {}, device()),
                   .smoothing = smoothing},
          {workspace.on_device(), 1024});
      perform(planned.rows);
      perform(*planned.total);

      double total = 0;
      for (const int row : {0, 2}) {
        double powers = 0, sum = 0;
        for (int column = 0; column < width_; ++column) {
          powers += std::exp(double{logits.get({row, column})});
          sum += logits.get({row, column});
        }
        total += std::log(powers) - (1 - smoothing) * logits.get({row, classes[row]}) -
                 smoothing * sum / width_;
      }
      expect(loss, [&](int /*row*/, int /*column*/) { return total / 2; });
    });
  }
}

// Each other class is too unlikely to change a float of 1, but together they are the whole loss.
TEST_P(Teamwork, ALossNearZeroKeepsItsDigits) {
  constexpr int kClasses = 128256;
  const Array logits = Array::make(device(), DType::kBFloat16, {kRows, kClasses}, {kClasses, 1});
  const Array labels = Array::make(device(), DType::kInt64, {kRows}, {1});
  const Array loss = Array::make(device(), DType::kFloat32, {kRows}, {1});
  const std::vector<std::int64_t> classes{0, 4099, kClasses - 1};
  const std::vector<float> leads{17, 19, 30};
  labels.set_integers(classes);
  for (int i = 0; i < kRows * kClasses; ++i) logits.set({i / kClasses, i % kClasses}, 0);
  for (int row = 0; row < kRows; ++row) logits.set({row, classes[row]}, leads[row]);
  for (const Array* array : {&logits, &labels, &loss}) array->memory->upload();
  for (const float scale : {1.0F, 0.9375F}) {
    const LossArgs args{.logits = *logits.on_device(),
                        .labels = *labels.on_device(),
                        .loss = *loss.on_device(),
                        .reduction = Reduction::kNone,
                        .logit_scale = scale};
    perform(plan(args, {}).rows);
    loss.memory->download();
    for (int row = 0; row < kRows; ++row) {
      const double wanted = std::log1p((kClasses - 1) * std::exp(double{-scale * leads[row]}));
      EXPECT_NEAR(loss.result({row}), wanted, 1e-5 * wanted) << "row " << row << " at " << scale;
    }
  }
}

}  // namespace
}  // namespace dropforge::rowwise
