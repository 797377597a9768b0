// Makes the calls that NCCL makes for back-to-back AllReduce, as fast as a plugin will take them.
//
// Tests and benchmarks use it where replaying a recording of NCCL's calls would be too short or too slow.
#pragma once

#include <cstdint>

#include "host/plugin.h"

namespace ncclprof::host {

// Operation `seq` is called at host time `seq * period_ns`, and the GPU's clock is kGpuEpochNs ahead of that. The
// operation starts kLaunchNs after its call, and channel `c` lasts `duration_ns + c * kStaggerNs`.
struct Traffic {
  static constexpr int64_t kGpuEpochNs = 1'800'000'000'000'000'000;
  static constexpr int64_t kLaunchNs = 1024;
  static constexpr int64_t kStaggerNs = 32;

  int rank = 0;
  int n_channels = 1;
  uint64_t first_seq = 0;
  uint64_t n_ops = 0;
  uint64_t count = 1024;  // The number of float32 elements.
  int64_t period_ns = 5000;
  int64_t duration_ns = 2048;
  int64_t* supplied_ns = nullptr;  // If it is set, `drive` advances this host clock along with the GPU's.
};

// Makes all the calls of `traffic` on an open context, whatever the plugin's mask asks for.
void drive(const Plugin& plugin, void* context, const Traffic& traffic);

}  // namespace ncclprof::host
