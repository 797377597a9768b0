#include "counters/sampler.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "counters/grouping.h"

namespace ncclprof::counters {
namespace {

// After a stop, decoding goes on until this many tries in a row have given nothing.
constexpr int kMaxEmptyDecodes = 4;
constexpr std::chrono::milliseconds kDecodeRetryPause{2};
// Nothing is sampled during a switch between groups, so a group's turn lasts this many times as long as the switch.
constexpr int kTurnToSwitchRatio = 9;

void check(const char* name, uint64_t value, uint64_t min, uint64_t max, const char* range) {
  if (value < min || value > max) {
    throw Failure(std::string(name) + " must be " + range + ".");
  }
}

}  // namespace

Sampler::Sampler(Backend& gpus, const abi::SamplerSettings& settings, Sink sink)
    : gpus_(&gpus), settings_(settings), sink_(std::move(sink)) {
  check("the hardware buffer", settings.buffer_bytes, 64'000, 4'000'000'000, "from 64KB to 4GB");
  check("the interval", settings.interval_us, 10, 1'000'000, "from 10 us to 1 s");
  check("the time between decodes", settings.decode_ms, 1, 60'000, "from 1 ms to 60 s");
  check("the samples in a decode", settings.samples_per_decode, 2, 100'000, "from 2 to 100,000");
  check("the devices for a thread", settings.devices_per_thread, 1, 1024, "from 1 to 1,024");
}

Sampler::~Sampler() { halt(); }

void Sampler::add(int device, const std::string& metrics) {
  const std::scoped_lock hold(lock_);
  for (const auto& other : devices_) {
    if (other->number == device) {
      return;
    }
  }
  auto added = std::make_unique<Device>();
  added->number = device;
  added->groups = groups_for(*gpus_, device, metrics);
  devices_.reserve(devices_.size() + 1);
  if (is_running_) {
    begin(*added);
  }
  devices_.push_back(std::move(added));
}

void Sampler::begin(Device& device) {
  auto claim = std::make_unique<Claim>(device.number);
  auto stream = gpus_->open_metrics(device.number, settings_);
  stream->start(device.groups[device.turn]);
  // A device with several groups gets its own thread. A switch takes so long that other devices would lose samples.
  if (workers_.empty() || workers_.back()->devices.size() == settings_.devices_per_thread || device.groups.size() > 1 ||
      workers_.back()->devices.front()->groups.size() > 1) {
    auto added = std::make_unique<Worker>();
    Worker* worker = added.get();
    // Decode more often than was asked if necessary. One period may produce only 2/5 of the samples that a decode can
    // take, so that a late decode still has room for its samples.
    const Ticker::Pause period(
        std::min(settings_.decode_ms * 1000, settings_.samples_per_decode * settings_.interval_us * 2 / 5));
    worker->ticker = std::make_unique<Ticker>(period, [this, worker, period] {
      const std::scoped_lock hold(worker->lock);
      for (Device* each : worker->devices) {
        service_device(*each, false);
      }
      return period;
    });
    workers_.push_back(std::move(added));  // Only now, since starting the thread may throw.
  }
  const std::scoped_lock hold(workers_.back()->lock);
  workers_.back()->devices.push_back(&device);
  device.claim = std::move(claim);
  device.stream = std::move(stream);
}

void Sampler::start() {
  const std::scoped_lock hold(lock_);
  if (std::exchange(is_running_, true)) {
    return;
  }
  try {
    for (const auto& device : devices_) {
      begin(*device);
    }
  } catch (...) {
    halt();
    throw;
  }
}

void Sampler::stop() {
  const std::scoped_lock hold(lock_);
  halt();
}

void Sampler::halt() {
  is_running_ = false;
  for (const auto& worker : workers_) {
    worker->ticker.reset();
  }
  workers_.clear();
  for (const auto& device : devices_) {
    service_device(*device, true);
    device->stream.reset();
    device->claim.reset();
  }
}

// Decodes a device's samples and passes them to the sink. Returns how many there were.
size_t Sampler::deliver_samples(Device& device) {
  const Names& group = device.groups[device.turn];
  const std::string names = joined(group);
  size_t total = 0;
  // If samples come faster than they are decoded, the other devices and a stop must still get their turn.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(settings_.decode_ms);
  for (bool has_more = true; has_more;) {
    const Samples samples = device.stream->decode();
    const size_t count = samples.times_ns.size() / 2;
    if (count > 0 || samples.overflowed) {
      sink_({device.number, names.c_str(), group.size(), count, samples.times_ns.data(), samples.values.data(),
             samples.overflowed ? 1U : 0U, nullptr});
    }
    total += count;
    has_more = samples.has_more && std::chrono::steady_clock::now() < deadline;
  }
  return total;
}

void Sampler::drain(Device& device) {
  device.stream->stop();
  for (int n_empty = 0; n_empty < kMaxEmptyDecodes;) {
    if (deliver_samples(device) > 0) {
      n_empty = 0;
    } else if (++n_empty < kMaxEmptyDecodes) {
      std::this_thread::sleep_for(kDecodeRetryPause);
    }
  }
}

// Delivers a device's samples, and switches to its next group if that is due. With `is_last`, it stops the device.
void Sampler::service_device(Device& device, bool is_last) try {
  if (!device.stream) {
    return;
  }
  const auto began = std::chrono::steady_clock::now();
  if (!is_last && (device.groups.size() == 1 || began < device.turn_ends)) {
    deliver_samples(device);
    return;
  }
  drain(device);
  device.turn = (device.turn + 1) % device.groups.size();
  if (!is_last) {
    device.stream->start(device.groups[device.turn]);
    // The first turns are short, so that even a short job yields every metric.
    device.has_sampled_all_groups |= device.turn + 1 == device.groups.size();
    const auto now = std::chrono::steady_clock::now();
    device.turn_ends = device.has_sampled_all_groups ? now + kTurnToSwitchRatio * (now - began) : now;
  }
} catch (const std::exception& error) {
  device.stream.reset();
  sink_({device.number, "", 0, 0, nullptr, nullptr, 0, error.what()});
}

}  // namespace ncclprof::counters
