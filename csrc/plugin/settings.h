// Every NCCL_PROF_* setting that the plugin reads, with its default. See docs/settings.md.
#pragma once

#include <cstdint>
#include <string>

namespace ncclprof::plugin {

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
};

// A bad value gives a warning, and the default.
Settings read_settings();

}  // namespace ncclprof::plugin
