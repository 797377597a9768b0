// Asks CUPTI which metrics a device has, and how to collect and evaluate them.
#pragma once

#include <cupti_profiler_host.h>

#include <cstdint>
#include <string>
#include <vector>

#include "counters/backend.h"

namespace ncclprof::counters::cupti {

struct Chip {
  std::string name;
  // CUPTI's record of which counters this device has. Without it, CUPTI could wait for a counter that is missing, such
  // as NVLink's in a virtual machine, and no sample would ever be complete.
  std::vector<uint8_t> availability;
};

const Chip& chip_of(int device);
std::vector<Metric> metrics_of(const Chip& chip);

// CUPTI's configuration for collecting a list of metrics, and for computing their values from the raw counters.
class MetricConfig {
 public:
  MetricConfig(const Chip& chip, Names metrics);
  ~MetricConfig();
  MetricConfig(const MetricConfig&) = delete;
  MetricConfig& operator=(const MetricConfig&) = delete;

  // Returns 0 if the chip lacks one of the metrics. Nothing else in this class may be used then.
  [[nodiscard]] size_t n_passes() const { return n_passes_; }
  [[nodiscard]] const Names& metrics() const { return metrics_; }
  [[nodiscard]] const std::vector<uint8_t>& configuration() const { return configuration_; }
  [[nodiscard]] CUpti_Profiler_Host_Object* host() const { return host_; }
  const char** names() { return names_.data(); }
  // Computes the metrics of one sample, and writes one value for each. `image` is CUPTI's buffer of raw counters.
  void evaluate(const std::vector<uint8_t>& image, size_t sample, double* values);

 private:
  void configure();

  Names metrics_;
  std::vector<const char*> names_;
  CUpti_Profiler_Host_Object* host_ = nullptr;
  std::vector<uint8_t> configuration_;
  size_t n_passes_ = 0;
};

}  // namespace ncclprof::counters::cupti
