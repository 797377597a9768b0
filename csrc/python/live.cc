// Binds the parts of a live run for Python: its rings, its members and its polling thread.
//
// In a live run, this code takes NCCL's place but uses a real device and the real clock. A member is one rank of one
// communicator. host/rings.h explains the rings, to which the device writes the times of its work.

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <vector>

#include "host/live_member.h"
#include "python/host.h"

namespace ncclprof::python {
namespace {

using nb::literals::operator""_a;
using host::LiveCall;
using host::LiveMember;
using host::Poller;
using host::Ring;
using host::Transfer;

// The array has two rings for each channel, `started` and then `completed`. A slot is a counter and a timestamp.
constexpr size_t kRings = size_t{2} * host::kMaxChannels;
using Rings = nb::ndarray<uint64_t, nb::shape<kRings, Ring::kSlots, 2>, nb::c_contig, nb::device::cpu>;
static_assert(sizeof(host::ChannelRings) == 2 * Ring::kSlots * 2 * sizeof(uint64_t));

void write_ring(const Rings& rings, size_t ring, uint64_t work, uint64_t timestamp) {
  if (ring >= kRings) {
    throw std::out_of_range("there is no such ring");
  }
  reinterpret_cast<Ring*>(rings.data())[ring].write(work, timestamp);
}

void define_call(nb::module_& module) {
  nb::class_<LiveCall>(module, "LiveCall")
      .def(
          "__init__",
          [](LiveCall* self, uint8_t func, uint8_t dtype, uint64_t count, int peer, uint8_t algo, uint8_t proto,
             host::Channels channels, bool is_same_work, uintptr_t api_handle) {
            if (func >= abi::kFuncs.size() || dtype >= abi::kDtypes.size() || algo >= abi::kAlgos.size() ||
                proto >= abi::kProtos.size()) {
              throw std::out_of_range("a name is not in NCCL's vocabulary");
            }
            const auto n_channels = static_cast<uint8_t>(__builtin_popcountll(channels));
            new (self) LiveCall{
                {func, dtype, algo, proto, n_channels, peer, count, pointer(api_handle)}, channels, is_same_work};
          },
          "func"_a, "dtype"_a, "count"_a, "peer"_a, "algo"_a, "proto"_a, "channels"_a, "is_same_work"_a, "api_handle"_a)
      .def_prop_ro("api_handle", [](const LiveCall& self) { return number(self.api_handle); })
      .def_prop_ro("handle", [](const LiveCall& self) { return number(self.handle); })
      .def_ro("watched", &LiveCall::watched)
      .def_ro("works", &LiveCall::works);
}

void define_transfer(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def(
          "__init__",
          [](Transfer* self, uintptr_t parent, int rank, uint8_t channel, int peer, bool is_send, int n_steps,
             int64_t step_bytes) {
            abi::Event event;
            event.parent = pointer(parent);
            event.rank = rank;
            event.pid = getpid();
            event.channel = channel;
            event.peer = peer;
            event.is_send = is_send;
            event.steps = n_steps;
            event.chunk_bytes = static_cast<int>(std::min<int64_t>(step_bytes, INT_MAX));
            new (self) Transfer(event);
          },
          "parent"_a, "rank"_a, "channel"_a, "peer"_a, "is_send"_a, "n_steps"_a, "step_bytes"_a);
}

void define_member(nb::module_& module) {
  nb::class_<LiveMember>(module, "LiveMember")
      .def(
          "__init__",
          [](LiveMember* self, const host::Plugin& plugin, const Rings& rings, uintptr_t context, uint64_t comm_id,
             const Text& name, int rank) {
            new (self) LiveMember(plugin, pointer(context), {comm_id, intern_string(name), 0, 0, rank},
                                  reinterpret_cast<const host::ChannelRings*>(rings.data()));
          },
          "plugin"_a, "rings"_a.noconvert(), "context"_a, "comm_id"_a, "name"_a.none(), "rank"_a,
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def(
          "call",
          [](LiveMember& self, std::vector<LiveCall> calls, uintptr_t stream, bool grouped, bool captured,
             bool enqueues) {
            self.call(calls, pointer(stream), grouped, captured, enqueues);
            return calls;
          },
          "calls"_a, "stream"_a, "grouped"_a, "captured"_a, "enqueues"_a)
      .def("enqueue",
           [](LiveMember& self, std::vector<LiveCall> calls, bool is_replay) {
             self.enqueue(calls, is_replay);
             return calls;
           })
      .def("start", &LiveMember::start)
      .def("mark",
           [](const LiveMember& self, Transfer& transfer, int step, uint8_t mark) {
             if (step < 0 || mark > Transfer::kDone) {
               throw std::out_of_range("there is no such step or mark");
             }
             self.mark(transfer, step, static_cast<Transfer::Mark>(mark));
           })
      .def_prop_ro("wants_transfers", &LiveMember::wants_transfers)
      .def_prop_ro("n_stopped", &LiveMember::n_stopped)
      .def_prop_ro("n_overruns", &LiveMember::n_overruns);
}

}  // namespace

void define_live(nb::module_& module) {
  module.attr("RINGS_SHAPE") = nb::make_tuple(kRings, Ring::kSlots, 2);
  module.def("write_ring", &write_ring, "rings"_a.noconvert(), "ring"_a, "work"_a, "timestamp"_a);
  define_call(module);
  define_transfer(module);
  define_member(module);
  nb::class_<Poller>(module, "Poller")
      .def(
          "__init__",
          [](Poller* self, const nb::tuple& members, int64_t spin_ns) {
            std::vector<host::Pollable*> polled;
            for (const nb::handle member : members) {
              polled.push_back(&nb::cast<LiveMember&>(member));
            }
            new (self) Poller(std::move(polled), std::chrono::nanoseconds(spin_ns));
          },
          "members"_a, "spin_ns"_a, nb::keep_alive<1, 2>())
      .def("wake", &Poller::wake)
      .def("stop", &Poller::stop);
}

}  // namespace ncclprof::python
