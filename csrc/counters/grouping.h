// Splits a list of metrics into groups that can each be collected in one pass, which means that the GPU can count all
// of a group's metrics at the same time.
#pragma once

#include <string>
#include <vector>

#include "counters/backend.h"

namespace ncclprof::counters {

// Groups the metrics in `list`, which are separated by commas. The word "default" stands for those default metrics
// that the device has. Throws Failure for a metric that is unknown, or that needs several passes by itself.
std::vector<Names> groups_for(Backend& gpus, int device, const std::string& list);
std::string joined(const Names& names, const char* separator = ",");
// Throws Failure unless this process sees a GPU with this number.
void check_device(Backend& gpus, int device);

}  // namespace ncclprof::counters
