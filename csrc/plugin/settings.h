// Every NCCL_PROF_* setting that the plugin reads, with its default. See docs/reference/settings.md.
#pragma once

#include <cstdint>
#include <string>

#include "abi/counters.h"
#include "abi/vocabulary.h"

namespace ncclprof::plugin {

constexpr uint32_t kNetworkEvents = abi::kProxyOp | abi::kProxyStep | abi::kNetPlugin;

struct Settings {
  std::string dir = "nccl-prof-trace";  // NCCL_PROF_DIR
  std::string run_id;                   // NCCL_PROF_RUN
  uint32_t events_on = 0;               // NCCL_PROF_EVENTS, as bits of the activation mask
  uint32_t events_off = 0;              // NCCL_PROF_EVENTS, the words that start with "-"
  uint64_t sample = 1;                  // NCCL_PROF_SAMPLE
  uint64_t min_bytes = 0;               // NCCL_PROF_MIN_BYTES
  uint64_t max_disk = 1U << 30U;        // NCCL_PROF_MAX_DISK
  uint64_t buffer = 32U << 20U;         // NCCL_PROF_BUFFER
  uint64_t flush_ms = 50;               // NCCL_PROF_FLUSH_MS
  std::string gpu_metrics;              // NCCL_PROF_GPU_METRICS
  uint64_t pc_interval = 0;             // NCCL_PROF_PC_SAMPLING
  std::string counters_library;         // NCCL_PROF_COUNTERS
  abi::SamplerSettings sampler;
};

// Reads the settings from the environment. A bad value gives a warning, and the default is used.
Settings read_settings();
// Reads NCCL_PROF_DISABLE. If that is on, no other setting is read.
bool read_is_disabled();

}  // namespace ncclprof::plugin
