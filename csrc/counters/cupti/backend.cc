// The back end for NVIDIA's GPUs, which uses CUPTI.

#include "counters/backend.h"

#include <string>
#include <utility>

#include "counters/cupti/catalogue.h"
#include "counters/cupti/driver_callbacks.h"
#include "counters/cupti/libraries.h"
#include "counters/cupti/streams.h"

namespace ncclprof::counters {
namespace {

using cupti::check;

class Cupti : public Backend {
 public:
  int n_devices() override {
    // This lookup throws if CUPTI is missing, or is too old to sample metrics.
    cupti::in_cupti("cuptiPmSamplingEnable");
    int count = 0;
    check(NCCL_PROF_CUDA(cuInit)(0), "cuInit");
    check(NCCL_PROF_CUDA(cuDeviceGetCount)(&count), "cuDeviceGetCount");
    return count;
  }

  std::string uuid(int device) override {
    CUuuid uuid{};
    check(NCCL_PROF_CUDA(cuDeviceGetUuid_v2)(&uuid, device), "cuDeviceGetUuid");
    return {&uuid.bytes[0], sizeof uuid.bytes};
  }

  bool is_in_use(int device) override {
    unsigned flags = 0;
    int is_active = 0;
    const CUresult result = NCCL_PROF_CUDA(cuDevicePrimaryCtxGetState)(device, &flags, &is_active);
    check(result == CUDA_ERROR_NOT_INITIALIZED ? CUDA_SUCCESS : result, "cuDevicePrimaryCtxGetState");
    return is_active != 0;
  }

  std::unique_ptr<Watch> on_first_use(int device, std::function<void()> action) override {
    return cupti::watch_for_context(device, std::move(action));
  }

  std::vector<Metric> metrics(int device) override { return cupti::metrics_of(cupti::chip_of(device)); }

  Names default_metrics() override {
    return {"sm__cycles_active.avg.pct_of_peak_sustained_elapsed",
            "dram__throughput.avg.pct_of_peak_sustained_elapsed",
            "dram__bytes_read.sum",
            "dram__bytes_write.sum",
            "nvlrx__bytes.sum",
            "nvltx__bytes.sum",
            "pcie__read_bytes.sum",
            "pcie__write_bytes.sum"};
  }

  size_t n_passes(int device, const Names& metrics) override {
    return cupti::MetricConfig(cupti::chip_of(device), metrics).n_passes();
  }

  std::unique_ptr<MetricStream> open_metrics(int device, const abi::SamplerSettings& settings) override {
    return cupti::open_pm_sampling(device, settings);
  }

  // Every GPU that CUPTI can sample accepts these intervals. Asking a GPU would initialise the driver.
  std::vector<PcOption> pc_options(int /*device*/) override {
    // This lookup throws if CUPTI is missing, or is too old to sample PCs.
    cupti::in_cupti("cuptiPCSamplingEnable");
    return {{"continuous", "cycles", uint64_t{1} << 5U, uint64_t{1} << 31U, true, uint64_t{1} << 16U}};
  }

  std::unique_ptr<PcStream> open_pc(int device, const PcOption& /*option*/, uint64_t interval) override {
    return cupti::open_pc_sampling(device, interval);
  }
};

}  // namespace

Backend& backend() {
  static auto* one = new Cupti;
  return *one;
}

}  // namespace ncclprof::counters
