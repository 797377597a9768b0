// The loop behind nccl_prof/analysis/distribution.py, which finds quantiles in bounded memory.
#pragma once

#include "reader/groups.h"

namespace ncclprof::reader {

// Has a row for each bucket that a group uses. The values in a bucket agree in their 8 highest significant bits.
struct Histogram {
  Column group;
  Column middle;  // This is within 0.4% of each value in the bucket.
  Column count;
  Column total;
  Column least;
  Column most;
};

// Sorts the values into buckets. Negative values are unknown, and are left out.
Histogram make_histogram(const int64_t* values, const Grouping& groups);

}  // namespace ncclprof::reader
