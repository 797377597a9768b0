// PC sampling through CUPTI: it counts where a GPU's warps are, and why they are stalled.
//
// Starting and stopping can deadlock with the program's own driver calls, so both pause those calls. See
// driver_callbacks.h.

#include <cupti_pcsampling.h>
#include <cxxabi.h>

#include <array>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "counters/cupti/driver_callbacks.h"
#include "counters/cupti/libraries.h"
#include "counters/cupti/streams.h"

namespace ncclprof::counters::cupti {
namespace {

constexpr size_t kAddressesPerRead = 4096;
constexpr size_t kHardwareBufferBytes = 64U << 20U;
// CUPTI lists each stall reason twice, the second time for cycles in which no warp was issued. It also lists a
// total. Only the first form is kept.
constexpr std::string_view kReasonPrefix = "smsp__pcsamp_warps_issue_stalled_";
constexpr std::string_view kRepeatSuffix = "_not_issued";

// A buffer that CUPTI fills with samples.
class Buffer {
 public:
  explicit Buffer(size_t n_reasons) : addresses_(kAddressesPerRead), reasons_(kAddressesPerRead * n_reasons) {
    data_.size = sizeof data_;
    data_.collectNumPcs = kAddressesPerRead;
    data_.pPcData = addresses_.data();
    for (size_t i = 0; i < kAddressesPerRead; ++i) {
      addresses_[i].size = sizeof(CUpti_PCSamplingPCData);
      addresses_[i].stallReason = &reasons_[i * n_reasons];
    }
  }
  CUpti_PCSamplingData& data() { return data_; }

 private:
  CUpti_PCSamplingData data_{};
  std::vector<CUpti_PCSamplingPCData> addresses_;
  std::vector<CUpti_PCSamplingStallReason> reasons_;
};

// The device's primary context, which is the one that the CUDA runtime and so NCCL use. A context
// that is still being created is taken as it is, since the driver cannot be asked for it yet.
class Context {
 public:
  explicit Context(int device) : device_(device), context_(context_being_created()), is_retained_(context_ == nullptr) {
    if (is_retained_) {
      check(NCCL_PROF_CUDA(cuDevicePrimaryCtxRetain)(&context_, device), "cuDevicePrimaryCtxRetain");
    }
  }
  ~Context() {
    if (is_retained_) {
      NCCL_PROF_CUDA(cuDevicePrimaryCtxRelease_v2)(device_);
    }
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // Makes the context current on this thread, until the result is destroyed.
  [[nodiscard]] auto entered() const {
    check(NCCL_PROF_CUDA(cuCtxPushCurrent_v2)(context_), "cuCtxPushCurrent");
    const auto leave = [](CUcontext context) { NCCL_PROF_CUDA(cuCtxPopCurrent_v2)(&context); };
    return std::unique_ptr<CUctx_st, decltype(leave)>(context_, leave);
  }

  template <class Parameters>
  [[nodiscard]] Parameters parameters(size_t size) const {
    Parameters made{};
    made.size = size;
    made.ctx = context_;
    return made;
  }

 private:
  int device_;
  CUcontext context_;
  bool is_retained_;
};

#define NCCL_PROF_ON_CONTEXT(type) context_.parameters<type>(type##Size)

class CuptiPcStream : public PcStream {
 public:
  CuptiPcStream(int device, uint64_t cycles) : context_(device) {
    const RelaxedCaptureMode relaxed;
    const auto entered = context_.entered();
    const PausedDriverCalls paused;
    auto enabled = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingEnableParams);
    NCCL_PROF_CALL(cuptiPCSamplingEnable, enabled);
    try {
      configure(cycles);
      start();
    } catch (...) {
      disable();
      throw;
    }
  }
  ~CuptiPcStream() override {
    const PausedDriverCalls paused;
    disable();
  }
  CuptiPcStream(const CuptiPcStream&) = delete;
  CuptiPcStream& operator=(const CuptiPcStream&) = delete;

  // With `all`, this stops the sampling and starts it again, because only a stop makes CUPTI empty the hardware's
  // buffer at once.
  PcCounts read(bool all) override {
    const RelaxedCaptureMode relaxed;
    const auto entered = context_.entered();
    std::optional<PausedDriverCalls> paused;
    if (all) {
      paused.emplace();
      auto stopped = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingStopParams);
      NCCL_PROF_CALL(cuptiPCSamplingStop, stopped);
    }
    PcCounts found;
    CUpti_PCSamplingData& data = read_->data();
    do {
      auto wanted = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingGetDataParams);
      wanted.pcSamplingData = &data;
      data.totalNumPcs = data.remainingNumPcs = data.droppedSamples = data.nonUsrKernelsTotalSamples = 0;
      const CUptiResult result = NCCL_PROF_CUPTI(cuptiPCSamplingGetData)(&wanted);
      check(result == CUPTI_ERROR_OUT_OF_MEMORY ? CUPTI_SUCCESS : result, "cuptiPCSamplingGetData");
      // CUPTI does not say how many samples a full buffer lost, so that counts as one.
      found.n_dropped += data.droppedSamples + (result == CUPTI_ERROR_OUT_OF_MEMORY ? 1 : 0);
      take(data, found);
    } while (data.totalNumPcs > 0);
    if (all) {
      start();
    }
    return found;
  }

