// The Simulator schedules programs in virtual time, and plays the resulting events into a plugin.
//
// The ranks' calls and the members' polls wait in a priority queue, ordered by time. Another plugin gets them all
// in that order. Our own plugin treats each rank as a separate process, so each rank has its own queue and is
// played many operations at a time. That is twice as fast, since the rank's state stays in the cache.
//
// A program is one step of the job, and a member is one rank of one communicator. To "play" an event is to make its
// calls to the plugin.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "host/fifo.h"
#include "sim/member.h"
#include "sim/schedule.h"

namespace ncclprof::sim {

struct RankClocks {
  Clock host;
  Clock gpu;
};

class Simulator {
 public:
  struct Totals {
    uint64_t n_ops = 0;
    uint64_t n_channels = 0;
    uint64_t n_overruns = 0;
    int64_t first_call_ns = kNever;
    int64_t last_end_ns = 0;   // The latest end of any NCCL kernel.
    int64_t last_work_ns = 0;  // The latest end of any kernel.
    // The time in which a GPU ran an NCCL kernel and no compute, summed over the ranks.
    double exposed_ns = 0;
  };

  // Each member's context must be open, and is left open. Without a release, the simulated NCCL has no defects.
  Simulator(const host::Plugin& plugin, const Pace& pace, std::vector<RankClocks> clocks,
            const std::vector<MemberSpec>& specs, Topology topology, std::optional<Release> release);
  ~Simulator() = default;
  Simulator(const Simulator&) = delete;
  Simulator& operator=(const Simulator&) = delete;

  // Runs one program, and returns whether any rank made a call. Its last events are played with a later program.
  bool run(Program program);
  // Plays all that is left.
  void finish();

  [[nodiscard]] bool is_stuck(size_t rank) const { return scheduler_.done_ns(rank) == kNever; }
  [[nodiscard]] bool any_is_stuck() const;
  // Returns whether ncclCommDestroy would wait for ever on this member. Call it after `finish`.
  [[nodiscard]] bool blocks_destroy(size_t spec) const {
    return !members_.empty() && members_.at(spec).blocks_destroy();
  }
  // Returns the last time at which a rank did anything.
  [[nodiscard]] int64_t last_ns(size_t rank) const { return ranks_[rank].last_ns; }
  [[nodiscard]] const Totals& totals() const { return totals_; }
  [[nodiscard]] const TransferTimes& transfer_times() const { return scheduler_.network().times(); }

 private:
  // A rank's next action to play in one program.
  struct Cursor {
    std::shared_ptr<Playback> playback;
    int32_t action;
  };
  struct Rank {
    host::Fifo<Cursor> cursors;
    int64_t last_ns = 0;
    bool is_due = false;  // Its next call is in the queue.
  };
  // A time, and who acts then: a rank that calls, or the number of ranks plus the index of a member that polls.
  using QueuedEvent = std::pair<int64_t, uint32_t>;
  using EventQueue = std::priority_queue<QueuedEvent, std::vector<QueuedEvent>, std::greater<>>;

  // Adds a timeline to the totals. Returns whether any rank made a call.
  bool count(const Timeline& timeline);
  EventQueue& queue_of(size_t rank) { return queues_[queues_.size() > 1 ? rank : 0]; }
  void play_before(int64_t horizon_ns);
  void play_next(EventQueue& queue);
  void queue_next_call(uint32_t rank);
  void queue_next_poll(uint32_t member);

  SharedState shared_;
  Scheduler scheduler_;
  std::vector<Rank> ranks_;
  std::deque<Member> members_;  // This is empty if no member is profiled, and nothing is then played.
  std::vector<bool> member_is_due_;
  std::vector<EventQueue> queues_;    // One for each rank, or one for all.
  std::array<int64_t, 2> lead_ns_{};  // How far the leading rank had got after each of the last two programs.
  size_t n_unplayed_ = 0;
  Totals totals_;
};

}  // namespace ncclprof::sim
