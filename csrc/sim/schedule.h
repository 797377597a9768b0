// The Scheduler computes, in virtual time, when each call of a program is made and each kernel starts and ends.
//
// Each host issues its actions in order. A kernel starts once the kernels that it depends on have ended, and a
// transfer starts once every task of its match has arrived. The scheduler advances whatever can advance until
// nothing can. Only then does it let the Network's time pass, up to the next end of a transfer, since when a
// transfer ends depends on all that share its links. Whatever is left at the end has hung, and its times stay kNever.
// No plugin is called here.
//
// sim/program.h explains programs, actions, tasks, matches and drags. A stage is the tasks of a kernel that run at the
// same time, such as the sends and receives of one group. The kernel's next stage starts when all of them have ended.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "sim/network.h"
#include "sim/noise.h"
#include "sim/program.h"
#include "sim/timeline.h"

namespace ncclprof::sim {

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
