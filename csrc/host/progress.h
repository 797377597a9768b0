// The progress engine polls a communicator's rings, and raises its kernel-channel events, as NCCL's proxy thread
// does.
//
// It knows the device only through the rings, and assumes that the host and the device number the works on a
// channel alike. It keeps a queue of posted operations for each channel, and a pass checks only the next start and
// the next end of each queue. Unlike NCCL's engine, it never stops a channel that it has not started, and it counts
// the timestamps that the device had already overwritten.
//
// host/rings.h explains rings, works and overruns.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "host/fifo.h"
#include "host/rings.h"

namespace ncclprof::host {

class ProgressEngine {
 public:
  struct Counts {
    uint64_t retired = 0;   // Operations that have ended on all their channels.
    uint64_t stopped = 0;   // Channel events that have ended.
    uint64_t overruns = 0;  // Channel events that were reported with a later work's start or end.
  };

  // Channels are numbered in the order of these calls, which only the polling thread may make.
  void add_channel(const ChannelRings* rings) { channels_.push_back({rings}); }

  // Posts an operation, from any thread. It is the next work on each of its channels. On the channels in `shared`
  // it is part of the previous work instead, as when a receive is paired with a send.
  void post(void* parent, Channels channels, Channels shared = 0);

  // Polls once. It calls `events.start_channel(parent, channel, timestamp)`, which returns a handle, for all that
  // has started, and then `events.stop_channel(handle, timestamp)` for all that has ended. Returns whether it
  // raised any event.
  template <class Events>
  bool pass(Events& events) {
    if (has_ready_.load(std::memory_order_acquire)) {
      take_ready();
    }
    const bool started = sweep([&](uint8_t number) { return start_next(events, number); });
    const bool stopped = sweep([&](uint8_t number) { return stop_next(events, number); });
    return started || stopped;
  }

  // Only the polling thread may call these two.
  [[nodiscard]] bool is_idle() const { return busy_ == 0 && !has_ready_.load(std::memory_order_acquire); }
  [[nodiscard]] const Counts& counts() const { return counts_; }

 private:
  // An operation that was posted, and that the polling thread has not yet taken.
  struct Ready {
    void* parent;
    Channels channels;
    Channels shared;
  };
  struct InProgress {
    void* parent;
    Channels open;  // The channels on which the operation has not ended.
  };
  // The part of an operation that runs on one channel.
  struct SubOperation {
    uint64_t base;       // The number of its work on that channel.
    uint64_t operation;  // The operation's number. Operations are numbered in the order of posting.
    void* handle = nullptr;
    bool overrun = false;
  };
  struct Channel {
    const ChannelRings* rings;
    uint64_t n_works = 0;
    Fifo<SubOperation> subs{};
    size_t n_started = 0;  // How many of `subs` have started, from the front.
  };

  // Moves the posted operations into the queues of their channels.
  void take_ready();
  // Removes the first sub-operation of a channel, and forgets the oldest operations if they have ended everywhere.
  void close(uint8_t number);
  InProgress& operation_of(const SubOperation& sub) { return in_progress_[sub.operation - first_in_progress_]; }

  // Calls `step` on each busy channel in turn, until none makes progress. Going round the channels keeps the events
  // in the order of their operations.
  template <class Step>
  bool sweep(Step step) {
    bool any = false;
    for (Channels moving = busy_; moving != 0; any = any || moving != 0) {
      for_each_channel(moving, [&](uint8_t number) { moving &= step(number) ? ~Channels{0} : ~channel_bit(number); });
    }
    return any;
  }

  template <class Events>
  bool start_next(Events& events, uint8_t number) {
    Channel& channel = channels_[number];
    if (channel.n_started == channel.subs.size() || !channel.rings->started.has(channel.subs[channel.n_started].base)) {
      return false;
    }
    SubOperation& sub = channel.subs[channel.n_started++];
    const Ring::Reading reading = channel.rings->started.read(sub.base);
    sub.overrun = reading.overrun;
    sub.handle = events.start_channel(operation_of(sub).parent, number, reading.timestamp);
    return true;
  }

  template <class Events>
  bool stop_next(Events& events, uint8_t number) {
    Channel& channel = channels_[number];
    if (channel.n_started == 0 || !channel.rings->completed.has(channel.subs.front().base)) {
      return false;
    }
    const SubOperation& sub = channel.subs.front();
    const Ring::Reading reading = channel.rings->completed.read(sub.base);
    counts_.overruns += sub.overrun || reading.overrun ? 1 : 0;
    events.stop_channel(sub.handle, reading.timestamp);
    close(number);
    return true;
  }

  std::mutex ready_lock_;
  std::vector<Ready> ready_;
  std::atomic<bool> has_ready_{false};

  std::vector<Channel> channels_;
  Channels busy_ = 0;  // The channels whose queues are not empty.
  Fifo<InProgress> in_progress_;
  uint64_t first_in_progress_ = 0;  // The number of the operation at the front of `in_progress_`.
  Counts counts_;
};

}  // namespace ncclprof::host
