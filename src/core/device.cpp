#include "core/device.h"

#include <string>

#include "dropforge/error.h"

#if DROPFORGE_CUDA
#include <mutex>
#include <vector>

#include "core/cuda_check.h"
#endif

namespace dropforge {

#if DROPFORGE_CUDA

namespace {

constexpr int kOldestCapability = 80;

struct Card {
  std::once_flag asked;
  DeviceFacts facts;
};

int count_or_throw() {
  int driver = 0;  // The runtime would call an absent one too old.
  check_cuda(cudaDriverGetVersion(&driver), "asking for the driver");
  if (driver == 0) throw DeviceError("no NVIDIA driver was found");
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "looking for a CUDA card");
  return count;
}

DeviceFacts ask(int index) {
  cudaDeviceProp card{};
  check_cuda(cudaGetDeviceProperties(&card, index), "reading the card's properties");
  return {card.name, card.major * 10 + card.minor, card.multiProcessorCount, card.l2CacheSize};
}

}  // namespace

int cuda_device_count() noexcept {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

const DeviceFacts& device_facts(int index) {
  static std::vector<Card> cards(count_or_throw());
  if (index < 0 || index >= std::ssize(cards)) {
    throw DeviceError("there is no cuda:" + std::to_string(index) + " among " +
                      std::to_string(cards.size()) + " cards");
  }
  Card& card = cards[index];
  std::call_once(card.asked, [&] { card.facts = ask(index); });
  if (card.facts.compute_capability < kOldestCapability) {
    throw DeviceError(card.facts.name + " is sm_" + std::to_string(card.facts.compute_capability) +
                      ", and Dropforge needs sm_" + std::to_string(kOldestCapability) +
                      " or later");
  }
  return card.facts;
}

DeviceGuard::DeviceGuard(int index) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "asking for the current card");
  // Also when it is current: a new thread has no context yet, and driver functions need one.
  check_cuda(cudaSetDevice(index), "making the card current");
  if (current != index) previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

#else

namespace {

[[noreturn]] void refuse(int index) {
  throw DeviceError("cannot use cuda:" + std::to_string(index) +
                    ": this build of Dropforge is CPU-only");
}

}  // namespace

int cuda_device_count() noexcept { return 0; }
const DeviceFacts& device_facts(int index) { refuse(index); }
DeviceGuard::DeviceGuard(int index) { refuse(index); }
DeviceGuard::~DeviceGuard() {}

#endif

}  // namespace dropforge
