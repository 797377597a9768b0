// Turns a class with one set of functions into a plugin for any version of the ABI.
//
// It converts every argument of every call, which is simple but too slow for the real plugin. Python plugins and tests
// use it, and so does csrc/tape/, which logs NCCL's calls to a file.
#pragma once

#include "abi/caller.h"
#include "abi/layouts.h"
#include "abi/signatures.h"
#include "abi/translate.h"

namespace ncclprof::abi {

// `Listener` has these static functions:
//   void* init(int version, const Membership&, int* mask, Config*);
//   void* start(int version, void* context, const Event&);
//   void state(int version, void* handle, const StateChange&);
//   void stop(int version, void* handle, uint64_t cpu_ns);
//   void finalize(int version, void* context);
// It also has `kName`, which is the plugin's name.
template <class Listener, int V>
class Listening {
  static int init(const InitArguments& arguments) {
    *arguments.context = Listener::init(V, arguments.membership, arguments.mask, arguments.config);
    return kSuccess;
  }

  // Tries each type of event in turn, because `read` needs the type at compile time.
  template <uint32_t T = kGroup>
  static void* start_any(void* context, const Descriptor<V>& descriptor) {
    if constexpr ((types_of(V) & T) == 0) {
      return nullptr;
    } else {
      return descriptor.type == T ? Listener::start(V, context, read<static_cast<Type>(T)>(descriptor))
                                  : start_any<2 * T>(context, descriptor);
    }
  }
  static int start(void* context, void** handle, Descriptor<V>* descriptor) {
    *handle = start_any(context, *descriptor);
    return kSuccess;
  }

  static int stop(void* handle) {
    Listener::stop(V, handle, 0);
    return kSuccess;
  }
  static int stop(void* handle, Descriptor<V>* stamps) {
    Listener::stop(V, handle, stamps != nullptr ? stamps->stamp.cpu_ns : 0);
    return kSuccess;
  }

  static int state(void* handle, int state, StateArguments<V>* arguments) {
    StateChange change{state, arguments != nullptr};
    if (arguments != nullptr) {
      change.value = arguments->as.progress.bytes;
      change.steps = steps_have_sizes(V) ? 0 : arguments->as.progress.steps;
      if constexpr (has_stamps(V)) {
        change.cpu_ns = arguments->stamp.cpu_ns;
      }
    }
    Listener::state(V, handle, change);
    return kSuccess;
  }

  static int finalize(void* context) {
    Listener::finalize(V, context);
    return kSuccess;
  }

 public:
  static constexpr Profiler<V> kProfiler = {Listener::kName, InitAdapter<init>::init, start, stop, state, finalize};
};

}  // namespace ncclprof::abi
