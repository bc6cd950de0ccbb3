// The inner loop of the products on the CPU.
#pragma once

namespace dropforge::gemm {

inline double dot(const double* x, const double* y, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int k = 0; k < count; ++k) sum += x[k] * y[k];
  return sum;
}

}  // namespace dropforge::gemm