 private:
  void start() {
    auto started = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingStartParams);
    NCCL_PROF_CALL(cuptiPCSamplingStart, started);
  }

  void disable() {
    auto disabled = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingDisableParams);
    NCCL_PROF_CUPTI(cuptiPCSamplingDisable)(&disabled);
  }

  // Stores the names of the stall reasons that are kept, and returns the indices of all that the device has.
  std::vector<uint32_t> learn_reasons() {
    size_t count = 0;
    auto counted = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingGetNumStallReasonsParams);
    counted.numStallReasons = &count;
    NCCL_PROF_CALL(cuptiPCSamplingGetNumStallReasons, counted);
    std::vector<uint32_t> indices(count);
    std::vector<std::array<char, CUPTI_STALL_REASON_STRING_SIZE>> texts(count);
    std::vector<char*> names;
    names.reserve(count);
    for (auto& text : texts) {
      names.push_back(text.data());
    }
    auto listed = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingGetStallReasonsParams);
    listed.numStallReasons = count;
    listed.stallReasonIndex = indices.data();
    listed.stallReasons = names.data();
    NCCL_PROF_CALL(cuptiPCSamplingGetStallReasons, listed);
    for (size_t i = 0; i < count; ++i) {
      const std::string_view name(names[i]);
      if (name.rfind(kReasonPrefix, 0) == 0 && name.find(kRepeatSuffix) == std::string_view::npos) {
        reasons_[indices[i]] = name.substr(kReasonPrefix.size());
      }
    }
    return indices;
  }

  void configure(uint64_t cycles) {
    std::vector<uint32_t> indices = learn_reasons();
    own_ = std::make_unique<Buffer>(indices.size());
    read_ = std::make_unique<Buffer>(indices.size());
    std::vector<CUpti_PCSamplingConfigurationInfo> all;
    const auto set = [&](CUpti_PCSamplingConfigurationAttributeType type) -> auto& {
      all.emplace_back().attributeType = type;
      return all.back().attributeData;
    };
    // CUPTI takes the interval as a power of two.
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_PERIOD).samplingPeriodData = {
        static_cast<uint32_t>(__builtin_ctzll(cycles))};
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_STALL_REASON).stallReasonData = {indices.size(), indices.data()};
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_HARDWARE_BUFFER_SIZE).hardwareBufferSizeData = {kHardwareBufferBytes};
    // The other mode runs one kernel at a time, which would deadlock ranks that share a process.
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_COLLECTION_MODE).collectionModeData = {
        CUPTI_PC_SAMPLING_COLLECTION_MODE_CONTINUOUS};
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_ENABLE_START_STOP_CONTROL).enableStartStopControlData = {1};
    set(CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_DATA_BUFFER).samplingDataBufferData = {&own_->data()};
    auto configured = NCCL_PROF_ON_CONTEXT(CUpti_PCSamplingConfigurationInfoParams);
    configured.numAttributes = all.size();
    configured.pPCSamplingConfigurationInfo = all.data();
    NCCL_PROF_CALL(cuptiPCSamplingSetConfigurationAttribute, configured);
  }

  const std::string& demangled(const char* mangled) {
    const auto [entry, is_new] = functions_.try_emplace(mangled != nullptr ? mangled : "");
    if (is_new) {
      char* plain =
          entry->first.rfind("_Z", 0) == 0 ? __cxxabiv1::__cxa_demangle(mangled, nullptr, nullptr, nullptr) : nullptr;
      entry->second = plain != nullptr ? plain : entry->first;
      std::free(plain);
    }
    return entry->second;
  }

  // Adds CUPTI's records to `found`. CUPTI shares a function's name among records, so the name is never freed here.
  void take(const CUpti_PCSamplingData& data, PcCounts& found) {
    // This total covers the driver's kernels, and also the functions that NCCL's kernels call through a table.
    if (data.nonUsrKernelsTotalSamples > 0) {
      found.counts.push_back({0, "", 0, "", data.nonUsrKernelsTotalSamples});
    }
    for (size_t i = 0; i < data.totalNumPcs; ++i) {
      const CUpti_PCSamplingPCData& at = data.pPcData[i];
      for (size_t j = 0; j < at.stallReasonCount; ++j) {
        const auto reason = reasons_.find(at.stallReason[j].pcSamplingStallReasonIndex);
        if (reason != reasons_.end() && at.stallReason[j].samples > 0) {
          found.counts.push_back(
              {at.cubinCrc, demangled(at.functionName), at.pcOffset, reason->second, at.stallReason[j].samples});
        }
      }
    }
  }

  Context context_;
  TrackedDriverCalls tracked_;
  std::map<uint32_t, std::string> reasons_;
  std::map<std::string, std::string> functions_;
  std::unique_ptr<Buffer> own_;  // CUPTI requires a buffer for its own use.
  std::unique_ptr<Buffer> read_;
};

}  // namespace

std::unique_ptr<PcStream> open_pc_sampling(int device, uint64_t cycles) {
  return std::make_unique<CuptiPcStream>(device, cycles);
}

}  // namespace ncclprof::counters::cupti
