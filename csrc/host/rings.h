// The ring buffers through which a device tells the host that work on a channel has started or ended.
//
// A work is NCCL's unit of what a kernel does on one channel: usually one collective, or a send with its receive.
// The device writes each work's number and time to a slot. If the host falls a whole ring behind, the device
// overwrites slots that were not yet read, which is called an overrun.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace ncclprof::host {

// A ring has one writer and one reader. The layout is NCCL's, so a GPU can write it in pinned memory.
class Ring {
 public:
  static constexpr uint64_t kSlots = 64;

  struct Reading {
    uint64_t timestamp;
    bool overrun;  // The timestamp is, or may be, a later work's.
  };

  // Publishes a work. Works are numbered from 1 and written in order, with timestamps that never decrease.
  void write(uint64_t work, uint64_t timestamp) {
    Slot& slot = slots_[work % kSlots];
    slot.timestamp.store(timestamp, std::memory_order_release);
    slot.counter.store(work, std::memory_order_release);
  }

  // Returns whether the device has written this work. A later work may since have overwritten it.
  [[nodiscard]] bool has(uint64_t work) const {
    return slots_[work % kSlots].counter.load(std::memory_order_acquire) >= work;
  }

  // Reads a work's timestamp. Call it only after `has(work)` has returned true.
  [[nodiscard]] Reading read(uint64_t work) const {
    const Slot& slot = slots_[work % kSlots];
    const Slot& previous = slots_[(work - 1) % kSlots];
    const uint64_t timestamp = slot.timestamp.load(std::memory_order_acquire);
    // A writer that is a whole ring ahead may have replaced this slot's timestamp, but not yet its counter. If so, it
    // has already rewritten the previous slot, with a time no later than the one that was just read.
    const bool is_torn = previous.counter.load(std::memory_order_acquire) > work &&
                         timestamp >= previous.timestamp.load(std::memory_order_acquire);
    return {timestamp, is_torn || slot.counter.load(std::memory_order_acquire) > work};
  }

 private:
  struct Slot {
    std::atomic<uint64_t> counter{0};
    std::atomic<uint64_t> timestamp{0};
  };
  static_assert(sizeof(Slot) == 16 && std::atomic<uint64_t>::is_always_lock_free);

  std::array<Slot, kSlots> slots_;
};

struct ChannelRings {
  Ring started;
  Ring completed;
};

// A set of channels, with one bit for each.
using Channels = uint64_t;
constexpr int kMaxChannels = 64;

template <class Visit>
void for_each_channel(Channels channels, Visit visit) {
  for (; channels != 0; channels &= channels - 1) {
    visit(static_cast<uint8_t>(__builtin_ctzll(channels)));
  }
}

constexpr Channels channel_bit(unsigned channel) { return Channels{1} << channel; }

}  // namespace ncclprof::host
