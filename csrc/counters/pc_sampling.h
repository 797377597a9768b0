// A service that samples program counters (PCs) on some devices, and delivers the counts to a sink.
//
// A background thread reads the samples every few seconds. Only one such service may be active in a process, and
// not while metrics are being sampled.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "counters/backend.h"
#include "counters/claims.h"
#include "counters/ticker.h"

namespace ncclprof::counters {

// Any thread may call these functions, but not from within the sink.
class PcSampling {
 public:
  using Sink = std::function<void(const abi::PcBatch&)>;

  PcSampling(Backend& gpus, Sink sink) : gpus_(&gpus), sink_(std::move(sink)) {}
  ~PcSampling() { stop(); }
  PcSampling(const PcSampling&) = delete;
  PcSampling& operator=(const PcSampling&) = delete;

  // Configures a device, which may be done only once. Empty text and an interval of 0 choose the device's defaults.
  void configure(int device, const std::string& method, const std::string& unit, uint64_t interval);
  // Starts sampling. A device that the program has not used yet is sampled from its first use.
  void start();
  // Both functions return once the sink has received all that was sampled.
  void flush();
  void stop();

 private:
  struct Device {
    PcOption option;
    uint64_t interval = 0;
    bool has_failed = false;
    std::unique_ptr<PcStream> stream{};
    // These two are set until the program first uses the device. That thread then opens the stream.
    std::future<std::unique_ptr<PcStream>> early_stream{};
    std::unique_ptr<Watch> watch{};
  };

  void begin(int number, Device& device);
  // While the service is active, calls `begin` for each device that has no stream and has not failed. Without
  // `may_throw`, a failure goes to the sink.
  void begin_all(bool may_throw);
  // Closes every stream and gives up the claim. The devices stay configured.
  void end_all();
  void deliver_samples(bool all);
  Ticker::Pause tick();

  Backend* gpus_;
  Sink sink_;
  std::mutex lifecycle_lock_;  // This lock is taken before `lock_`, and never by the ticker.
  std::mutex lock_;
  std::map<int, Device> devices_;
  std::unique_ptr<Claim> claim_;  // It is set while the service is active.
  std::chrono::steady_clock::time_point next_read_;
  std::unique_ptr<Ticker> ticker_;
};

}  // namespace ncclprof::counters
