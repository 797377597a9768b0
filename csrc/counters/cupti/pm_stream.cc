// Samples a GPU's metrics through CUPTI's PM (performance monitor) sampling.
//
// The GPU writes samples to a hardware buffer. `decode` has CUPTI copy them to an "image" in host memory, and then
// evaluates the metrics of each sample from that image.

#include <cupti_pmsampling.h>

#include <chrono>
#include <map>
#include <utility>

#include "counters/cupti/catalogue.h"
#include "counters/cupti/libraries.h"
#include "counters/cupti/streams.h"

namespace ncclprof::counters::cupti {
namespace {

// Some chips take the sampling interval only in cycles, at about this rate. Each sample still has its own times.
constexpr uint64_t kCyclesPerUs = 1400;

// CUPTI turns the GPU's timer into Unix time, unless some part of the process gives it another clock.
void require_unix_time(uint64_t time_ns) {
  const auto age = std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(time_ns);
  if (std::chrono::abs(age) > std::chrono::hours(24)) {
    throw Failure("another profiler in this process, such as PyTorch's, has changed CUPTI's clock.");
  }
}

class PmStream : public MetricStream {
 public:
  PmStream(int device, const abi::SamplerSettings& settings) : device_(device), settings_(settings) {}
  ~PmStream() override { disable(); }
  PmStream(const PmStream&) = delete;
  PmStream& operator=(const PmStream&) = delete;

  // A sampling object keeps its first metrics even if it is configured again, so each start creates a new one.
  void start(const Names& metrics) override {
    const RelaxedCaptureMode relaxed;
    const Chip& chip = chip_of(device_);
    config_ = &configs_.try_emplace(metrics, chip, metrics).first->second;
    disable();
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_Enable_Params, enabled);
    enabled.deviceIndex = static_cast<size_t>(device_);
    NCCL_PROF_CALL(cuptiPmSamplingEnable, enabled);
    sampling_ = enabled.pPmSamplingObject;

    const bool counts_cycles = chip.name == "GA100" || chip.name.rfind("TU", 0) == 0;
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_SetConfig_Params, config);
    config.pPmSamplingObject = sampling_;
    config.configSize = config_->configuration().size();
    config.pConfig = config_->configuration().data();
    config.hardwareBufferSize = settings_.buffer_bytes;
    config.samplingInterval = settings_.interval_us * (counts_cycles ? kCyclesPerUs : 1000);
    config.triggerMode = counts_cycles ? CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL
                                       : CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL;
    if (NCCL_PROF_CUPTI(cuptiPmSamplingSetConfig)(&config) != CUPTI_SUCCESS) {
      // CUPTI 12.6 takes the parameters only at the size that they had then.
      config.structSize = CUPTI_PROFILER_STRUCT_SIZE(CUpti_PmSampling_SetConfig_Params, triggerMode);
      NCCL_PROF_CALL(cuptiPmSamplingSetConfig, config);
    }

    NCCL_PROF_PARAMETERS(CUpti_PmSampling_GetCounterDataSize_Params, size);
    size.pPmSamplingObject = sampling_;
    size.pMetricNames = config_->names();
    size.numMetrics = metrics.size();
    size.maxSamples = static_cast<uint32_t>(settings_.samples_per_decode);
    NCCL_PROF_CALL(cuptiPmSamplingGetCounterDataSize, size);
    image_.resize(size.counterDataSize);
    clear_image();

    NCCL_PROF_PARAMETERS(CUpti_PmSampling_Start_Params, started);
    started.pPmSamplingObject = sampling_;
    NCCL_PROF_CALL(cuptiPmSamplingStart, started);
    is_running_ = true;
    was_full_ = false;
    last_end_ns_ = 0;
  }

