// Raises the events of NCCL's proxy thread: its network transfers, their steps, and its own sleeping and waking.
#pragma once

#include <array>
#include <cstdint>

#include "abi/layouts.h"
#include "abi/vocabulary.h"

namespace ncclprof::host {

// One ProxyOp: the traffic of one call on one channel, to or from one peer. The data moves in steps. Each step passes
// four points in order, which are called marks.
class Transfer {
 public:
  static constexpr int kWindow = 8;  // The most steps that are in flight at once.
  enum Mark : uint8_t {
    kPosted,   // The proxy thread has begun the step.
    kHasData,  // A send has its data from the GPU, or a receive has it from the network.
    // The data has been passed to the network, or to the GPU.
    kHandedOn,
    kDone,
  };

  // `event` describes the ProxyOp.
  explicit Transfer(const abi::Event& event)
      : parent_(event.parent),
        rank_(event.rank),
        pid_(event.pid),
        peer_(event.peer),
        n_steps_(event.steps),
        step_bytes_(event.chunk_bytes),
        channel_(event.channel),
        is_send_(event.is_send) {}

  template <class Events>
  void start(const Events& events) {
    abi::Event event = child_of(parent_);
    event.pid = pid_;
    event.channel = channel_;
    event.peer = peer_;
    event.steps = n_steps_;
    event.chunk_bytes = step_bytes_;
    event.is_send = is_send_;
    handle_ = events.template start<abi::kProxyOp>(event);
  }

  // Raises the events for a step that has reached a mark.
  template <class Events>
  void mark(const Events& events, int step, Mark mark) {
    constexpr bool kHasSizes = abi::steps_have_sizes(Events::kVersion);
    Step& slot = steps_[static_cast<size_t>(step % kWindow)];
    if (kHasSizes && step == 0 && mark == kPosted) {
      events.state(handle_, {abi::kOpInProgress, true});
    }
    if (mark == kPosted) {
      abi::Event event = child_of(handle_);
      event.steps = step;
      slot.handle = events.template start<abi::kProxyStep>(event);
    }
    // The request to the network starts at the mark `on_wire`, and ends at the next mark. From the mark `sized` on, the
    // step's bytes count as moved.
    const Mark on_wire = is_send_ ? kHandedOn : kPosted;
    const Mark sized = is_send_ ? kHandedOn : kHasData;
    if (mark == on_wire + 1) {
      events.stop(slot.request);
    }
    moved_ += mark == sized ? static_cast<uint64_t>(step_bytes_) : 0;
    // Up to ABI v3, the ProxyOp itself has one state for each mark, which carries the totals so far.
    if (!kHasSizes) {
      events.state(handle_, {(is_send_ ? abi::kOpSendPosted : abi::kOpRecvPosted) + mark, true, moved_, step + 1});
    }
    if (mark == kDone) {
      finish_step(events, slot);
    } else if (const int state = (is_send_ ? kSendStates : kRecvStates)[mark];
               kHasSizes || state != abi::kSendPeerWait) {
      events.state(slot.handle, {state, kHasSizes, mark >= sized ? static_cast<uint64_t>(step_bytes_) : 0});
    }
    if (mark == on_wire) {
      slot.request = start_request(events, slot.handle, step);
    }
  }

 private:
  // The state that a step enters at each of its first three marks.
  static constexpr std::array<int, 3> kSendStates = {abi::kSendGpuWait, abi::kSendPeerWait, abi::kSendWait};
  static constexpr std::array<int, 3> kRecvStates = {abi::kRecvWait, abi::kRecvFlushWait, abi::kRecvGpuWait};

  struct Step {
    void* handle = nullptr;
    void* request = nullptr;
  };

  [[nodiscard]] abi::Event child_of(void* parent) const {
    abi::Event event;
    event.parent = parent;
    event.rank = rank_;
    return event;
  }

  template <class Events>
  void finish_step(const Events& events, const Step& step) {
    events.stop(step.handle);
    if (++n_done_ == n_steps_) {
      events.stop(handle_);
    }
  }

  // Starts the NetPlugin event of a step, as an InfiniBand request. Each channel gets a queue pair for each direction.
  template <class Events>
  void* start_request(const Events& events, void* parent, int step) const {
    constexpr int kRdmaWriteWithImmediate = 1;
    constexpr int kReceive = 128;
    abi::InfiniBandRequest request{abi::kNetDetails,
                                   0,
                                   static_cast<uint64_t>(step),
                                   is_send_ ? kRdmaWriteWithImmediate : kReceive,
                                   (2 * channel_) + (is_send_ ? 1 : 0),
                                   static_cast<size_t>(step_bytes_)};
    abi::Event event = child_of(parent);
    event.net_id = abi::kNetInfiniBand;
    event.net_data = &request;
    return events.template start<abi::kNetPlugin>(event);
  }

  void* parent_;
  int rank_;
  int pid_;
  int peer_;
  int n_steps_;
  int step_bytes_;
  uint8_t channel_;
  bool is_send_;
  int n_done_ = 0;
  uint64_t moved_ = 0;
  void* handle_ = nullptr;
  std::array<Step, kWindow> steps_{};
};

// Raises the ProxyCtrl events, which show what the proxy thread itself is doing.
class ProxyThread {
 public:
  // Raises the events of the thread taking on new operations, which NCCL calls appending. `start_ops` starts those
  // operations, and returns their number.
  template <class Events, class StartOps>
  void append(const Events& events, StartOps start_ops) {
    wake(events);
    void* appending = enter(events, abi::kCtrlAppend);
    events.state(appending, {abi::kCtrlAppendEnd, true, start_ops()});
    events.stop(appending);
    if (!is_active_) {
      events.stop(enter(events, abi::kCtrlActive));
      is_active_ = true;
    }
  }

  template <class Events>
  void go_to_sleep(const Events& events) {
    if (is_active_) {
      events.stop(enter(events, abi::kCtrlIdle));
      sleeping_ = enter(events, abi::kCtrlSleep);
      is_active_ = false;
    }
  }

  template <class Events>
  void wake(const Events& events) {
    events.state(sleeping_, {abi::kCtrlWake, true});
    events.stop(sleeping_);
    sleeping_ = nullptr;
  }

 private:
  // Starts a ProxyCtrl event in this state, and returns its handle.
  template <class Events>
  static void* enter(const Events& events, abi::State state) {
    void* handle = events.template start<abi::kProxyCtrl>({});
    events.state(handle, {state, true});
    return handle;
  }

  void* sleeping_ = nullptr;
  bool is_active_ = false;
};

}  // namespace ncclprof::host
