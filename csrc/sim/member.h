// One simulated rank of one communicator. It turns the scheduled times of its kernels into calls to the plugin.
//
// `call` raises the host's events for a kernel, and queues the kernel. For each stage of the kernel, a Script then
// lists what the device and the network do. `poll` carries out the entries that are due, which write to the rings,
// and lets the progress engine read those rings, just as in a live run.
//
// A stage is a set of a kernel's calls that run at the same time. The rings are the buffers in which the device writes
// when each channel's work starts and ends. See sim/program.h, host/rings.h and host/progress.h.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "host/call_events.h"
#include "host/fifo.h"
#include "host/plugin.h"
#include "host/progress.h"
#include "host/proxy_events.h"
#include "sim/release_proxy.h"
#include "sim/script.h"
#include "sim/timeline.h"

namespace ncclprof::sim {

// A clock that differs from the simulation's true time by an offset and a drift.
struct Clock {
  int64_t offset_ns = 0;
  double drift = 0;

  [[nodiscard]] int64_t at(int64_t true_ns) const {
    return offset_ns + true_ns + static_cast<int64_t>(drift * static_cast<double>(true_ns));
  }
};

// A timeline that is being played, with the plugin's handle for each of its tasks.
struct Playback {
  std::unique_ptr<Timeline> timeline;
  std::vector<void*> handles;
};

// The state that all members share.
struct SharedState {
  // What the replays of a call need from its capture into a CUDA graph.
  struct Captured {
    void* api_handle = nullptr;
    uint32_t mask = 0;
  };

  const host::Plugin* plugin;
  Pace pace;
  int pid;
  std::optional<Release> release;    // The NCCL whose defects are simulated, if any.
  std::vector<Captured> captured{};  // Indexed by Task::graph.
  // Scratch space for the calls of the current kernel.
  std::vector<host::Call> calls{};
};

class Member {
 public:
  Member(const MemberSpec& spec, Clock host_clock, Clock gpu_clock, SharedState& shared);

  // Makes the calls of one action, at their scheduled time.
  void call(const std::shared_ptr<Playback>& playback, int32_t action);
  // Carries out all that is due by `now_ns`, and polls the rings.
  void poll(int64_t now_ns);
  // Returns when `poll` is next due, or kNever.
  [[nodiscard]] int64_t next_poll_ns();
  // Polls one last time. If the rank will go on to `finalize`, it also wakes the proxy thread, as NCCL does.
  void finish(int64_t now_ns, bool finalizes);

  [[nodiscard]] const MemberSpec& spec() const { return spec_; }
  [[nodiscard]] const host::ProgressEngine::Counts& counts() const {
    return release_proxy_ ? release_proxy_->counts() : engine_.counts();
  }
  // Returns whether ncclCommDestroy would wait for ever. Call it after `finish`.
  [[nodiscard]] bool blocks_destroy() const { return release_proxy_ && release_proxy_->blocks_destroy(); }

 private:
  struct Kernel {
    std::shared_ptr<Playback> playback;
    int32_t action = 0;
    int32_t next_task = 0;
    int64_t enqueue_ns = kNever;
    uint32_t mask = 0;  // The plugin's mask when the call was made or captured.
    bool is_enqueued = false;
    bool has_child_events = false;  // NCCL would raise events below its Coll and P2p events.
    bool has_channel_events = false;
  };
  struct DeviceChannel {
    host::ChannelRings rings;
    uint64_t n_started = 0;
    uint64_t n_completed = 0;
  };

  void set_clock(int64_t true_ns) const { host::supplied_ns = host_clock_.at(true_ns); }
  [[nodiscard]] TaskRules rules_for(const Program& program, const Action& action, int32_t task) const;
  // Fills `shared_->calls` with the calls of an action.
  void gather_calls(const Playback& playback, const Action& action);
  template <class Events>
  void call(const Events& events, Kernel& kernel);
  template <class Events>
  void enqueue(const Events& events, Kernel& kernel);
  void post_to_engine(const Kernel& kernel, bool self_has_channels);
  // Makes the device count the start or the end of a work on the entry's channels, and write its time.
  void count_work(const ScriptEntry& entry);
  template <class Events>
  void pass(const Events& events);
  template <class Events>
  void apply(const Events& events, const ScriptEntry& entry);
  // Builds the script of the next stage. Returns false if there is no stage left.
  bool build_next_script();
  void grow_device(host::Channels channels);

  MemberSpec spec_;
  Clock host_clock_;
  Clock gpu_clock_;
  SharedState* shared_;
  host::CallEvents call_events_;
  host::ProxyThread proxy_;
  host::ProgressEngine engine_;
  std::vector<std::unique_ptr<DeviceChannel>> device_;
  std::unique_ptr<ReleaseProxy> release_proxy_;  // If it is set, it replaces `engine_` and `device_`.
  host::Fifo<Kernel> kernels_;
  Script script_;
  int64_t busy_until_ns_ = 0;  // When the stage of the latest script ends, or kNever if it hangs.
  int64_t n_polls_ = 0;        // Selects the random lag of each poll. Each member starts it at a different value.
  // The kernels that are called, and wait behind a replay to be enqueued.
  int32_t n_deferred_ = 0;
  bool poller_is_held_ = false;  // The current action has Action::kHoldsPoller.
  bool is_shifted_ = false;      // The device has counted a work that the host has not, so polls read earlier works.
  bool stage_has_channels_ = false;
};

}  // namespace ncclprof::sim
