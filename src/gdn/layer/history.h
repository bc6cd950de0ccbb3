// What the convolution reads and writes for one sequence, on any device.
//
// Inputs have positions: the sequence's tokens count from 0, and its history from -1 down. A
// backend supplies some `Channels`, which move and combine inputs by position:
//
//   open(x, history)              takes a copy of the history, which is zeros if it has no data
//   copy(position, to, column)    stores one input
//   convolve(window, out, token)  stores one output
//   zero(out, token)
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "gdn/checkpoints.h"
#include "gdn/drafts.h"
#include "gdn/layer/params.h"

namespace dropforge::gdn {

/// The positions that one output combines, the newest first.
struct Window {
  int at[kMaxConvWidth];  // NOLINT(modernize-avoid-c-arrays)
};

/// One span of the batch. Call save_histories and then write_outputs, which goes backwards: in that
/// order no input is overwritten while it is needed, even if the output is x itself.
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

  template <class Channels>
  DROPFORGE_HOST_DEVICE void save_histories(Channels& channels) const {
    if (!slots_.live) return;
    const bool resumes = slots_.source != kNoSlot && p_.source.data != nullptr;
    channels.open(x_, resumes ? p_.source.from(slots_.source, first_column_) : Sheets{});
    const int history = p_.width - 1;

    // One loop for every kind of save keeps a kernel's code short.
    CheckpointCursor checkpoints(n_, length_);
    const std::int64_t row = p_.windows.rows.at(n_, n_);
    int windows = row >= 0 && row < p_.windows.row_count ? least(length_, p_.windows.tokens) : 0;
    for (bool last = false; !last;) {
      Save save{};
      if (windows > 0) {
        --windows;
        save = {p_.windows.first.from(row).skip(windows * p_.windows.token_stride), windows,
                history};
      } else if (const auto [position, slot] = checkpoints.next(batch_); slot != kNoSlot) {
        if (p_.checkpoints.data != nullptr)
          save = {p_.checkpoints.from(slot), position - 1, history};
      } else {
        save = final_save();
        last = true;
      }
      for (int column = save.columns - 1, position = save.newest; column >= 0; --column) {
        channels.copy(position, save.to, column);
        position = before(position);
      }
    }
  }

  /// A live sequence writes only its first `reach` tokens.
  template <class Channels>
  DROPFORGE_HOST_DEVICE void write_outputs(Channels& channels, int reach) const {
    if (!slots_.live) {
      for (int t = 0; t < length_ && p_.zeroes_padding; ++t) channels.zero(out_, t);
      return;
    }
    for (int t = least(length_, reach) - 1; t >= 0; --t) {
      Window window{{t}};
      for (int i = 1; i < kMaxConvWidth && i < p_.width; ++i)
        window.at[i] = before(window.at[i - 1]);
      channels.convolve(window, out_, t);
    }
  }

 private:
  /// The input at `newest` and those before it go to the first `columns` of `to`.
  struct Save {
    Sheets to;
    int newest;
    int columns;
  };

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

  [[nodiscard]] DROPFORGE_HOST_DEVICE Save final_save() const {
    if (slots_.target == kNoSlot || p_.target.data == nullptr) return {};
    const Sheets to = p_.target.from(slots_.target);
    if (!rolls()) return {to, length_ - 1, p_.width - 1};
    const int kept = least(length_, p_.state_columns - (p_.width - 1) + 1);
    return {to, kept - 1, length_ > 0 ? p_.width - 2 + kept : 0};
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
