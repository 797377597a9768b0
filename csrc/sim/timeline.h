// Holds the times that the Scheduler gave to a program, and adds the delays of faults and of shared links to them.
//
// sim/program.h explains programs, actions, tasks, matches and drags.
#pragma once

#include <cstdint>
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

}  // namespace ncclprof::sim
