// Turns network events on and off in a running job, when someone creates or removes the file `network-events` in the
// trace's folder. The writer thread looks for that file.
//
// NCCL copies its mask into each operation as that is called, so an operation raises all of its network events or none.
// Only the network's own bits are ever changed. Switching kernel channels could hang the job.
#pragma once

#include <atomic>
#include <cstdint>

#include "plugin/context.h"

namespace ncclprof::plugin::network_switch {

// Counts the changes that the writer has seen. The switch is on while this is odd.
inline std::atomic<uint32_t> n_changes{0};

// The writer calls this with whether the file exists.
void set(bool wanted);
// Returns the events that the switch now adds for a context, and notes them in it.
uint32_t added_events(Context& context);
// Brings NCCL's mask up to date. It neither locks nor allocates.
[[gnu::cold]] void apply(Context& context);

// NCCL's mask may be written only during a call from NCCL, so each operation's callback calls this.
[[gnu::always_inline]] inline void apply_if_changed(Context& context) {
  const uint32_t n_applied = context.n_switch_changes.load(std::memory_order_relaxed);
  if (__builtin_expect(static_cast<long>(n_applied != n_changes.load(std::memory_order_relaxed)), 0) != 0) {
    apply(context);
  }
}

}  // namespace ncclprof::plugin::network_switch
