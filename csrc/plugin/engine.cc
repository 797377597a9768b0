#include "plugin/engine.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <system_error>
#include <utility>

#include "plugin/clock.h"
#include "plugin/gpu_samples.h"
#include "plugin/labels.h"
#include "plugin/network_switch.h"
#include "plugin/recorder.h"
#include "plugin/safeguards.h"
#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

constexpr int64_t kMillisecondNs = 1'000'000;
constexpr int64_t kSecondNs = 1000 * kMillisecondNs;
constexpr int64_t kHeartbeatNs = kSecondNs;
// A stuck file system may delay the end of a job by this much, and no more.
constexpr int64_t kMaxWriteWaitNs = 2000 * kMillisecondNs;
// The writer counts as busy if one drain finds more than 1/64 of the buffer in use. It then pauses only this long.
constexpr int64_t kBusyPauseNs = 2 * kMillisecondNs;
constexpr size_t kBusyPoolDivisor = 64;
// The last quarter of the buffer is kept for operations and channels.
constexpr size_t kReservedPoolDivisor = 4;

// Says whether to sync the file, which lets other hosts see the trace of a job that hangs. That is due soon after work
// stops, and then seldom: thousands of idle ranks must not overload a shared file system.
bool sync_is_due(uint64_t idle_heartbeats) {
  return idle_heartbeats == 1 || idle_heartbeats == 3 || (idle_heartbeats > 0 && idle_heartbeats % 8 == 0);
}

}  // namespace

Engine::Engine()
    : settings_(read_settings()),
      pid_(getpid()),
      pool_(settings_.buffer),
      recorder_(std::make_unique<Recorder>(pool_, settings_)) {}

Engine::~Engine() = default;

int Engine::add_process(ProcessIdentity process) {
  const std::scoped_lock hold(recorder_lock_);
  return recorder_->add_process(std::move(process));
}

Chunk* Engine::take_chunk(bool optional) {
  if (clock::supplied_ns == nullptr) {
    return pool_.allocate(optional ? pool_.size() / kReservedPoolDivisor : 0);
  }
  if (simulates_full_buffer_) {
    return nullptr;
  }
  if (Chunk* chunk = pool_.allocate(0); chunk != nullptr) {
    return chunk;
  }
  const std::scoped_lock hold(recorder_lock_);
  recorder_->drain();
  return pool_.allocate(0);
}

void Engine::start_thread() {
  // The job's signals must reach the job's threads, and SIGXFSZ from our writes must reach none.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  running_ = true;
  pthread_t thread{};
  const int error = pthread_create(
      &thread, nullptr,
      [](void* self) -> void* {
        pthread_setname_np(pthread_self(), "nccl-prof");
        static_cast<Engine*>(self)->run();
        return nullptr;
      },
      this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start the writer thread");
  }
  pthread_detach(thread);
}

void Engine::run() {
  prepare_for_exceptions();
  const auto period_ns = static_cast<int64_t>(settings_.flush_ms) * kMillisecondNs;
  bool warned = false;
  for (int64_t due_ns = clock::now_ns() + kMillisecondNs; running_;) {
    sleep_until(due_ns);
    const uint32_t requested = n_requested_;
    const bool stop = exiting_;
    due_ns = clock::now_ns();
    bool busy = false;
    try {
      check_operators_files();
      safeguards::print_pending_warnings();
      busy = write_once(stop || requested != n_served_, stop) > settings_.buffer / kBusyPoolDivisor;
    } catch (const std::exception& error) {
      const std::scoped_lock hold(recorder_lock_);
      recorder_->stream(0).abandon_segment();
      if (!std::exchange(warned, true)) {
        warn_without_memory("some records were dropped", error.what());
      }
    }
    due_ns += busy ? std::min(kBusyPauseNs, period_ns) : period_ns;
    running_ = !stop;
    n_served_ = requested;
  }
}

// This uses a futex, because a signal handler may call `exit` while its thread is already waiting for the writer. A
// mutex or a condition variable would then never be released.
void Engine::sleep_until(int64_t due_ns) {
  const int64_t left_ns = due_ns - clock::now_ns();
  const timespec timeout{left_ns / kSecondNs, left_ns % kSecondNs};
  if (left_ns > 0) {
    syscall(SYS_futex, &n_requested_, FUTEX_WAIT_PRIVATE, n_served_.load(), &timeout, nullptr, 0);
  }
}

void Engine::check_operators_files() {
  if (clock::now_ns() < next_file_check_ns_) {
    return;
  }
  next_file_check_ns_ = clock::now_ns() + kHeartbeatNs;
  const std::string file = settings_.dir + "/pause";
  const bool paused = access(file.c_str(), F_OK) == 0;
  labels::set_paused(Label::kPausedOutside, paused);
  // The file may be left over from an earlier job.
  if (paused && !std::exchange(warned_of_pause_, true)) {
    warn("recording is paused while " + file + " exists.");
  }
  const std::string network_file = settings_.dir + "/network-events";
  const bool wants_network = access(network_file.c_str(), F_OK) == 0;
  network_switch::set(wants_network);
  if (wants_network && !std::exchange(warned_of_network_, true)) {
    warn("network events are recorded while " + network_file + " exists.");
  }
}

size_t Engine::write_once(bool requested, bool exiting) {
  const std::scoped_lock hold(recorder_lock_);
  Stream& stream = recorder_->stream(0);
  recorder_->notice_closes(stream);
  const size_t bytes = recorder_->drain();
  gpu_samples::write_to(stream);
  const int64_t now_ns = recorder_->drained_until_ns();
  const bool heartbeat_is_due = now_ns >= next_heartbeat_ns_ && stream.has_open_comms();
  const bool needs_heartbeat = heartbeat_is_due || requested || stream.has_closing_comms();
  recorder_->release(stream, needs_heartbeat);
  if (needs_heartbeat) {
    stream.write_heartbeat(now_ns, exiting);
  } else {
    stream.flush(now_ns);
  }
  idle_heartbeats_ = bytes > 0 ? 0 : idle_heartbeats_;
  if (heartbeat_is_due) {
    next_heartbeat_ns_ = now_ns + kHeartbeatNs;
    if (sync_is_due(idle_heartbeats_++)) {
      stream.sync();
    }
  }
  return bytes;
}

void Engine::await_write(bool exiting) {
  if (exiting) {
    exiting_ = true;
  }
  const uint32_t ticket = ++n_requested_;
  syscall(SYS_futex, &n_requested_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  const auto is_served = [&](uint32_t requested) { return static_cast<int32_t>(n_served_ - requested) >= 0; };
  // If the writer is still stuck since an earlier wait timed out, do not wait again.
  if (!is_served(timed_out_request_)) {
    return;
  }
  const int64_t deadline_ns = clock::now_ns() + kMaxWriteWaitNs;
  while (running_ && !is_served(ticket)) {
    if (clock::now_ns() >= deadline_ns) {
      timed_out_request_ = ticket;
      return;
    }
    const timespec pause{0, kMillisecondNs / 4};
    nanosleep(&pause, nullptr);
  }
}

int Engine::write_now(int process, bool exited) {
  safeguards::print_pending_warnings();
  const std::scoped_lock hold(recorder_lock_);
  Stream& stream = recorder_->stream(process);
  recorder_->notice_closes(stream);
  recorder_->drain();
  recorder_->release(stream, true);
  stream.write_heartbeat(clock::now_ns(), exited);
  return stream.first_error();
}

}  // namespace ncclprof::plugin
