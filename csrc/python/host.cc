// The Python module nccl_sim._host, which loads a plugin and calls it in place of NCCL.
//
// This file binds Event, Plugin and CallBatch. listener.cc, live.cc and simulator.cc bind the rest.

#include "python/host.h"

#include <nanobind/ndarray.h>

#include <set>

#include "host/call_batch.h"
#include "host/clock.h"
#include "host/plugin.h"
#include "host/traffic.h"

namespace ncclprof::python {

const char* intern_string(const Text& text) {
  static auto* const kept = new std::set<std::string>;
  return text ? kept->insert(*text).first->c_str() : nullptr;
}

namespace {

using nb::literals::operator""_a;
using host::Plugin;
using host::supplied_ns;
using host::Traffic;

// This is set once the plugin reads the clock that Python sets with `set_clock`, and not the real one.
bool clock_in_use = false;

const abi::StandIn& stand_in_of(const Plugin& plugin) {
  if (plugin.stand_in() == nullptr) {
    throw std::runtime_error("this plugin takes no clock from its host");
  }
  return *plugin.stand_in();
}

// Binds a field of Event. Python sees a pointer as an integer, and a C string as a str or None.
template <class T>
void def_field(nb::class_<abi::Event>& event, const char* name, T abi::Event::* field) {
  if constexpr (std::is_same_v<T, void*>) {
    event.def_prop_rw(
        name, [=](const abi::Event& self) { return number(self.*field); },
        [=](abi::Event& self, uintptr_t value) { self.*field = pointer(value); });
  } else if constexpr (std::is_same_v<T, const char*>) {
    event.def_prop_rw(
        name, [=](const abi::Event& self) { return self.*field != nullptr ? Text(self.*field) : std::nullopt; },
        [=](abi::Event& self, const Text& value) { self.*field = intern_string(value); },
        nb::for_setter(nb::arg().none()));
  } else {
    event.def_rw(name, field);
  }
}

void define_event(nb::module_& module) {
  using abi::Event;
  nb::class_<Event> event(module, "Event");
  event.def(nb::init<>());
  const auto add = [&](auto... pairs) { (def_field(event, pairs.first, pairs.second), ...); };
  using std::pair;
  add(pair{"type", &Event::type}, pair{"parent", &Event::parent}, pair{"rank", &Event::rank},
      pair{"cpu_ns", &Event::cpu_ns}, pair{"comm_name", &Event::comm_name}, pair{"comm_id", &Event::comm_id},
      pair{"group", &Event::group}, pair{"func", &Event::func}, pair{"dtype", &Event::dtype},
      pair{"algo", &Event::algo}, pair{"proto", &Event::proto}, pair{"variant", &Event::variant},
      pair{"seq", &Event::seq}, pair{"count", &Event::count}, pair{"user_tag", &Event::user_tag},
      pair{"stream", &Event::stream}, pair{"peer", &Event::peer}, pair{"n_channels", &Event::n_channels},
      pair{"n_warps", &Event::n_warps}, pair{"symmetric", &Event::symmetric}, pair{"captured", &Event::captured},
      pair{"depth", &Event::depth}, pair{"channel", &Event::channel}, pair{"phase", &Event::phase},
      pair{"timer", &Event::timer}, pair{"pid", &Event::pid}, pair{"steps", &Event::steps},
      pair{"chunk_bytes", &Event::chunk_bytes}, pair{"is_send", &Event::is_send}, pair{"net_id", &Event::net_id},
      pair{"net_data", &Event::net_data});
}

// Binds the calls of NCCL's profiler interface, and `drive`, which makes many operations' calls from C++.
void define_calls(nb::class_<Plugin>& plugin) {
  plugin.def(nb::init<const std::string&, int>(), "path"_a, "version"_a = 0);
  plugin.def_prop_ro("version", &Plugin::version).def_prop_ro("mask", &Plugin::mask).def("close", &Plugin::close);
  plugin.def(
      "init",
      [](Plugin& self, uint64_t comm_id, const Text& name, int n_nodes, int n_ranks, int rank) {
        const std::optional<void*> context = self.init({comm_id, intern_string(name), n_nodes, n_ranks, rank});
        return context ? std::optional(number(*context)) : std::nullopt;
      },
      "comm_id"_a, "name"_a.none(), "n_nodes"_a, "n_ranks"_a, "rank"_a);
  plugin.def("start", [](const Plugin& self, uintptr_t context, const abi::Event& event) {
    return number(self.with_caller([&](const auto& caller) { return caller.start_any(pointer(context), event); }));
  });
  plugin.def(
      "state",
      [](const Plugin& self, uintptr_t handle, int state, std::optional<uint64_t> value, int steps, uint64_t cpu_ns) {
        const abi::StateChange change{state, value.has_value(), value.value_or(0), steps, cpu_ns};
        self.with_caller([&](const auto& caller) { caller.state(pointer(handle), change); });
      },
      "handle"_a, "state"_a, "value"_a = nb::none(), "steps"_a = 0, "cpu_ns"_a = 0);
  plugin.def(
      "stop",
      [](const Plugin& self, uintptr_t handle, uint64_t cpu_ns) {
        self.with_caller([&](const auto& caller) { caller.stop(pointer(handle), cpu_ns); });
      },
      "handle"_a, "cpu_ns"_a = 0);
  plugin.def("finalize", [](const Plugin& self, uintptr_t context) {
    self.with_caller([&](const auto& caller) { caller.finalize(pointer(context)); });
  });
  plugin.def(
      "drive",
      [](const Plugin& self, uintptr_t context, uint64_t n_ops, int n_channels, uint64_t first_seq, int rank,
         uint64_t count, int64_t period_ns, int64_t duration_ns) {
        const nb::gil_scoped_release unlocked;
        drive(
            self, pointer(context),
            {rank, n_channels, first_seq, n_ops, count, period_ns, duration_ns, clock_in_use ? &supplied_ns : nullptr});
      },
      "context"_a, "n_ops"_a, "n_channels"_a, nb::kw_only(), "first_seq"_a = 0, "rank"_a = 0,
      "count"_a = Traffic{}.count, "period_ns"_a = Traffic{}.period_ns, "duration_ns"_a = Traffic{}.duration_ns);
}

// Binds the extra calls that our own plugin offers to a program that stands in for NCCL. See abi/stand_in.h.
void define_stand_in(nb::class_<Plugin>& plugin) {
  plugin.def_prop_ro("takes_clock", [](const Plugin& self) { return self.stand_in() != nullptr; });
  plugin.def(
      "add_process",
      [](const Plugin& self, const Text& source, const Text& host, const Text& run_id, int64_t pid,
         int64_t launcher_rank, int64_t nccl_version, int64_t unix_offset_ns) {
        const abi::PlayedProcess played{intern_string(source), intern_string(host), intern_string(run_id), pid,
                                        launcher_rank,         nccl_version,        unix_offset_ns};
        stand_in_of(self).use_clock(&supplied_ns);
        const int process = stand_in_of(self).add_process(&played);
        if (process < 0) {
          throw std::runtime_error("the plugin is already recording on the real clock in this process");
        }
        clock_in_use = true;
        return process;
      },
      nb::kw_only(), "source"_a, "host"_a, "run_id"_a, "pid"_a, "launcher_rank"_a = -1, "nccl_version"_a = -1,
      "unix_offset_ns"_a = 0);
  plugin.def(
      "play", [](const Plugin& self, int process, int device) { stand_in_of(self).play(process, device); }, "process"_a,
      "device"_a = -1);
  plugin.def(
      "play_release", [](const Plugin& self, int64_t nccl_version) { stand_in_of(self).play_release(nccl_version); },
      "nccl_version"_a);
  plugin.def(
      "flush", [](const Plugin& self, int process, bool exited) { return stand_in_of(self).flush(process, exited); },
      "process"_a, "exited"_a);
}

void define_call_batch(nb::module_& module) {
  using host::CallBatch;
  nb::class_<CallBatch>(module, "CallBatch")
      .def(nb::init<>())
      .def("set_handle",
           [](CallBatch& self, uint32_t slot, uintptr_t handle) { self.set_handle(slot, pointer(handle)); })
      .def("add_start", [](CallBatch& self, int64_t line, uint32_t slot, uintptr_t context,
                           const abi::Event& event) { self.add_start(line, slot, pointer(context), event); })
      .def(
          "add_state",
          [](CallBatch& self, int64_t line, uint32_t slot, int state, std::optional<uint64_t> value, int steps) {
            self.add_state(line, slot, {state, value.has_value(), value.value_or(0), steps});
          },
          "line"_a, "slot"_a, "state"_a, "value"_a.none(), "steps"_a)
      .def("add_stop", &CallBatch::add_stop)
      .def("play", [](CallBatch& self, const Plugin& plugin, uint64_t seq_offset, uint64_t timer_offset,
                      const nb::ndarray<int64_t, nb::c_contig, nb::device::cpu>& line) {
        const nb::gil_scoped_release unlocked;
        self.play(plugin, seq_offset, timer_offset, line.data());
      });
}

template <class Table>
nb::tuple as_tuple(const Table& table) {
  nb::list list;
  for (const auto& item : table) {
    list.append(item);
  }
  return nb::tuple(list);
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // The commands save time by not freeing their objects as they exit.
  nb::dict types;
  for (size_t bit = 0; bit < abi::kTypeNames.size(); ++bit) {
    types[abi::kTypeNames[bit]] = 1U << bit;
  }
  module.attr("NEWEST_ABI") = abi::kNewest;
  module.attr("EVENT_TYPES") = types;
  module.attr("FUNCS") = as_tuple(abi::kFuncs);
  module.attr("ALGOS") = as_tuple(abi::kAlgos);
  module.attr("PROTOS") = as_tuple(abi::kProtos);
  module.attr("DTYPES") = as_tuple(abi::kDtypes);
  module.attr("DTYPE_BYTES") = as_tuple(abi::kDtypeBytes);
  module.def("needs_parent", &abi::needs_parent);
  module.def("set_clock", [](int64_t now_ns) { supplied_ns = now_ns; });
  define_event(module);
  nb::class_<Plugin> plugin(module, "Plugin");
  define_calls(plugin);
  define_stand_in(plugin);
  define_call_batch(module);
  define_listener(module);
  define_live(module);
  define_simulator(module);
}

}  // namespace
}  // namespace ncclprof::python

NB_MODULE(_host, module) { ncclprof::python::define(module); }  // NOLINT
