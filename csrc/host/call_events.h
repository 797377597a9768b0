// Raises the events of one rank's calls on one communicator in NCCL's order, from the API call to the enqueue.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "abi/vocabulary.h"
#include "host/events.h"

namespace ncclprof::host {

// A collective, a send or a receive. `func`, `dtype`, `algo` and `proto` index the tables in abi/vocabulary.h.
struct Call {
  uint8_t func = 0;
  uint8_t dtype = 0;
  uint8_t algo = 0;
  uint8_t proto = 0;
  uint8_t n_channels = 0;
  int peer = 0;  // The peer of a send or a receive, or the root of a collective.
  uint64_t count = 0;
  void* api_handle = nullptr;  // The plugin's handle for the CollApi or P2pApi event. `open` sets it.
  void* handle = nullptr;      // The plugin's handle for the Coll or P2p event. `enqueue` sets it.
  bool is_symmetric = false;   // Its buffers are registered as symmetric memory.
  bool is_hidden = false;      // A hidden call raises only its API event.
};

// A kernel whose calls are all hidden raises no KernelLaunch event and no Group event.
inline bool are_all_hidden(const std::vector<Call>& calls) {
  return std::all_of(calls.begin(), calls.end(), [](const Call& call) { return call.is_hidden; });
}

// For each kernel, call `open`, `launch` and `enqueue` in that order. Leave out `enqueue` when a graph is captured,
// and call only `enqueue` when it is replayed.
class CallEvents {
 public:
  CallEvents(uint64_t comm_id, const char* comm_name, int rank)
      : comm_id_(comm_id), comm_name_(comm_name), rank_(rank) {}

  // Raises the API events of the calls. Returns the GroupApi event, which the caller stops last.
  template <class Events>
  void* open(const Events& events, std::vector<Call>& calls, void* stream, bool grouped, bool captured) const {
    constexpr bool kHasArguments = abi::api_states_have_arguments(Events::kVersion);
    abi::Event event;
    event.rank = abi::api_has_rank(Events::kVersion) ? rank_ : 0;
    event.captured = captured;
    event.depth = grouped ? 2 : 1;
    event.stream = stream;
    event.parent = events.template start<abi::kGroupApi>(event);
    events.state(event.parent, {abi::kGroupStartReturned, kHasArguments});
    for (Call& call : calls) {
      describe(Events::kVersion, call, event);
      call.api_handle = abi::is_p2p(call.func) ? events.template start<abi::kP2pApi>(event)
                                               : events.template start<abi::kCollApi>(event);
      events.stop(call.api_handle);
    }
    events.state(event.parent, {abi::kGroupEndCalled, kHasArguments});
    return event.parent;
  }

  // Starts the KernelLaunch event and returns it. The caller stops it.
  template <class Events>
  void* launch(const Events& events, void* api_group, void* stream) const {
    abi::Event event;
    event.parent = api_group;
    event.rank = abi::api_has_rank(Events::kVersion) ? rank_ : 0;
    event.stream = stream;
    return events.template start<abi::kKernelLaunch>(event);
  }

  // Raises the Group, Coll and P2p events. Returns whether NCCL would go on to raise their children.
  template <class Events>
  bool enqueue(const Events& events, std::vector<Call>& calls, bool is_replay) {
    void* group = are_all_hidden(calls) ? nullptr : events.template start<abi::kGroup>({});
    const bool has_child_events = group != nullptr || !abi::needs_parent(Events::kVersion, abi::kColl);
    for (Call& call : calls) {
      abi::Event event = describe_task(Events::kVersion, call);
      event.group = group;
      event.parent = abi::has_api_events(Events::kVersion) ? call.api_handle : group;
      call.handle = nullptr;
      if (call.is_hidden) {
        continue;
      }
      if (has_child_events) {
        call.handle =
            abi::is_p2p(call.func) ? events.template start<abi::kP2p>(event) : events.template start<abi::kColl>(event);
      }
      // NCCL advances the sequence number for a graph's replay only if the plugin asks for kernel channels and has
      // given the call or its group a handle.
      const bool is_seen = (group != nullptr || call.api_handle != nullptr) && events.wants(abi::kKernelCh);
      seqs_[call.func] += !is_replay || is_seen ? 1 : 0;
    }
    for (const Call& call : calls) {
      events.stop(call.handle);
    }
    events.stop(group);
    return has_child_events;
  }

 private:
  static void describe(int version, const Call& call, abi::Event& event) {
    event.func = abi::kFuncs[call.func];
    event.dtype =
        call.dtype == abi::kUint8 && abi::passes_names_as_text(version) ? abi::kUnnamedDtype : abi::kDtypes[call.dtype];
    event.count = call.count;
    event.peer = call.peer;
  }

  // Returns the Coll or P2p event of a call.
  [[nodiscard]] abi::Event describe_task(int version, const Call& call) const {
    abi::Event event;
    describe(version, call, event);
    // NCCL enqueues these two as plain bytes, whatever type the application gave.
    if (call.func == abi::kAllGather || call.func == abi::kBroadcast) {
      event.dtype = abi::kDtypes[abi::kInt8];
      event.count *= abi::kDtypeBytes[call.dtype];
    }
    event.rank = rank_;
    event.comm_id = comm_id_;
    event.comm_name = comm_name_;
    event.seq = seqs_[call.func];
    event.n_channels = call.n_channels;
    event.symmetric = call.is_symmetric;
    event.n_warps = abi::kWarpsByProto[call.proto];
    event.algo = abi::kAlgos[call.algo];
    event.proto = abi::kProtos[call.proto];
    return event;
  }

  uint64_t comm_id_;
  const char* comm_name_;
  int rank_;
  std::array<uint64_t, abi::kFuncs.size()> seqs_{};  // The next sequence number of each function.
};

}  // namespace ncclprof::host
