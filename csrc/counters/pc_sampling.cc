#include "counters/pc_sampling.h"

#include <algorithm>
#include <vector>

#include "counters/grouping.h"

namespace ncclprof::counters {
namespace {

// How often the background thread checks for streams that were opened at a device's first use, and for a due read.
constexpr std::chrono::milliseconds kTickPeriod{200};
// Each read repeats the addresses that were seen, so frequent ones would only make the trace larger.
constexpr std::chrono::milliseconds kReadPeriod{2000};

std::string describe(const PcOption& option) {
  return option.method + ", every " + std::to_string(option.min) + " to " + std::to_string(option.max) + " " +
         option.unit + (option.only_powers_of_two ? " in powers of two" : "");
}

}  // namespace

void PcSampling::configure(int device, const std::string& method, const std::string& unit, uint64_t interval) {
  const std::scoped_lock hold(lock_);
  const std::string gpu = "GPU " + std::to_string(device);
  if (devices_.count(device) > 0) {
    throw Failure("PC sampling is already configured on " + gpu + ", and that is done once.");
  }
  Names supported;
  for (const PcOption& option : gpus_->pc_options(device)) {
    const uint64_t wanted = interval == 0 ? option.default_interval : interval;
    if ((method.empty() || method == option.method) && (unit.empty() || unit == option.unit) && wanted >= option.min &&
        wanted <= option.max && (!option.only_powers_of_two || (wanted & (wanted - 1)) == 0)) {
      devices_[device] = {option, wanted};
      begin_all(true);
      return;
    }
    supported.push_back(describe(option));
  }
  throw Failure(gpu + " cannot sample PCs like that. It supports: " +
                (supported.empty() ? "none" : joined(supported, "; ")) + ".");
}

// Opens a device's stream, or arranges for that to happen at the device's first use. Starting during the program's
// first launches can deadlock, so the ticker's thread never does it. The thread that creates the context does, and
// takes none of this class's locks.
void PcSampling::begin(int number, Device& device) {
  const auto open = [gpus = gpus_, number, option = device.option, interval = device.interval] {
    return gpus->open_pc(number, option, interval);
  };
  const auto is_opened = [&] {
    return device.early_stream.valid() &&
           device.early_stream.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  if (device.watch) {
    if (is_opened()) {
      device.watch.reset();
      device.stream = device.early_stream.get();
    }
    return;
  }
  const auto task = std::make_shared<std::packaged_task<std::unique_ptr<PcStream>()>>(open);
  if (!gpus_->is_in_use(number)) {
    device.early_stream = task->get_future();
    device.watch = gpus_->on_first_use(number, [task] { (*task)(); });
    // Ask again, because another thread may have begun to use the device just before the watch was set up.
    if (!gpus_->is_in_use(number)) {
      return;
    }
    device.watch.reset();
  }
  device.stream = is_opened() ? device.early_stream.get() : open();
}

void PcSampling::begin_all(bool may_throw) {
  for (auto& [number, device] : devices_) {
    try {
      if (claim_ && !device.stream && !device.has_failed) {
        begin(number, device);
      }
    } catch (const std::exception& error) {
      device.has_failed = true;
      if (may_throw) {
        throw;
      }
      sink_({number, 0, nullptr, 0, error.what()});
    }
  }
}

void PcSampling::end_all() {
  for (auto& [number, device] : devices_) {
    device.watch.reset();
    device = {device.option, device.interval};
  }
  claim_.reset();
}

void PcSampling::start() {
  const std::scoped_lock hold(lifecycle_lock_, lock_);
  if (devices_.empty()) {
    throw Failure("configure a device before starting PC sampling.");
  }
  if (!claim_) {
    claim_ = std::make_unique<Claim>(Claim::kPcSampling);
    next_read_ = std::chrono::steady_clock::now() + kReadPeriod;
  }
  try {
    begin_all(true);
    if (!ticker_) {
      ticker_ = std::make_unique<Ticker>(kTickPeriod, [this] { return tick(); });
    }
  } catch (...) {
    if (!ticker_) {
      end_all();
    }
    throw;
  }
}

Ticker::Pause PcSampling::tick() {
  const std::scoped_lock hold(lock_);
  begin_all(false);
  if (const auto now = std::chrono::steady_clock::now(); now >= next_read_) {
    next_read_ = now + kReadPeriod;
    deliver_samples(false);
  }
  return kTickPeriod;
}

void PcSampling::deliver_samples(bool all) {
  for (auto& [number, device] : devices_) {
    try {
      const PcCounts read = device.stream ? device.stream->read(all) : PcCounts{};
      std::vector<abi::PcRow> rows;
      rows.reserve(read.counts.size());
      for (const PcCount& count : read.counts) {
        rows.push_back({count.module, count.function.c_str(), count.address, count.reason.c_str(), count.n_samples});
      }
      if (!rows.empty() || read.n_dropped > 0) {
        sink_({number, rows.size(), rows.data(), read.n_dropped, nullptr});
      }
    } catch (const std::exception& error) {
      device.stream.reset();
      device.has_failed = true;
      sink_({number, 0, nullptr, 0, error.what()});
    }
  }
}

void PcSampling::flush() {
  const std::scoped_lock hold(lock_);
  begin_all(false);
  deliver_samples(true);
}

void PcSampling::stop() {
  const std::scoped_lock hold_lifecycle(lifecycle_lock_);
  ticker_.reset();
  const std::scoped_lock hold(lock_);
  begin_all(false);
  deliver_samples(true);
  end_all();
}

}  // namespace ncclprof::counters
