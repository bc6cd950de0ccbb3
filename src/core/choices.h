// A router's choices, as a backend reads them on a device that holds some of the experts.
#pragma once

#include <cstdint>

#include "core/indices.h"
#include "core/integers.h"

namespace dropforge {

constexpr int kNoExpert = -1;

/// From an expert's id to its place among those that are here.
struct LocalExperts {
  int count = 0;
  int first = 0;  ///< 0 with a map
  Indices map;
  int ids = 0;  ///< that may be here, from `first` on

  [[nodiscard]] DROPFORGE_HOST_DEVICE int of(std::int64_t id) const {
    if (id < first || id - first >= ids) return kNoExpert;
    const std::int64_t place = map.at(id, id - first);
    return place >= 0 && place < count ? static_cast<int>(place) : kNoExpert;
  }
};

/// ids[T, top-k], by slot.
struct SlotIds {
  Indices ids;  ///< Its stride is 1.
  std::int64_t token_stride = 0;
  std::int64_t choice_stride = 0;
  Divisor top_k;

  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t at(int token, int choice) const {
    return ids.at(token * token_stride + choice * choice_stride, kNoExpert);
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE std::int64_t at(int slot) const {
    return at(slot / top_k, slot % top_k);
  }
};

}  // namespace dropforge
