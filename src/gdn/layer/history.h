// What the convolution reads and writes for one sequence, on any device.
//
// Inputs have positions: the sequence's tokens count from 0, and its history from -1 down. A
// backend supplies some `Channels`, which hold a window of the latest inputs:
//
//   width()
//   for_history(f)   calls f(0) to f(W - 2)
//   recall(i, from)  sets the input that is i before the latest, to zeros if `from` is absent
//   step(x, out)     takes a new input, and stores the output
//   save(count, to)  stores the latest inputs in that many columns, oldest first
//   zero(out)
//
// Each Sheets starts at the column that is meant.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/checkpoints.h"
#include "gdn/drafts.h"
#include "gdn/layer/params.h"

namespace dropforge::gdn {

/// One span of the batch. Unless it is a tree, its output may be x itself.
class ConvSequence {
 public:
  DROPFORGE_HOST_DEVICE ConvSequence(const Params& batch, const ConvParams& p, int n,
                                     const Sequence& span)
      : batch_(batch), p_(p), n_(n), length_(span.end - span.begin), slots_(span.slots) {
    const bool packed = batch.offsets.data != nullptr;
    x_ = packed ? p.x.from(0, span.begin) : p.x.from(n);
    out_ = packed ? p.out.from(0, span.begin) : p.out.from(n);
    if (rolls() && slots_.live) find_accepted();
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE const Sheets& x() const { return x_; }
  [[nodiscard]] DROPFORGE_HOST_DEVICE int live_tokens() const { return slots_.live ? length_ : 0; }

  /// Of a live sequence's outputs, only the first `reach` are written. Drafts need them all.
  template <class Channels>
  DROPFORGE_HOST_DEVICE void run(Channels& channels, int reach) const {
    if (!slots_.live) {
      for (int t = 0; t < length_ && p_.zeroes_padding; ++t) channels.zero(out_.from(0, t));
      return;
    }
    if (p_.checkpoints.exists()) save_checkpoints(channels);
    const int history = channels.width() - 1;
    const bool writes = slots_.target != kNoSlot && p_.target.exists();
    const Sheets target = p_.target.from(slots_.target);
    const int rolled = writes && rolls() ? p_.state_columns - history + 1 : 0;
    const std::int64_t row = p_.windows.tokens > 0 ? p_.windows.rows.at(n_, n_) : -1;
    const int windows = row >= 0 && row < p_.windows.row_count ? p_.windows.tokens : 0;
    Sheets window = p_.windows.first.from(windows > 0 ? row : 0);

    recall_initial(channels);
    for (int t = 0; t < least(length_, reach); ++t, window.data += p_.windows.token_bytes) {
      if (const int parent = before(t); parent != t - 1) recall(channels, parent);
      channels.step(x_.from(0, t), out_.from(0, t));
      if (t < windows) channels.save(history, window);
      if (t == 0 && rolled > 0) channels.save(history, target);
      if (t > 0 && t < rolled) channels.save(1, target.from(0, history - 1 + t));
    }
    if (!writes || rolls()) return;
    if (reach < length_) recall(channels, length_ - 1);
    channels.save(history, target);
  }

 private:
  DROPFORGE_HOST_DEVICE static int least(int a, int b) { return a < b ? a : b; }

  /// Whether the state keeps the drafts too, and the next call says how many were accepted.
  [[nodiscard]] DROPFORGE_HOST_DEVICE bool rolls() const {
    return batch_.drafts.accepted.data != nullptr;
  }

  DROPFORGE_HOST_DEVICE void find_accepted() {
    if (p_.slot_is_in_drafts) {
      const std::int64_t slot =
          named_slot(batch_, batch_.source, batch_.drafts.slots.at(n_, 0, kNoSlot));
      slots_ = {slot, slot, slot != kNoSlot && verified_slots(batch_, n_, slots_).live};
    }
    const std::int64_t accepted = batch_.drafts.accepted.at(n_, 0);
    slots_.live = slots_.live && accepted > 0 && accepted - 1 <= p_.state_columns - (p_.width - 1);
    if (slots_.live) first_column_ = static_cast<int>(accepted - 1);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE int before(int position) const {
    return position > 0 ? parent_of(batch_, n_, position) : position - 1;
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Sheets initial(int column) const {
    Sheets history = p_.source.from(slots_.source, first_column_ + column);
    if (slots_.source == kNoSlot) history.element_bytes = 0;
    return history;
  }

  template <class Channels>
  DROPFORGE_HOST_DEVICE void recall_initial(Channels& channels) const {
    const int history = channels.width() - 1;
    channels.for_history([&](int i) { channels.recall(i, initial(history - 1 - i)); });
  }

  /// Makes the input at `position` the latest.
  template <class Channels>
  DROPFORGE_HOST_DEVICE void recall(Channels& channels, int position) const {
    const int history = channels.width() - 1;
    channels.for_history([&](int i) {
      channels.recall(i, position < 0 ? initial(history + position) : x_.from(0, position));
      position = before(position);
    });
  }

  template <class Channels>
  DROPFORGE_HOST_DEVICE void save_checkpoints(Channels& channels) const {
    CheckpointCursor cursor(n_, length_);
    for (Checkpoint next = cursor.next(batch_); next.slot != kNoSlot; next = cursor.next(batch_)) {
      recall(channels, next.position - 1);
      channels.save(channels.width() - 1, p_.checkpoints.from(next.slot));
    }
  }

  const Params& batch_;
  const ConvParams& p_;
  int n_;
  int length_;
  Slots slots_;
  int first_column_ = 0;
  Sheets x_, out_;
};

}  // namespace dropforge::gdn
