// The loop behind Alignment.offsets_ns in nccl_prof/pipeline/alignment.py, which puts hosts on one timeline.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reader/groups.h"

namespace ncclprof::reader {

// Says what to add to each worker's times: a straight line, and a slow wander around it. A worker is one rank of the
// job, and each array has a value or a row for each. For the wander, time is cut into stretches of `stretch_ns`.
struct Alignment {
  size_t n_workers;
  const int64_t* zero_ns;  // The line has the value `offset_ns` at this time, and the first stretch begins here.
  const double* offset_ns;
  const double* slope;
  const double* wander_ns;  // This has a value for the middle of each stretch.
  size_t n_stretches;
  double stretch_ns;
};

// Returns what to add to each time. Throws std::invalid_argument for a worker that is out of range.
Column offsets_ns(const Alignment& alignment, const int64_t* worker, const int64_t* time_ns, size_t n_rows);

}  // namespace ncclprof::reader
