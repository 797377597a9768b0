// Tells from a program (sim/program.h) alone whether any link could ever be asked for more than its capacity.
//
// If none could, the scheduler need not follow the transfers in order of time. The result is the same, and a large job
// runs up to three times as fast, since each rank's state stays in the cache.
#pragma once

#include "sim/network.h"
#include "sim/program.h"

namespace ncclprof::sim {

// Returns false only if each rank has healthy links of its own, runs one NCCL kernel at a time, waits for all that it
// sends, and asks no more of a link in one stage than it can carry.
bool may_overload_a_link(const Program& program, const Topology& topology);

}  // namespace ncclprof::sim
