// The Engine owns the buffer and the writer thread that empties it. There is one for each process.
//
// The writer wakes every NCCL_PROF_FLUSH_MS, or sooner if it is busy or is asked to. It then drains the buffer through
// the Recorder, and writes the result. Once a second it adds a heartbeat, which says that the trace is complete up to
// that time.
//
// A stand-in is a program that calls the plugin in place of NCCL, such as the simulator. If one supplies the clock,
// there is no writer thread, and the stand-in's own threads do this work.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "plugin/buffer.h"
#include "plugin/identity.h"
#include "plugin/settings.h"

namespace ncclprof::plugin {

class Recorder;

// It is never destroyed, because NCCL's threads may call the plugin while the process exits.
class Engine {
 public:
  Engine();
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int pid() const { return pid_; }
  // Adds a process that gets trace files of its own, and returns its number. Only a stand-in adds more than one.
  int add_process(ProcessIdentity process);

  // Returns a free chunk, or null if the buffer is full. Optional events may not use the last quarter of the buffer.
  // With a supplied clock, this drains a full buffer instead, so that nothing is lost.
  Chunk* take_chunk(bool optional);
  // Lets a stand-in simulate a full buffer.
  void set_buffer_full(bool is_full) { simulates_full_buffer_ = is_full; }

  // Starts the writer thread. Use it only with the real clock.
  void start_thread();
  // Waits until all that is recorded has been written, but for no more than two seconds.
  void await_write(bool exiting);

  // Writes on the calling thread, and returns 0 or an errno. Use it only with a supplied clock.
  int write_now(int process, bool exited);

 private:
  void run();
  // Sleeps until `due_ns`, or until another thread requests a write.
  void sleep_until(int64_t due_ns);
  // Drains the buffer and writes it. Returns how many bytes were drained.
  size_t write_once(bool requested, bool exiting);
  // Looks, once a second, for the two files that a person can create in the trace's folder while the job runs: `pause`
  // pauses the recording, and `network-events` turns on network events.
  void check_operators_files();

  Settings settings_;
  int pid_;
  ChunkPool pool_;
  std::mutex recorder_lock_;
  std::unique_ptr<Recorder> recorder_;
  int64_t next_heartbeat_ns_ = 0;
  int64_t next_file_check_ns_ = 0;
  bool warned_of_pause_ = false;
  bool warned_of_network_ = false;
  uint64_t idle_heartbeats_ = 0;  // The heartbeats since a drain last found any records.
  std::atomic<bool> simulates_full_buffer_{false};

  // `await_write` numbers each request for a write, and the writer publishes the last number that it has served.
  std::atomic<uint32_t> n_requested_{0};
  std::atomic<uint32_t> n_served_{0};
  std::atomic<uint32_t> timed_out_request_{0};
  std::atomic<bool> exiting_{false};
  std::atomic<bool> running_{false};
};

// This is null until the first init, and again in the child of a fork.
inline std::atomic<Engine*> engine;

}  // namespace ncclprof::plugin
