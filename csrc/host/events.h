// Raises events on one communicator by NCCL's rules.
//
// An event is raised only if the ABI version has its type, and the plugin's mask asks for that type or for one of
// its descendants. An event whose handle is null gets no states and no stop.
#pragma once

#include <cstdint>

#include "abi/caller.h"
#include "host/clock.h"
#include "host/plugin.h"

namespace ncclprof::host {

template <class Caller>
class Events {
 public:
  static constexpr int kVersion = Caller::kVersion;

  // `stamps` says whether the plugin asked NCCL to put the host's time in each call, as it can from ABI v8 on.
  Events(const Caller& caller, void* context, uint32_t mask, bool stamps)
      : caller_(&caller), context_(context), mask_(mask), stamps_(stamps) {}

  [[nodiscard]] bool wants(abi::Type type) const { return abi::is_raised(kVersion, type, mask_); }
  [[nodiscard]] uint32_t mask() const { return mask_; }
  [[nodiscard]] Events with_mask(uint32_t mask) const { return Events(*caller_, context_, mask, stamps_); }

  template <abi::Type T>
  [[nodiscard]] void* start(abi::Event event) const {
    if constexpr ((abi::types_of(kVersion) & T) != 0) {
      if (wants(T)) {
        event.cpu_ns = stamp();
        return caller_->template start<T>(context_, event);
      }
    }
    return nullptr;
  }

  void state(void* handle, abi::StateChange change) const {
    if (handle != nullptr) {
      change.cpu_ns = stamp();
      caller_->state(handle, change);
    }
  }

  void stop(void* handle) const {
    if (handle != nullptr) {
      caller_->stop(handle, stamp());
    }
  }

  // ProgressEngine, which polls the GPU, calls the next two functions. They ignore the mask, because the engine is
  // given only operations whose channels the plugin asked for.
  void* start_channel(void* parent, uint8_t channel, uint64_t timestamp) const {
    abi::Event event;
    event.parent = parent;
    event.channel = channel;
    event.timer = timestamp;
    return with_mask(abi::kKernelCh).template start<abi::kKernelCh>(event);
  }

  void stop_channel(void* handle, uint64_t timestamp) const {
    if constexpr (abi::has_gpu_timer(kVersion)) {
      state(handle, {abi::kKernelChStop, true, timestamp});
    }
    stop(handle);
  }

 private:
  [[nodiscard]] uint64_t stamp() const {
    return abi::has_stamps(kVersion) && stamps_ ? static_cast<uint64_t>(supplied_ns) : 0;
  }

  const Caller* caller_;
  void* context_;
  uint32_t mask_;
  bool stamps_;
};

// Calls `use` with the Events of this plugin's version, under the mask as it is now.
template <class Use>
void with_events(const Plugin& plugin, void* context, Use use) {
  plugin.with_caller([&](const auto& caller) { use(Events(caller, context, plugin.mask(), plugin.wants_stamps())); });
}

}  // namespace ncclprof::host
