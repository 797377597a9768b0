// The entry points that NCCL calls, for every version of the profiler ABI.
//
// Each is a template on the version V. It reads NCCL's arguments through csrc/abi/, and passes them to the
// callbacks, which know no layouts. The most frequent events are tested first, and their paths are tuned. NCCL
// mishandles a failed init, so every function reports success.

#include "abi/exports.h"
#include "abi/layouts.h"
#include "abi/signatures.h"
#include "abi/stand_in.h"
#include "abi/translate.h"
#include "plugin/callbacks.h"
#include "plugin/detail_callbacks.h"
#include "plugin/lifecycle.h"

namespace ncclprof::plugin {
namespace {

using abi::read;

template <int V>
int init(const abi::InitArguments& arguments) {
  if (arguments.config != nullptr) {
    *arguments.config = {};  // Ask for neither NCCL's time stamps nor its GPU clock sync. Both cost time.
  }
  open_context(V, arguments.membership, arguments.caller, arguments.context, arguments.mask);
  return abi::kSuccess;
}

// Starts an event of type T. Each type gets a separate function, so that the cheap ones do not pay to save the
// registers that the others need.
template <int V, abi::Type T>
[[gnu::noinline]] int start_as(Handle owner, void** handle, const abi::Descriptor<V>& descriptor) {
  const abi::Event event = read<T>(descriptor);
  Handle result = kIgnored;
  if constexpr (T == abi::kKernelCh) {
    result = begin_channel<V>(event);
  } else if constexpr (T == abi::kColl) {
    result = begin_op<V>(owner, event, 0);
  } else if constexpr (T == abi::kP2p) {
    result = begin_op<V>(owner, event, format::kP2pFlag);
  } else if constexpr (T == abi::kCeColl) {
    result = begin_op<V>(owner, event, format::kCopyEngineFlag);
  } else if constexpr (T == abi::kCollApi || T == abi::kP2pApi) {
    result = begin_call(owner, event, T == abi::kP2pApi);
  } else if constexpr (T == abi::kProxyOp) {
    result = begin_transfer(owner, event);
  } else if constexpr (T == abi::kProxyStep) {
    result = begin_step(event);
  } else if constexpr (T == abi::kNetPlugin) {
    result = begin_net_request(event);
  } else if constexpr (T == abi::kKernelPhase) {
    result = begin_phase(event);
  } else if constexpr (T == abi::kKernelLaunch) {
    result = begin_launch(owner, event);
  } else if constexpr (T == abi::kProxyCtrl) {
    result = owner.with(Kind::kProxyCtrl);
  }
  *handle = result.opaque();
  return abi::kSuccess;
}

// Calls `start_as` for whichever of the listed types the descriptor has. Any other type is ignored.
template <int V, abi::Type First, abi::Type... Rest>
[[gnu::always_inline]] inline int dispatch(Handle owner, void** handle, const abi::Descriptor<V>& descriptor) {
  if constexpr ((abi::types_of(V) & First) != 0) {
    if (descriptor.type == First) {
      return start_as<V, First>(owner, handle, descriptor);
    }
  }
  if constexpr (sizeof...(Rest) > 0) {
    return dispatch<V, Rest...>(owner, handle, descriptor);
  }
  *handle = kIgnored.opaque();
  return abi::kSuccess;
}

template <int V>
int start(void* context, void** handle, abi::Descriptor<V>* descriptor) {
  if (handle == nullptr) {
    return abi::kSuccess;
  }
  if (abi::has_gpu_timer(V) && likely(descriptor != nullptr && descriptor->type == abi::kKernelCh)) {
    const abi::Event event = read<abi::kKernelCh>(*descriptor);
    if (likely(record_channel_fast(&Producer::starts, Handle(event.parent), channel_of(event), event.timer))) {
      *handle = channel_of(event).opaque();
      return abi::kSuccess;
    }
    return start_as<V, abi::kKernelCh>(kIgnored, handle, *descriptor);
  }
  if (descriptor == nullptr || descriptor->type == uint64_t{abi::kGroupApi}) {
    *handle = kIgnored.opaque();
    return abi::kSuccess;
  }
  // Context 0 stands for the whole process. It gets the events whose context is not one that `init` returned.
  const Handle owner = Handle(context).kind() == Kind::kContext ? Handle(context) : Handle(Kind::kContext, 0);
  if (descriptor->type == abi::kGroup) {
    *handle = begin_kernel(owner).opaque();
    return abi::kSuccess;
  }
  if (likely(descriptor->type == abi::kColl)) {
    return start_as<V, abi::kColl>(owner, handle, *descriptor);
  }
  if (abi::has_api_events(V) && likely(descriptor->type == uint64_t{abi::kCollApi})) {
    return start_as<V, abi::kCollApi>(owner, handle, *descriptor);
  }
  return dispatch<V, abi::kKernelCh, abi::kP2p, abi::kP2pApi, abi::kProxyStep, abi::kProxyOp, abi::kNetPlugin,
                  abi::kKernelPhase, abi::kKernelLaunch, abi::kProxyCtrl, abi::kCeColl>(owner, handle, *descriptor);
}

// Most stops need no record. If there is a GPU timer, a channel's end is recorded in `state`, which gets that timer.
template <int V>
int stop(void* opaque) {
  const Handle handle(opaque);
  if (handle.kind() >= Kind::kKernel) {
    // The kinds from kKernel on are kernels and the optional details, such as network transfers. A kernel's stop
    // matters only if its `aux` is 1. It is then counted by the safeguards, which keep NCCL from hanging on our events.
    if (!likely(handle.kind() == Kind::kKernel && handle.aux() == 0)) {
      end_detail(handle);
    }
  } else if (!abi::has_gpu_timer(V) && handle.kind() == Kind::kChannel) {
    end_channel(handle, nullptr);
  }
  return abi::kSuccess;
}

// Passes on a change of state of an optional event, with the argument that this kind of event has.
template <int V>
[[gnu::noinline]] int detail_state(Handle handle, int state, const abi::StateArguments<V>* arguments) {
  uint64_t value = kNoValue;
  if (arguments != nullptr && handle.kind() == Kind::kProxyCtrl) {
    value = static_cast<uint32_t>(arguments->as.appended);
  } else if (arguments != nullptr && handle.kind() == Kind::kPhase) {
    value = arguments->as.timer;
  } else if (arguments != nullptr && (handle.kind() == Kind::kStep) == abi::steps_have_sizes(V)) {
    // From ABI v4 on a step has the size, and before that its transfer has.
    value = arguments->as.progress.bytes;
  }
  mark_detail(handle, state, value);
  return abi::kSuccess;
}

// Ends a channel that could not take the fast path.
[[gnu::noinline]] int end_other_channel(Handle handle, uint64_t timer) {
  if (handle.kind() == Kind::kChannel) {
    end_channel(handle, &timer);
  }
  return abi::kSuccess;
}

template <int V>
int state(void* opaque, int state, abi::StateArguments<V>* arguments) {
  const Handle handle(opaque);
  if (abi::has_gpu_timer(V) && likely(state == abi::kKernelChStop && arguments != nullptr)) {
    const uint64_t timer = arguments->as.timer;
    return likely(record_channel_fast(&Producer::ends, handle, handle.with(Kind::kChannelEnd), timer))
               ? abi::kSuccess
               : end_other_channel(handle, timer);
  }
  // The kinds from kTransfer on are the optional details. A kernel has no states.
  return handle.kind() >= Kind::kTransfer ? detail_state(handle, state, arguments) : abi::kSuccess;
}

int finalize(void* context) {
  close_context(Handle(context));
  return abi::kSuccess;
}

template <int V>
constexpr abi::Profiler<V> kProfiler = {
    "nccl-prof", abi::InitAdapter<init<V>>::init, start<V>, abi::StopAdapter<V, stop<V>>::stop, state<V>, finalize};

}  // namespace
}  // namespace ncclprof::plugin

NCCL_PROF_EXPORT_PROFILERS(ncclprof::plugin::kProfiler)

// A stand-in is a program that calls the plugin in place of NCCL, such as the simulator. It supplies the clock.
// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): a stand-in looks it up.
extern "C" [[gnu::visibility("default")]] const ncclprof::abi::StandIn* ncclProfStandIn(uint32_t version) {
  return version == ncclprof::abi::kStandInVersion ? &ncclprof::plugin::stand_in() : nullptr;
}
