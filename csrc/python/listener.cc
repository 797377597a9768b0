// Binds `listen`, which makes a plugin that passes each call to a Python function, as a line of a tape.
// A tape is a log with one line of JSON for each call to a profiler plugin.

#include "abi/listener.h"

#include <unistd.h>

#include "host/clock.h"
#include "host/plugin.h"
#include "python/host.h"
#include "tape/lines.h"

namespace ncclprof::python {
namespace {

// The ABI passes no user pointer to a plugin, so this state is static, and only one listener can exist at a time.
struct Listener {
  static constexpr const char* kName = "python";

  static inline nb::handle receive;
  static inline uint32_t wanted = 0;
  static inline uintptr_t n_contexts = 0;
  static inline uintptr_t n_handles = 0;

  static tape::Line line(int version) { return {version, host::supplied_ns, 0}; }

  static void* init(int version, const abi::Membership& comm, int* mask, abi::Config* config) {
    if (config != nullptr) {
      config->cpu_clock = 1;
    }
    *mask = static_cast<int>(wanted & abi::types_of(version));
    void* context = pointer(++n_contexts);
    receive(line(version).init(context, comm, getpid(), static_cast<uint32_t>(*mask)));
    return context;
  }
  // If the Python function returns False, the event gets no handle.
  static void* start(int version, void* context, const abi::Event& event) {
    void* handle = pointer(++n_handles);
    return receive(line(version).start(context, handle, event)).is(nb::bool_(false)) ? nullptr : handle;
  }
  static void state(int version, void* handle, const abi::StateChange& change) {
    receive(line(version).state(handle, change));
  }
  static void stop(int version, void* handle, uint64_t cpu_ns) { receive(line(version).stop(handle, cpu_ns)); }
  static void finalize(int version, void* context) { receive(line(version).finalize(context)); }
};

// Returns a caller of the listener for an ABI version that is known only at run time.
template <int V = abi::kNewest>
abi::AnyCaller caller_at(int version) {
  if constexpr (V > 1) {
    if (version != V) {
      return caller_at<V - 1>(version);
    }
  }
  return abi::Caller<V>(&abi::Listening<Listener, V>::kProfiler);
}

}  // namespace

void define_listener(nb::module_& module) {
  module.def(
      "listen",
      [](nb::handle receive, int version, uint32_t mask) {
        Listener::receive = receive;
        Listener::wanted = mask;
        Listener::n_contexts = Listener::n_handles = 0;
        return new host::Plugin(caller_at(version));
      },
      nb::rv_policy::take_ownership, nb::keep_alive<0, 1>());
}

}  // namespace ncclprof::python
