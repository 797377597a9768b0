#include "plugin/engine.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <system_error>
#include <utility>

#include "plugin/clock.h"
#include "plugin/recorder.h"
#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

constexpr int64_t kBeatNs = 1'000'000'000;
// A stuck file system may cost a job this much at its end, and no more.
constexpr std::chrono::seconds kLongestWait{2};
// The pause between drains while records come fast.
constexpr std::chrono::milliseconds kBusyPause{2};
constexpr size_t kBusyShareOfPool = 64;
constexpr size_t kReservedShareOfPool = 4;

// Soon at first, and then seldom: thousands of idle ranks must not hammer a shared file system.
bool sync_is_due(uint64_t idle_beats) {
  return idle_beats == 1 || idle_beats == 3 || (idle_beats > 0 && idle_beats % 8 == 0);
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
    return pool_.take(optional ? pool_.size() / kReservedShareOfPool : 0);
  }
  if (Chunk* chunk = pool_.take(0); chunk != nullptr) {
    return chunk;
  }
  const std::scoped_lock hold(recorder_lock_);
  recorder_->drain();
  return pool_.take(0);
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
  const std::chrono::milliseconds period(settings_.flush_ms);
  std::unique_lock hold(control_lock_);
  auto due = std::chrono::steady_clock::now() + std::min(kBusyPause, period);
  while (running_) {
    control_.wait_until(hold, due, [&] { return n_asked_ != n_answered_; });
    const uint64_t asked = n_asked_;
    const bool was_asked = asked != n_answered_;
    bool stop = exiting_;
    hold.unlock();
    const auto began = std::chrono::steady_clock::now();
    try {
      const bool busy = write_once(was_asked, stop) > settings_.buffer / kBusyShareOfPool;
      due = began + (busy ? std::min(kBusyPause, period) : period);
    } catch (const std::exception& error) {
      stop = true;
      warn_without_memory("recording has stopped", error.what());
    }
    hold.lock();
    n_answered_ = asked;
    running_ = !stop;
    control_.notify_all();
  }
}

size_t Engine::write_once(bool asked, bool exiting) {
  const std::scoped_lock hold(recorder_lock_);
  Stream& stream = recorder_->stream(0);
  recorder_->notice_closes(stream);
  const size_t bytes = recorder_->drain();
  const int64_t now_ns = recorder_->drained_until_ns();
  const bool beat_is_due = now_ns >= next_beat_ns_ && stream.has_open_comms();
  const bool beats = beat_is_due || asked || stream.has_closing_comms();
  recorder_->release(stream, beats);
  if (beats) {
    stream.beat(now_ns, exiting);
  } else {
    stream.flush(now_ns);
  }
  idle_beats_ = bytes > 0 ? 0 : idle_beats_;
  if (beat_is_due) {
    next_beat_ns_ = now_ns + kBeatNs;
    if (sync_is_due(idle_beats_++)) {
      stream.sync();
    }
  }
  return bytes;
}

void Engine::await_write(bool exiting) {
  std::unique_lock hold(control_lock_);
  const uint64_t ticket = ++n_asked_;
  exiting_ = exiting_ || exiting;
  control_.notify_all();
  control_.wait_for(hold, kLongestWait, [&] { return n_answered_ >= ticket || !running_; });
}

int Engine::write_now(int process, bool exited) {
  const std::scoped_lock hold(recorder_lock_);
  Stream& stream = recorder_->stream(process);
  recorder_->notice_closes(stream);
  recorder_->drain();
  recorder_->release(stream, true);
  stream.beat(clock::now_ns(), exited);
  return stream.first_error();
}

}  // namespace ncclprof::plugin
