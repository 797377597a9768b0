// The Scheduler computes, in virtual time, when each call of a program is made and each kernel starts and ends.
//
// Each host issues its actions in order. A kernel starts once the kernels that it depends on have ended, and a
// transfer starts once every task of its match has arrived. The scheduler advances whatever can advance until
// nothing can. Only then does it let the Network's time pass, up to the next end of a transfer, since when a
// transfer ends depends on all that share its links. Whatever is left at the end has hung, and its times stay kNever.
// No plugin is called here.
//
// sim/program.h explains programs, actions, tasks, matches and drags.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "sim/network.h"
#include "sim/noise.h"
#include "sim/program.h"

namespace ncclprof::sim {

// A program together with its scheduled times.
struct Timeline {
  struct ActionTimes {
    int64_t call_ns = kNever;
    int64_t ready_ns = kNever;  // When the GPU began on it. Its `gpu_ns` lies between this and its start.
    int64_t start_ns = kNever;
    int64_t end_ns = kNever;
    int32_t next = kNone;  // The next action of the same rank.
  };
  struct TaskTimes {
    int64_t start_ns = kNever;
    int64_t transfer_start_ns = kNever;  // When the last rank that it needs has arrived.
    int64_t end_ns = kNever;             // This does not include the match's drags or its link delays.
  };

  // Returns how much later than its `end_ns` a task ends on these channels, because of faults and of other transfers.
  [[nodiscard]] int64_t extra_ns(int32_t task, host::Channels channels) const;
  // Returns the part of a channel's extra time that a rank's own sends to another node take.
  [[nodiscard]] int64_t extra_wire_ns(int32_t match, uint8_t channel, int32_t world_rank) const;
  // Returns when a task ends on one channel, with all its delays, or kNever.
  [[nodiscard]] int64_t channel_end_ns(int32_t task, uint8_t channel) const;
  // Returns the index just past the last task of the stage that begins with `first`.
  [[nodiscard]] int32_t stage_end(const Action& action, int32_t first) const;

  Program program;
  Noise noise;
  std::vector<ActionTimes> actions;
  std::vector<TaskTimes> tasks;
  std::vector<int32_t> first_action;                  // Indexed by rank.
  std::vector<std::vector<LinkDelay>> link_delays{};  // Indexed by match, or empty if no match has any.
};

class Scheduler {
 public:
  Scheduler(size_t n_ranks, const Pace& pace, Network network);

  // Schedules the next program. A rank's GPU ends one program before it starts the next.
  std::unique_ptr<Timeline> schedule(Program program);

  // Returns when the first and the last of the ranks that are not stuck can begin the next program.
  [[nodiscard]] std::pair<int64_t, int64_t> next_calls_ns() const;
  // Returns when a rank has nothing left to do, or kNever if it is stuck.
  [[nodiscard]] int64_t done_ns(size_t rank) const;
  [[nodiscard]] const Network& network() const { return network_; }

 private:
  class Pass;

  Pace pace_;
  Network network_;
  uint64_t step_ = 0;
  std::vector<int64_t> host_ns_;  // When each rank's host ended the latest program, or kNever if it is stuck.
  // When each rank's GPU ended each of the last steps, oldest first.
  std::deque<std::vector<int64_t>> device_ns_;
};

}  // namespace ncclprof::sim