  void stop() override {
    const RelaxedCaptureMode relaxed;
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_Stop_Params, stopped);
    stopped.pPmSamplingObject = sampling_;
    is_running_ = false;
    NCCL_PROF_CALL(cuptiPmSamplingStop, stopped);
  }

  Samples decode() override {
    const RelaxedCaptureMode relaxed;
    Samples samples;
    if (sampling_ == nullptr) {
      return samples;
    }
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_DecodeData_Params, decoded);
    decoded.pPmSamplingObject = sampling_;
    decoded.pCounterDataImage = image_.data();
    decoded.counterDataImageSize = image_.size();
    const CUptiResult result = NCCL_PROF_CUPTI(cuptiPmSamplingDecodeData)(&decoded);
    if (decoded.overflow != 0 || result == CUPTI_ERROR_OUT_OF_MEMORY) {
      restart();
      samples.overflowed = true;
      return samples;
    }
    check(result, "cuptiPmSamplingDecodeData");
    samples.has_more = decoded.decodeStopReason == CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL;

    NCCL_PROF_PARAMETERS(CUpti_PmSampling_GetCounterDataInfo_Params, counts);
    counts.pCounterDataImage = image_.data();
    counts.counterDataImageSize = image_.size();
    NCCL_PROF_CALL(cuptiPmSamplingGetCounterDataInfo, counts);
    for (size_t index = 0; index < counts.numCompletedSamples; ++index) {
      take(index, samples);
    }
    // If the last decode filled the image, more samples were due. Finding none after a stop means that they were lost.
    samples.overflowed |= std::exchange(was_full_, samples.has_more) && !is_running_ && counts.numCompletedSamples == 0;
    if (counts.numCompletedSamples > 0) {
      clear_image();
    }
    return samples;
  }

 private:
  void disable() {
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_Disable_Params, disabled);
    disabled.pPmSamplingObject = std::exchange(sampling_, nullptr);
    if (disabled.pPmSamplingObject != nullptr) {
      NCCL_PROF_CUPTI(cuptiPmSamplingDisable)(&disabled);
    }
  }

  // Recovers from an overflow, after which the hardware buffer never gives samples again.
  void restart() {
    if (is_running_) {
      stop();
      start(config_->metrics());
    } else {
      disable();
    }
  }

  void clear_image() {
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_CounterDataImage_Initialize_Params, cleared);
    cleared.pPmSamplingObject = sampling_;
    cleared.counterDataSize = image_.size();
    cleared.pCounterData = image_.data();
    NCCL_PROF_CALL(cuptiPmSamplingCounterDataImageInitialize, cleared);
  }

  void take(size_t index, Samples& samples) {
    NCCL_PROF_PARAMETERS(CUpti_PmSampling_CounterData_GetSampleInfo_Params, times);
    times.pPmSamplingObject = sampling_;
    times.pCounterDataImage = image_.data();
    times.counterDataImageSize = image_.size();
    times.sampleIndex = index;
    NCCL_PROF_CALL(cuptiPmSamplingCounterDataGetSampleInfo, times);
    // Skip the first sample after a start, because its start time is not valid.
    const uint64_t last_end_ns = std::exchange(last_end_ns_, times.endTimestamp);
    if (last_end_ns == 0) {
      return;
    }
    require_unix_time(times.endTimestamp);
    // CUPTI silently drops what does not fit the image, so a gap of over half an interval means a loss.
    samples.overflowed |= times.startTimestamp > last_end_ns + (settings_.interval_us * 1000 / 2);
    samples.times_ns.insert(samples.times_ns.end(),
                            {static_cast<int64_t>(times.startTimestamp), static_cast<int64_t>(times.endTimestamp)});
    samples.values.resize(samples.values.size() + config_->metrics().size());
    config_->evaluate(image_, index, &samples.values[samples.values.size() - config_->metrics().size()]);
  }

  int device_;
  abi::SamplerSettings settings_;
  CUpti_PmSampling_Object* sampling_ = nullptr;
  std::map<Names, MetricConfig> configs_;
  MetricConfig* config_ = nullptr;
  std::vector<uint8_t> image_;
  bool is_running_ = false;
  bool was_full_ = false;
  uint64_t last_end_ns_ = 0;
};

}  // namespace

std::unique_ptr<MetricStream> open_pm_sampling(int device, const abi::SamplerSettings& settings) {
  return std::make_unique<PmStream>(device, settings);
}

}  // namespace ncclprof::counters::cupti
