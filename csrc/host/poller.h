// The thread that polls the devices of a live run: one in which this code takes NCCL's place, on the real clock.
//
// A "pass" polls everything once. Work is "posted" when another thread hands it to one of the polled objects.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace ncclprof::host {

// Something that a Poller polls. Only the polling thread calls these functions.
class Pollable {
 public:
  // Polls once, and returns whether there was any progress.
  virtual bool pass() = 0;
  // Returns whether all the work that was posted has ended.
  [[nodiscard]] virtual bool is_idle() const = 0;

 protected:
  ~Pollable() = default;
};

// The thread sleeps while no work is posted, until `wake` is called. While work is outstanding, it spins for `spin`
// after the last progress. It then pauses between passes, and the pauses grow as the wait goes on.
class Poller {
 public:
  using Clock = std::chrono::steady_clock;

  // Each of `polled` must outlive `stop`.
  Poller(std::vector<Pollable*> polled, Clock::duration spin);
  ~Poller() { stop(); }
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;

  // Wakes the thread. Call it after each post, from any thread.
  void wake();
  // Stops the thread after one last pass, which sees all that was written before this call.
  void stop();
  [[nodiscard]] uint64_t n_passes() const { return n_passes_.load(std::memory_order_relaxed); }

 private:
  void run();
  bool pass();
  void wait_for_work(Clock::duration idle_time);

  std::vector<Pollable*> polled_;
  Clock::duration spin_;
  Clock::time_point last_progress_at_ = Clock::now();
  std::mutex lock_;
  std::condition_variable woken_;
  bool is_woken_ = false;
  std::atomic<bool> is_stopping_{false};
  std::atomic<uint64_t> n_passes_{0};
  std::thread thread_;
};

}  // namespace ncclprof::host
