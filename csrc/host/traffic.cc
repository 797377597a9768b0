#include "host/traffic.h"

#include <array>

namespace ncclprof::host {
namespace {

// Raises the host's events for one AllReduce, and returns the handle of its Coll event.
template <class Caller>
void* enqueue(const Caller& caller, void* context, const Traffic& traffic, uint64_t seq) {
  constexpr bool kHasApi = (abi::types_of(Caller::kVersion) & abi::kCollApi) != 0;
  abi::Event event;
  event.func = "AllReduce";
  event.dtype = "ncclFloat32";
  event.count = traffic.count;
  event.depth = 1;
  void* api_group = nullptr;
  void* call = nullptr;
  if constexpr (kHasApi) {
    event.parent = api_group = caller.template start<abi::kGroupApi>(context, event);
    caller.state(api_group, {abi::kGroupStartReturned});
    call = caller.template start<abi::kCollApi>(context, event);
    caller.stop(call);
    caller.state(api_group, {abi::kGroupEndCalled});
  }
  event.group = caller.template start<abi::kGroup>(context, {});
  event.parent = kHasApi ? call : event.group;
  event.rank = traffic.rank;
  event.comm_id = 1;
  event.seq = seq;
  event.n_channels = static_cast<uint8_t>(traffic.n_channels);
  event.n_warps = 16;
  event.algo = "RING";
  event.proto = "SIMPLE";
  void* op = caller.template start<abi::kColl>(context, event);
  caller.stop(op);
  caller.stop(event.group);
  if constexpr (kHasApi) {
    caller.stop(api_group);
  }
  return op;
}

template <class Caller>
void drive_at(const Caller& caller, void* context, const Traffic& traffic) {
  int64_t unused_ns = 0;
  int64_t& now_ns = traffic.supplied_ns != nullptr ? *traffic.supplied_ns : unused_ns;
  std::array<void*, 256> channels{};
  for (uint64_t seq = traffic.first_seq; seq < traffic.first_seq + traffic.n_ops; ++seq) {
    now_ns = static_cast<int64_t>(seq) * traffic.period_ns;
    void* op = enqueue(caller, context, traffic, seq);
    if constexpr ((abi::types_of(Caller::kVersion) & abi::kKernelCh) != 0) {
      now_ns += Traffic::kLaunchNs;
      for (int channel = 0; channel < traffic.n_channels; ++channel) {
        abi::Event event;
        event.parent = op;
        event.channel = static_cast<uint8_t>(channel);
        event.timer = static_cast<uint64_t>(Traffic::kGpuEpochNs + now_ns);
        channels[event.channel] = caller.template start<abi::kKernelCh>(context, event);
      }
      now_ns += traffic.duration_ns;
      for (int channel = 0; channel < traffic.n_channels; ++channel, now_ns += Traffic::kStaggerNs) {
        void* handle = channels[static_cast<uint8_t>(channel)];
        if constexpr (abi::has_gpu_timer(Caller::kVersion)) {
          caller.state(handle, {abi::kKernelChStop, true, static_cast<uint64_t>(Traffic::kGpuEpochNs + now_ns)});
        }
        caller.stop(handle);
      }
    }
  }
}

}  // namespace

void drive(const Plugin& plugin, void* context, const Traffic& traffic) {
  plugin.with_caller([&](const auto& caller) { drive_at(caller, context, traffic); });
}

}  // namespace ncclprof::host
