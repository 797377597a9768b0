// A service that samples metrics on some devices, and delivers the samples to a sink, which is the caller's function.
//
// Background threads decode the samples: they fetch them from the GPU's buffer and compute their metrics. If the GPU
// cannot count all of a device's metrics at once, they are split into groups, and the groups take turns.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "counters/backend.h"
#include "counters/claims.h"
#include "counters/ticker.h"

namespace ncclprof::counters {

// Any thread may call these functions, but not from within the sink.
class Sampler {
 public:
  // The sink may be called for different devices at once. For one device, it is called in order of time.
  using Sink = std::function<void(const abi::MetricBatch&)>;

  Sampler(Backend& gpus, const abi::SamplerSettings& settings, Sink sink);
  ~Sampler();
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;

  // Adds a device. If the sampler is running, the device is sampled from now on.
  void add(int device, const std::string& metrics);
  // Starts sampling, unless it is already running. If the start fails, every device is left stopped.
  void start();
  // Stops sampling, and returns once the sink has received every sample.
  void stop();

 private:
  struct Device {
    int number = 0;
    std::vector<Names> groups;
    // The index of the group that is being sampled.
    size_t turn = 0;
    bool has_sampled_all_groups = false;
    std::chrono::steady_clock::time_point turn_ends;
    std::unique_ptr<Claim> claim;
    std::unique_ptr<MetricStream> stream;
  };
  // A thread, and the devices whose samples it decodes.
  struct Worker {
    std::mutex lock;
    std::vector<Device*> devices;
    std::unique_ptr<Ticker> ticker;
  };

  // Starts sampling a device, and gives it to a worker.
  void begin(Device& device);
  // Does the work of `stop`, without taking the lock.
  void halt();
  size_t deliver_samples(Device& device);
  // Stops a device's stream, and delivers its last samples.
  void drain(Device& device);
  void service_device(Device& device, bool is_last);

  Backend* gpus_;
  abi::SamplerSettings settings_;
  Sink sink_;
  std::mutex lock_;
  bool is_running_ = false;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace ncclprof::counters
