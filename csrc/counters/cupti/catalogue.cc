#include "counters/cupti/catalogue.h"

#include <cupti_pmsampling.h>
#include <cupti_target.h>

#include <map>
#include <mutex>
#include <utility>

#include "counters/cupti/libraries.h"

namespace ncclprof::counters::cupti {
namespace {

// Each metric has dozens of suffixes. Only these are listed to the user.
Names suffixes_of(CUpti_MetricType type) {
  if (type == CUPTI_METRIC_TYPE_COUNTER) {
    return {".sum", ".avg", ".avg.pct_of_peak_sustained_elapsed"};
  }
  return {type == CUPTI_METRIC_TYPE_RATIO ? ".pct" : ".avg.pct_of_peak_sustained_elapsed"};
}

}  // namespace

// The answer is cached, because a device cannot be asked while it is being sampled.
const Chip& chip_of(int device) {
  static std::mutex lock;
  static auto* chips = new std::map<int, Chip>;
  const std::scoped_lock hold(lock);
  if (const auto known = chips->find(device); known != chips->end()) {
    return known->second;
  }
  initialise();
  NCCL_PROF_PARAMETERS(CUpti_Device_GetChipName_Params, named);
  named.deviceIndex = static_cast<size_t>(device);
  NCCL_PROF_CALL(cuptiDeviceGetChipName, named);
  NCCL_PROF_PARAMETERS(CUpti_PmSampling_GetCounterAvailability_Params, counters);
  // The first call gives the size of the answer, and the second fills it in.
  counters.deviceIndex = named.deviceIndex;
  NCCL_PROF_CALL(cuptiPmSamplingGetCounterAvailability, counters);
  Chip chip{named.pChipName, std::vector<uint8_t>(counters.counterAvailabilityImageSize)};
  counters.pCounterAvailabilityImage = chip.availability.data();
  NCCL_PROF_CALL(cuptiPmSamplingGetCounterAvailability, counters);
  return (*chips)[device] = std::move(chip);
}

std::vector<Metric> metrics_of(const Chip& chip) {
  const MetricConfig empty(chip, {});
  std::vector<Metric> metrics;
  for (const auto type : {CUPTI_METRIC_TYPE_COUNTER, CUPTI_METRIC_TYPE_RATIO, CUPTI_METRIC_TYPE_THROUGHPUT}) {
    NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_GetBaseMetrics_Params, all);
    all.pHostObject = empty.host();
    all.metricType = type;
    NCCL_PROF_CALL(cuptiProfilerHostGetBaseMetrics, all);
    for (const std::string& name : Names(all.ppMetricNames, all.ppMetricNames + all.numMetrics)) {
      NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_GetMetricProperties_Params, about);
      about.pHostObject = empty.host();
      about.pMetricName = name.c_str();
      const bool has_properties = NCCL_PROF_CUPTI(cuptiProfilerHostGetMetricProperties)(&about) == CUPTI_SUCCESS;
      for (const std::string& suffix : suffixes_of(type)) {
        metrics.push_back({name + suffix, has_properties && about.pDescription != nullptr ? about.pDescription : ""});
      }
    }
  }
  return metrics;
}

MetricConfig::MetricConfig(const Chip& chip, Names metrics) : metrics_(std::move(metrics)) {
  for (const std::string& name : metrics_) {
    names_.push_back(name.c_str());
  }
  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_Initialize_Params, host);
  host.profilerType = CUPTI_PROFILER_TYPE_PM_SAMPLING;
  host.pChipName = chip.name.c_str();
  host.pCounterAvailabilityImage = chip.availability.data();
  NCCL_PROF_CALL(cuptiProfilerHostInitialize, host);
  host_ = host.pHostObject;
  try {
    if (!names_.empty()) {
      configure();
    }
  } catch (const Failure&) {
    n_passes_ = 0;
  }
}

void MetricConfig::configure() {
  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_ConfigAddMetrics_Params, added);
  added.pHostObject = host_;
  added.ppMetricNames = names();
  added.numMetrics = names_.size();
  NCCL_PROF_CALL(cuptiProfilerHostConfigAddMetrics, added);

  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_GetConfigImageSize_Params, size);
  size.pHostObject = host_;
  NCCL_PROF_CALL(cuptiProfilerHostGetConfigImageSize, size);
  configuration_.resize(size.configImageSize);

  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_GetConfigImage_Params, image);
  image.pHostObject = host_;
  image.configImageSize = configuration_.size();
  image.pConfigImage = configuration_.data();
  NCCL_PROF_CALL(cuptiProfilerHostGetConfigImage, image);

  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_GetNumOfPasses_Params, passes);
  passes.configImageSize = configuration_.size();
  passes.pConfigImage = configuration_.data();
  NCCL_PROF_CALL(cuptiProfilerHostGetNumOfPasses, passes);
  n_passes_ = passes.numOfPasses;
}

MetricConfig::~MetricConfig() {
  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_Deinitialize_Params, host);
  host.pHostObject = host_;
  NCCL_PROF_CUPTI(cuptiProfilerHostDeinitialize)(&host);
}

void MetricConfig::evaluate(const std::vector<uint8_t>& image, size_t sample, double* values) {
  NCCL_PROF_PARAMETERS(CUpti_Profiler_Host_EvaluateToGpuValues_Params, wanted);
  wanted.pHostObject = host_;
  wanted.pCounterDataImage = image.data();
  wanted.counterDataImageSize = image.size();
  wanted.rangeIndex = sample;
  wanted.ppMetricNames = names();
  wanted.numMetrics = names_.size();
  wanted.pMetricValues = values;
  NCCL_PROF_CALL(cuptiProfilerHostEvaluateToGpuValues, wanted);
}

}  // namespace ncclprof::counters::cupti
