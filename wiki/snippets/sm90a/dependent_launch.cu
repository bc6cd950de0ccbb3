// A chain of small kernels, y = weight * x, each on the output of the one before. They are launched
// in the ordinary way, where the two griddepcontrol instructions do nothing, and as dependents.

#include "harness.h"

namespace snippets::dependent_launch {

constexpr int kLength = 32768, kLayers = 16;

/// No kernel in flight may write `weight`.
__global__ void scale(const float* x, const float* weight, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float w = weight[i];                  // overlaps the kernel before
  cudaGridDependencySynchronize();            // griddepcontrol.wait
  cudaTriggerProgrammaticLaunchCompletion();  // griddepcontrol.launch_dependents
  y[i] = w * x[i];
}

void launch_chain(const float* x, const float* weights, float* y, bool dependent) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = dependent;
  const cudaLaunchConfig_t config{
      .gridDim = kLength / 256, .blockDim = 256, .attrs = &overlap, .numAttrs = 1};
  for (int layer = 0; layer < kLayers; ++layer) {
    cudaLaunchKernelEx(&config, scale, x, weights + layer * kLength, y + layer * kLength);
    x = y + layer * kLength;
  }
}

void run() {
  Trial trial;
  const auto x = trial.random<float>(kLength);
  const auto weights = trial.random<float>(kLayers * kLength, 0.5, 1.5);
  const auto y = trial.output<float>(kLayers * kLength, 0, [&](size_t i) {
    float value = x.host[i % kLength];
    for (size_t j = i % kLength; j <= i; j += kLength) value *= weights.host[j];
    return value;
  });
  trial.run("16 ordinary launches",
            [&] { launch_chain(x.device(), weights.device(), y.device(), false); });
  trial.run("16 dependent launches",
            [&] { launch_chain(x.device(), weights.device(), y.device(), true); });
}

const Program program("dependent_launch", run);

}  // namespace snippets::dependent_launch
