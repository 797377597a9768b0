// The C interface of the counters library, which samples GPU metrics and program counters (PCs).
//
// The plugin and Python both call it. It is private to this project, and nccl_prof/gpu/library.py mirrors it.
#pragma once

#include <cstdint>

namespace ncclprof::abi {

// The settings for sampling metrics. Each comment names the environment variable that sets the field. The GPU writes
// samples to a hardware buffer, and a "decode" fetches them from there and computes their metrics.
struct SamplerSettings {
  uint64_t buffer_bytes = 64'000'000;  // NCCL_PROF_GPU_BUFFER
  uint64_t interval_us = 500;          // NCCL_PROF_GPU_INTERVAL_US
  uint64_t decode_ms = 100;            // NCCL_PROF_GPU_DECODE_MS
  uint64_t samples_per_decode = 500;   // NCCL_PROF_GPU_SAMPLES
  uint64_t devices_per_thread = 8;     // NCCL_PROF_GPU_DEVICES_PER_THREAD
};

// A batch of samples from one device. In this and in PcBatch, the pointers are valid only during the sink's call.
struct MetricBatch {
  int64_t device;
  const char* metrics;  // Separated by commas.
  uint64_t n_metrics;
  uint64_t n_samples;
  // Two times for each sample: its start and its end.
  const int64_t* times_ns;
  // `n_metrics` values for each sample.
  const double* values;
  uint64_t n_overflows;  // How many times samples were lost because a buffer was full.
  const char* failure;   // Null, or the reason why sampling has stopped on this device.
};

// The number of samples that found a warp at one address, with one reason for being stalled.
struct PcRow {
  uint64_t module;  // Identifies the compiled GPU code that holds the function.
  const char* function;
  uint64_t address;  // The offset from the function's start.
  const char* reason;
  uint64_t n_samples;
};

struct PcBatch {
  int64_t device;
  uint64_t n_rows;
  const PcRow* rows;
  uint64_t n_dropped;
  const char* failure;
};

// The functions that receive a job's samples. The library calls them on its own threads, several at a time.
struct JobSinks {
  void (*metrics)(const MetricBatch*);
  void (*pcs)(const PcBatch*);
  void (*warn)(const char*);
};

struct JobSettings {
  const char* metrics;   // Empty text turns metrics off.
  uint64_t pc_interval;  // 0 turns PC sampling off, and 1 chooses the device's default interval.
  const char* run_id;    // Of the processes that have the same run id and GPU, only one samples that GPU.
  SamplerSettings sampler;
  JobSinks sinks;
};

// The library exports this as ncclProfCountersJob_v1. Its functions never fail: they pass problems to `warn`.
struct CountersJob {
  // Starts sampling a device, unless this process or another of the same run already does.
  void (*watch)(const JobSettings*, int device);
  // Stops sampling, and delivers the remaining samples. A later `watch` starts again.
  void (*stop)();
};

}  // namespace ncclprof::abi
