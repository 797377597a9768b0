// Converts between the descriptor of one ABI version and the Event that the rest of the code uses.
//
// The `copy_` functions list each pair of matching fields once. They take a `copy` object, Read or Write, which
// decides the direction. Everything is inlined, so reading a descriptor costs only the loads whose values are used.
#pragma once

#include <cstring>

#include "abi/layouts.h"
#include "abi/vocabulary.h"

namespace ncclprof::abi {
namespace detail {

// Copies a field from a descriptor to an Event. The overloads with `names` are for v1, which passes names as
// numbers.
struct Read {
  template <class Wire, class Value>
  void operator()(const Wire& wire, Value& value) const {
    value = static_cast<Value>(wire);
  }
  template <class Names>
  void operator()(uint8_t number, const char*& name, const Names& names) const {
    name = number < names.size() ? names[number] : nullptr;
  }
  template <class Names>
  void operator()(const char* wire, const char*& name, const Names& /*names*/) const {
    name = wire;
  }
};

// Copies a field from an Event to a descriptor.
struct Write {
  template <class Wire, class Value>
  void operator()(Wire& wire, const Value& value) const {
    wire = static_cast<Wire>(value);
  }
  template <class Names>
  void operator()(uint8_t& number, const char* name, const Names& names) const {
    number = 0;
    while (number < names.size() && (name == nullptr || std::strcmp(name, names[number]) != 0)) {
      ++number;
    }
  }
  template <class Names>
  void operator()(const char*& wire, const char* name, const Names& /*names*/) const {
    wire = name;
  }
};

// Copies the fields that describe the application's call. `wire` is NCCL's struct from layouts.h.
template <int V, Type T, class Wire, class AnyEvent, class Copy>
[[gnu::always_inline]] inline void copy_call_fields(Wire& wire, AnyEvent& event, Copy copy) {
  copy(wire.func, event.func, kFuncs);
  copy(wire.dtype, event.dtype, kDtypes);
  copy(wire.count, event.count);
  if constexpr (T == kP2p) {
    copy(wire.peer, event.peer);
  } else if constexpr (T != kP2pApi) {
    copy(wire.root, event.peer);
  }
  if constexpr (V >= 7) {
    copy(wire.user_tag, event.user_tag);
  }
  if constexpr (T == kCollApi || T == kP2pApi) {
    copy(wire.stream, event.stream);
    copy(wire.captured, event.captured);
  }
}

// Copies the fields of a Coll or P2p event, which NCCL raises for each task that it enqueues.
template <int V, Type T, class Wire, class AnyEvent, class Copy>
[[gnu::always_inline]] inline void copy_task_fields(Wire& wire, AnyEvent& event, Copy copy) {
  copy_call_fields<V, T>(wire, event, copy);
  if constexpr (!init_has_identity(V)) {
    copy(wire.comm_name, event.comm_name);
    copy(wire.comm_id, event.comm_id);
  }
  if constexpr (T == kColl || V >= 4) {
    copy(wire.n_channels, event.n_channels);
  }
  if constexpr (V >= 5) {
    copy(wire.group, event.group);
  }
  if constexpr (T == kColl) {
    copy(wire.seq, event.seq);
    copy(wire.n_warps, event.n_warps);
    copy(wire.algo, event.algo, kAlgos);
    copy(wire.proto, event.proto, kProtos);
  }
  if constexpr (T == kColl && V >= 7) {
    copy(wire.variant, event.variant);
    copy(wire.symmetric, event.symmetric);
  }
}

template <int V, Type T, class Wire, class AnyEvent, class Copy>
[[gnu::always_inline]] inline void copy_fields(Wire& wire, AnyEvent& event, Copy copy) {
  auto& as = wire.as;
  copy(wire.type, event.type);
  copy(wire.parent, event.parent);
  copy(wire.rank, event.rank);
  if constexpr (V >= 8) {
    copy(wire.stamp.cpu_ns, event.cpu_ns);
  }
  if constexpr (T == kColl) {
    copy_task_fields<V, T>(as.coll, event, copy);
  } else if constexpr (T == kP2p) {
    copy_task_fields<V, T>(as.p2p, event, copy);
  } else if constexpr (T == kCollApi) {
    copy_call_fields<V, T>(as.coll_api, event, copy);
  } else if constexpr (T == kP2pApi) {
    copy_call_fields<V, T>(as.p2p_api, event, copy);
  } else if constexpr (T == kCeColl) {
    copy_call_fields<V, T>(as.ce_coll, event, copy);
    copy(as.ce_coll.seq, event.seq);
    copy(as.ce_coll.sync_strategy, event.variant);
    copy(as.ce_coll.stream, event.stream);
  } else if constexpr (T == kKernelCh) {
    copy(as.kernel_ch.channel, event.channel);
    if constexpr (has_gpu_timer(V)) {
      copy(as.kernel_ch.timer, event.timer);
    }
  } else if constexpr (T == kProxyOp) {
    copy(as.proxy_op.pid, event.pid);
    copy(as.proxy_op.channel, event.channel);
    copy(as.proxy_op.peer, event.peer);
    copy(as.proxy_op.steps, event.steps);
    copy(as.proxy_op.chunk_bytes, event.chunk_bytes);
    copy(as.proxy_op.is_send, event.is_send);
  } else if constexpr (T == kProxyStep) {
    copy(as.step, event.steps);
  } else if constexpr (T == kNetPlugin) {
    copy(as.net.id, event.net_id);
    copy(as.net.data, event.net_data);
  } else if constexpr (T == kGroupApi) {
    copy(as.group_api.captured, event.captured);
    copy(as.group_api.depth, event.depth);
  } else if constexpr (T == kKernelLaunch) {
    copy(as.launch_stream, event.stream);
  } else if constexpr (T == kKernelPhase) {
    copy(as.phase.channel, event.channel);
    copy(as.phase.phase, event.phase);
    copy(as.phase.name, event.variant);
    copy(as.phase.timer, event.timer);
  }
}

}  // namespace detail

// Converts a descriptor, which must be of type T, to an Event.
template <Type T, int V>
[[gnu::always_inline]] inline Event read(const Descriptor<V>& descriptor) {
  Event event;
  detail::copy_fields<V, T>(descriptor, event, detail::Read{});
  // Before v5, a task has no field for its Group event, because that event is its parent.
  if constexpr (V < 5) {
    event.group = event.parent;
  }
  return event;
}

// Fills in a descriptor of type T from an Event.
template <Type T, int V>
[[gnu::always_inline]] inline void write(const Event& event, Descriptor<V>& descriptor) {
  detail::copy_fields<V, T>(descriptor, event, detail::Write{});
}

}  // namespace ncclprof::abi
