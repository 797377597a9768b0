// The interface between the counters library and a GPU vendor's tools. The folder cupti/ implements it for NVIDIA.
//
// A back end can sample metrics, such as memory bandwidth, and program counters (PCs). Any call may throw Failure.
// Any thread may call the back end, but only one thread at a time may use a stream.
//
// A "pass" is one configuration of the GPU's counters. Metrics that need several passes cannot be sampled together.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "abi/counters.h"

namespace ncclprof::counters {

using Names = std::vector<std::string>;

// An error that is shown to the user as it is. Its text names the cause and the way out.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Metric {
  std::string name;
  std::string description;
};

struct Samples {
  std::vector<int64_t> times_ns;  // Each sample's start and end, in Unix time.
  std::vector<double> values;     // Each sample's metrics, in the order in which they were chosen.
  bool overflowed = false;        // True if samples were lost because a buffer was full.
  bool has_more = false;          // True if another `decode` may return more samples at once.
};

// Samples a device's metrics. It has exclusive use of the device's counters while it lives.
class MetricStream {
 public:
  virtual ~MetricStream() = default;
  // Starts sampling. The hardware must be able to collect all the metrics in one pass.
  virtual void start(const Names& metrics) = 0;
  // Stops sampling. The last samples may take a while to reach `decode`.
  virtual void stop() = 0;
  // Returns the new samples, but no more than `samples_per_decode`.
  virtual Samples decode() = 0;
};

// A way in which a device can sample PCs, with the intervals that it allows.
struct PcOption {
  std::string method;
  std::string unit;
  uint64_t min;
  uint64_t max;
  bool only_powers_of_two;
  uint64_t default_interval;
};

// The samples at one address with one stall reason. The function and the reason are empty for code that the vendor
// does not describe.
struct PcCount {
  uint64_t module;  // Identifies the compiled GPU code that holds the function.
  std::string function;
  uint64_t address;  // The offset from the function's start.
  std::string reason;
  uint64_t n_samples;
};

struct PcCounts {
  std::vector<PcCount> counts;
  uint64_t n_dropped = 0;
};

// Samples a device's PCs from the moment that it is created.
class PcStream {
 public:
  virtual ~PcStream() = default;
  // Returns what has reached the host since the last call. With `all`, it first fetches everything sampled so far.
  virtual PcCounts read(bool all) = 0;
};

// An action that `Backend::on_first_use` has registered. Destroying the Watch cancels the action, or waits for it to
// end if it is running.
class Watch {
 public:
  virtual ~Watch() = default;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual int n_devices() = 0;
  // Returns an id for the device that is the same in every process.
  virtual std::string uuid(int device) = 0;
  // Returns whether the program has begun to use the device. Asking does not initialize the device.
  virtual bool is_in_use(int device) = 0;
  // Calls `action` once, on the thread that begins to use the device, before that thread goes on.
  virtual std::unique_ptr<Watch> on_first_use(int device, std::function<void()> action) = 0;

  virtual std::vector<Metric> metrics(int device) = 0;
  // Returns the metrics that "default" stands for. A device may lack some of them.
  virtual Names default_metrics() = 0;
  // Returns how many passes the hardware needs to collect these metrics, or 0 if the device lacks one of them.
  virtual size_t n_passes(int device, const Names& metrics) = 0;
  virtual std::unique_ptr<MetricStream> open_metrics(int device, const abi::SamplerSettings& settings) = 0;

  virtual std::vector<PcOption> pc_options(int device) = 0;
  virtual std::unique_ptr<PcStream> open_pc(int device, const PcOption& option, uint64_t interval) = 0;
};

// Returns the back end. Each build of the library links one definition: CUPTI's, or the tests' double.
Backend& backend();

}  // namespace ncclprof::counters
