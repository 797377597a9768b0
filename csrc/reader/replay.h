// Replays a stretch of a job as a dependency graph, to find what shorter compute would save.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reader/groups.h"

namespace ncclprof::reader {

// Has a value for each kernel, and says what must happen before it starts.
struct ReplayCause {
  const int64_t* event;     // Event 2k is the start of kernel k, and 2k + 1 is its end. -1 is none.
  const int64_t* slack_ns;  // The kernel may start this much sooner after that event than it did.
};

// Each array has a value for each kernel.
struct ReplayKernels {
  size_t size;
  const int64_t* start_ns;
  ReplayCause compute;        // The event at which the compute before it begins.
  ReplayCause gap;            // Its rank's latest event before it.
  const int64_t* first_link;  // Kernel k has the links from first_link[k] up to first_link[k + 1].
};

// A link joins a kernel to a collective, or to a message.
struct ReplayLinks {
  size_t size;
  const int64_t* collective;
  const bool* waits;  // The kernel cannot end before the others have started.
};

// Returns how much sooner each event happens if the kernels use up their slack. `events` lists every event in the
// order of their recorded times. Throws if a number is out of range.
//
// A kernel ends as long after the last start that it waited for as it did in the recording. It can have waited only
// for the kernels that started before it ended, so the recorded order is a valid order for the graph.
Column replay(const ReplayKernels& kernels, const ReplayLinks& links, const int64_t* events);

}  // namespace ncclprof::reader
