// The host time that a simulation, or a replay of recorded calls, supplies in place of the real clock.
#pragma once

#include <cstdint>

namespace ncclprof::host {

// A plugin may read this until the process ends.
inline int64_t supplied_ns = 0;

}  // namespace ncclprof::host
