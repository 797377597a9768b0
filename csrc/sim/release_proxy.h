// The work counters of one communicator and the loop that polls them, as a release of NCCL has them.
//
// The GPU and the host each count the work on a channel. The GPU writes its count to a slot when a
// work starts and when it ends. The host's count at the time of a call is that call's base, and the
// poller waits until the slot that the base names has reached the base. Nothing checks that the two
// counts agree. Every defect that this class shows follows from the cases in which they do not.
//
// host::ProgressEngine does the same job without the defects.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <unordered_map>
#include <vector>

#include "host/fifo.h"
#include "host/progress.h"
#include "host/rings.h"
#include "sim/program.h"
#include "sim/release.h"

namespace ncclprof::sim {

class ReleaseProxy {
 public:
  explicit ReleaseProxy(Release release) : release_(release) {}

  // The application makes an eager call, or captures one. `has_channels` says whether the plugin
  // asks for kernel channels at this moment, which then holds for every replay of a capture.
  void call(const Program& program, const Action& action, bool has_channels);
  // NCCL hands an eager kernel or a replay to the poller. `handles` has the plugin's handle for each task.
  void enqueue(const Program& program, const Action& action, bool has_channels, void* const* handles);

  // The GPU starts, or ends, its next work on a channel.
  void start_work(uint8_t number, uint64_t timestamp, bool has_channels);
  void end_work(uint8_t number, uint64_t timestamp, bool has_channels);

  // Polls until nothing moves. If `resumes_between_reads`, the poller had last stopped after it read
  // that a work had not started, and before it read whether that work had ended.
  template <class Events>
  void pass(const Events& events, bool resumes_between_reads) {
    if (resumes_between_reads && release_.proxy_thread_polls()) {
      stop_without_start(events);
    }
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t number = 0; number < channels_.size(); ++number) {
        for (host::Fifo<Poll>& polls : channels_[number].polls) {
          moved = step(events, static_cast<uint8_t>(number), polls) || moved;
        }
      }
    }
  }

  // Returns whether ncclCommDestroy would wait for ever. Call it after the GPU has finished and a last pass is
  // done.
  [[nodiscard]] bool blocks_destroy() const { return release_.proxy_thread_polls() && n_polls_ > 0; }
  [[nodiscard]] const host::ProgressEngine::Counts& counts() const { return counts_; }

 private:
  // A task's base on each of its channels, in the order of the channels.
  using Bases = std::vector<uint64_t>;

  // The host's wait for one task on one channel. `parent` is the task's handle, and `handle` is the channel event's.
  struct Poll {
    void* parent = nullptr;
    uint64_t base = 0;
    bool had_to_wait = false;  // Its work had not started when it was enqueued.
    bool has_started = false;
    bool is_overrun = false;
    void* handle = nullptr;
  };
  struct Counter {
    host::Ring ring;
    uint64_t n_works = 0;
    uint64_t last_written = 0;
  };
  struct Channel {
    Counter started;
    Counter completed;
    uint64_t host_count = 0;
    // Receives have a queue of their own. Only the first poll of each queue makes progress.
    std::array<host::Fifo<Poll>, 2> polls;
    void* last_stopped = nullptr;
  };

  Channel& channel_at(uint8_t number);
  Bases count(const Program& program, int32_t task);
  // Returns the bases with which a task is polled, now that it is being enqueued.
  Bases take_bases(const Program& program, const Action& action, int32_t task);
  void advance(Counter& counter, uint64_t timestamp, bool has_channels) const;
  [[nodiscard]] bool has_reached(const Counter& counter, uint64_t base) const {
    return release_.has_slots() ? counter.ring.has(base) : counter.last_written >= base;
  }

  // Raises the next event of a queue's first poll, if the GPU has got that far. Returns whether it did.
  template <class Events>
  bool step(const Events& events, uint8_t number, host::Fifo<Poll>& polls) {
    if (polls.empty()) {
      return false;
    }
    Channel& channel = channels_[number];
    Poll& poll = polls.front();
    if (!poll.has_started && has_reached(channel.started, poll.base)) {
      const host::Ring::Reading reading = channel.started.ring.read(poll.base);
      poll.has_started = true;
      poll.is_overrun = reading.overrun;
      poll.handle = events.start_channel(poll.parent, number, reading.timestamp);
      return true;
    }
    if (!has_reached(channel.completed, poll.base)) {
      return false;
    }
    stop(events, channel, polls);
    return true;
  }

  template <class Events>
  void stop(const Events& events, Channel& channel, host::Fifo<Poll>& polls) {
    const Poll& poll = polls.front();
    const host::Ring::Reading reading = channel.completed.ring.read(poll.base);
    counts_.overruns += release_.has_slots() && (poll.is_overrun || reading.overrun) ? 1 : 0;
    counts_.stopped += poll.has_started ? 1 : 0;
    // NCCL reuses its structures without clearing them, so a poll that never started has an old handle.
    channel.last_stopped = poll.has_started ? poll.handle : channel.last_stopped;
    events.stop_channel(channel.last_stopped, reading.timestamp);
    polls.pop();
    --n_polls_;
  }

  // Ends a poll whose work both started and ended between the poller's two reads, so that its start is never reported.
  // The poller can be between its two reads of only one channel, so this ends at most one.
  template <class Events>
  void stop_without_start(const Events& events) {
    for (Channel& channel : channels_) {
      for (host::Fifo<Poll>& polls : channel.polls) {
        if (!polls.empty() && polls.front().had_to_wait && !polls.front().has_started &&
            has_reached(channel.completed, polls.front().base)) {
          stop(events, channel, polls);
          return;
        }
      }
    }
  }

  Release release_;
  std::deque<Channel> channels_;
  host::Fifo<Bases> eager_bases_;                   // The bases of tasks that were called and are not yet enqueued.
  std::unordered_map<int32_t, Bases> graph_bases_;  // The bases of captured tasks, by Task::graph.
  bool latest_call_was_capture_ = false;            // The communicator's latest call was captured into a CUDA graph.
  uint64_t n_polls_ = 0;                            // The polls that have not ended.
  host::ProgressEngine::Counts counts_;
};

}  // namespace ncclprof::sim
