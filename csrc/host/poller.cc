#include "host/poller.h"

#include <algorithm>
#include <utility>

namespace ncclprof::host {
namespace {

using std::chrono::microseconds;

// Linux rounds a shorter sleep up to this.
constexpr microseconds kMinPause{50};
// The device overwrites a channel's timestamps after 64 works (see host/rings.h), so pauses must stay short. A live
// device takes longer than this to run a tenth of that many.
constexpr microseconds kMaxPause{1000};
// A pause lasts this fraction (1/8) of the time since the last progress.
constexpr int kIdleTimeDivisor = 8;
// With nothing posted, spin this long: the next call usually comes sooner, and waking takes tens of microseconds.
constexpr microseconds kIdleSpin{200};

}  // namespace

Poller::Poller(std::vector<Pollable*> polled, Clock::duration spin)
    : polled_(std::move(polled)), spin_(spin), thread_([this] { run(); }) {}

void Poller::wake() {
  {
    const std::scoped_lock hold(lock_);
    is_woken_ = true;
  }
  woken_.notify_one();
}

void Poller::stop() {
  if (thread_.joinable()) {
    is_stopping_.store(true, std::memory_order_release);
    wake();
    thread_.join();
  }
}

bool Poller::pass() {
  bool moved = false;
  for (Pollable* each : polled_) {
    moved = each->pass() || moved;
  }
  n_passes_.store(n_passes() + 1, std::memory_order_relaxed);
  return moved;
}

void Poller::wait_for_work(Clock::duration idle_time) {
  const bool is_idle =
      std::all_of(polled_.begin(), polled_.end(), [](const Pollable* each) { return each->is_idle(); });
  if (idle_time < (is_idle ? std::min<Clock::duration>(spin_, kIdleSpin) : spin_)) {
    return;
  }
  std::unique_lock hold(lock_);
  const auto is_woken = [&] { return is_woken_; };
  if (is_idle) {
    woken_.wait(hold, is_woken);
  } else {
    woken_.wait_for(hold, std::clamp<Clock::duration>(idle_time / kIdleTimeDivisor, kMinPause, kMaxPause), is_woken);
  }
  if (std::exchange(is_woken_, false)) {
    last_progress_at_ = Clock::now();
  }
}

void Poller::run() {
  while (!is_stopping_.load(std::memory_order_acquire)) {
    if (pass()) {
      last_progress_at_ = Clock::now();
    } else {
      wait_for_work(Clock::now() - last_progress_at_);
    }
  }
  pass();
}

}  // namespace ncclprof::host
