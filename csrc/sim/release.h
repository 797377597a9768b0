// How one release of NCCL counts and reports a task, including the ways in which it is wrong.
//
// docs/reference/simulation.md lists these rules. Those up to 2.30 were read in NCCL's source, and the later
// ones come from recordings of real jobs and from NCCL's users.
#pragma once

#include <cstdint>

#include "sim/program.h"

namespace ncclprof::sim {

// Says how NCCL reports and counts one task, which is one NCCL call. The GPU and the host each count the work on a
// channel, and the GPU writes its times to the slot of a ring that its count names. If only one of them counts a task,
// the host reads the wrong slots from then on.
struct TaskRules {
  bool raises_events = true;  // If not, the GPU also writes no slot for it, and the host does not poll.
  bool gpu_counts = true;
  bool host_counts = true;
};

class Release {
 public:
  // `version` is a number as ncclGetVersion gives it.
  explicit Release(int64_t version) : version_(version) {}

  [[nodiscard]] TaskRules rules_for(const Program& program, const Action& action, int32_t task) const;

  // NCCL 2.26 has one counter for each channel, and no ring of slots.
  [[nodiscard]] bool has_slots() const { return version_ >= k2_27; }
  // NCCL 2.26.2 counts a captured call once, and adds the host's count to it after every replay.
  [[nodiscard]] bool counts_at_capture() const { return version_ < k2_26_3; }
  // Up to 2.30 the proxy thread polls the counters, and ncclCommDestroy waits for that thread.
  [[nodiscard]] bool proxy_thread_polls() const { return version_ < k2_31; }

 private:
  static constexpr int64_t k2_26_3 = 22603;
  static constexpr int64_t k2_27 = 22700;
  static constexpr int64_t k2_29 = 22900;
  static constexpr int64_t k2_31 = 23100;

  [[nodiscard]] bool fuses_broadcasts() const;

  int64_t version_;
};

}  // namespace ncclprof::sim
