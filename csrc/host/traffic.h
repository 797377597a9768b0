// The calls that NCCL makes for back-to-back AllReduce, as fast as a plugin will take them.
// Tests and benchmarks use it where a tape would be too short or too slow.
#pragma once

#include <cstdint>

#include "host/plugin.h"

namespace ncclprof::host {

// Operation `seq` is called at `seq * period_ns` on the GPU's clock, less kGpuEpochNs. It starts
// kLaunchNs later, and channel `c` lasts `duration_ns + c * kStaggerNs`.
struct Traffic {
  static constexpr int64_t kGpuEpochNs = 1'800'000'000'000'000'000;
  static constexpr int64_t kLaunchNs = 1024;
  static constexpr int64_t kStaggerNs = 32;

  int rank = 0;
  int n_channels = 1;
  uint64_t first_seq = 0;
  uint64_t n_ops = 0;
  uint64_t count = 1024;  // Of float32.
  int64_t period_ns = 5000;
  int64_t duration_ns = 2048;
  int64_t* supplied_ns = nullptr;  // If set, the host's clock, which moves along with the GPU's.
};

void drive(const Plugin& plugin, void* context, const Traffic& traffic);

}  // namespace ncclprof::host
