// Calls a plugin as NCCL does, at one version of the profiler ABI.
//
// Stand-ins use this: they are the programs that call a plugin in place of NCCL, such as the simulator. They describe
// an event without regard to versions, and Caller<V> converts it to the layout and the function signature of version V.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <variant>

#include "abi/layouts.h"
#include "abi/translate.h"
#include "abi/vocabulary.h"

namespace ncclprof::abi {

// A change of an event's state, in any version. The state decides which of the other fields are used.
struct StateChange {
  int state = 0;
  bool has_arguments = false;  // If it is false, the plugin gets a null pointer for the arguments, before v8.
  uint64_t value = 0;          // A size, a timer, a count or a pointer.
  int steps = 0;               // A ProxyOp's count of steps so far, up to v3.
  uint64_t cpu_ns = 0;         // NCCL's own time stamp, from v8 on.
};

template <int V>
class Caller {
 public:
  // `symbol` is the address of the plugin's ncclProfiler_vV.
  explicit Caller(const void* symbol) : profiler_(static_cast<const Profiler<V>*>(symbol)) {}

  int init(const Membership& comm, void** context, int* mask, Logger logger, [[maybe_unused]] Config* config) const {
    int result = 0;
    if constexpr (V < 4) {
      result = profiler_->init(context, mask);
    } else if constexpr (V == 4) {
      result = profiler_->init(context, mask, comm.name, comm.comm_id, comm.n_nodes, comm.n_ranks, comm.rank, logger);
    } else if constexpr (V < 8) {
      result = profiler_->init(context, comm.comm_id, mask, comm.name, comm.n_nodes, comm.n_ranks, comm.rank, logger);
    } else {
      result = profiler_->init(context, comm.comm_id, mask, comm.name, comm.n_nodes, comm.n_ranks, comm.rank, logger,
                               config);
    }
    // Plugins may look at their caller's address, which a tail call would hide.
    asm volatile("");
    return result;
  }

  template <Type T>
  [[gnu::always_inline]] void* start(void* context, Event event) const {
    Descriptor<V> descriptor;
    std::memset(&descriptor, 0, sizeof descriptor);
    event.type = T;
    write<T>(event, descriptor);
    void* handle = nullptr;
    profiler_->start(context, &handle, &descriptor);
    return handle;
  }

  // Starts an event whose type is known only at run time. Returns null if this version lacks that type.
  template <uint32_t T = kGroup>
  void* start_any(void* context, const Event& event) const {
    if constexpr ((types_of(V) & T) == 0) {
      return nullptr;
    } else {
      return event.type == T ? start<static_cast<Type>(T)>(context, event) : start_any<2 * T>(context, event);
    }
  }

  [[gnu::always_inline]] void state(void* handle, const StateChange& change) const {
    StateArguments<V> arguments;
    std::memset(&arguments, 0, sizeof arguments);
    // Every member of the union starts at this address, and the machine is little-endian. This one store therefore sets
    // whichever member the plugin reads.
    arguments.as.progress.bytes = change.value;
    arguments.as.progress.steps = change.steps;
    if constexpr (V >= 8) {
      arguments.stamp.cpu_ns = change.cpu_ns;
    }
    profiler_->state(handle, change.state, change.has_arguments || V >= 8 ? &arguments : nullptr);
  }

  [[gnu::always_inline]] void stop(void* handle, uint64_t cpu_ns = 0) const {
    if constexpr (V < 8) {
      profiler_->stop(handle);
    } else if (cpu_ns == 0) {
      profiler_->stop(handle, nullptr);
    } else {
      Descriptor<V> stamps{};
      stamps.stamp.cpu_ns = cpu_ns;
      profiler_->stop(handle, &stamps);
    }
  }

  void finalize(void* context) const { profiler_->finalize(context); }

  static constexpr int kVersion = V;

 private:
  const Profiler<V>* profiler_;
};

namespace detail {

template <class Indexes>
struct CallerVariant;

template <int... Index>
struct CallerVariant<std::integer_sequence<int, Index...>> {
  using Type = std::variant<Caller<Index + 1>...>;
};

}  // namespace detail

// A Caller of any version from 1 to kNewest. The variant's index is the version minus one.
using AnyCaller = detail::CallerVariant<std::make_integer_sequence<int, kNewest>>::Type;

}  // namespace ncclprof::abi
