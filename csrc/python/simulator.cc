// Binds the simulator for Python. Python passes each table as a dict of int64 columns, named after the struct's
// fields. sim/simulator.h and the headers that it includes describe those structs.

#include "sim/simulator.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "python/host.h"

namespace ncclprof::python {
namespace {

using nb::literals::operator""_a;
using sim::Simulator;

template <class Value>
using Column = nb::ndarray<const Value, nb::ndim<1>, nb::device::cpu>;

// Converts a dict of columns to a vector of structs.
template <class Row>
class Rows {
 public:
  explicit Rows(nb::dict columns) : columns_(std::move(columns)) {}

  // Copies one column into a field of every row. If the column is missing, the field keeps its default.
  template <class Field>
  Rows& read_column(const char* name, Field Row::* field) {
    if (!columns_.contains(name)) {
      return *this;
    }
    const auto column = nb::cast<Column<int64_t>>(columns_[name]).view();
    rows_.resize(n_columns_read_++ == 0 ? column.shape(0) : rows_.size());
    if (column.shape(0) != rows_.size()) {
      throw std::invalid_argument("columns differ in length");
    }
    for (size_t i = 0; i < rows_.size(); ++i) {
      if constexpr (std::is_pointer_v<Field>) {
        rows_[i].*field = pointer(static_cast<uintptr_t>(column(i)));
      } else {
        rows_[i].*field = static_cast<Field>(column(i));
      }
    }
    return *this;
  }

  // Returns the rows. Throws if the dict has a column that was never read.
  std::vector<Row> finish() {
    if (n_columns_read_ != columns_.size()) {
      throw std::invalid_argument("a column has no field");
    }
    return std::move(rows_);
  }

 private:
  nb::dict columns_;
  std::vector<Row> rows_;
  size_t n_columns_read_ = 0;
};

sim::Program to_program(const nb::dict& actions, const nb::dict& tasks, const nb::dict& matches, const nb::dict& drags,
                        const std::map<int32_t, double>& slow_links) {
  using sim::Action;
  using sim::Drag;
  using sim::Match;
  using sim::Task;
  Rows<Action> action_rows(actions);
  action_rows.read_column("rank", &Action::rank)
      .read_column("member", &Action::member)
      .read_column("host_ns", &Action::host_ns)
      .read_column("gpu_ns", &Action::gpu_ns);
  action_rows.read_column("sync", &Action::sync)
      .read_column("after_stream", &Action::after_stream)
      .read_column("after_comm", &Action::after_comm);
  action_rows.read_column("after_event", &Action::after_event)
      .read_column("first_task", &Action::first_task)
      .read_column("n_tasks", &Action::n_tasks);
  action_rows.read_column("stream", &Action::stream).read_column("flags", &Action::flags);
  Rows<Task> task_rows(tasks);
  task_rows.read_column("match", &Task::match)
      .read_column("func", &Task::func)
      .read_column("dtype", &Task::dtype)
      .read_column("count", &Task::count);
  task_rows.read_column("peer", &Task::peer)
      .read_column("graph", &Task::graph)
      .read_column("early_ns", &Task::early_ns)
      .read_column("flags", &Task::flags);
  Rows<Match> match_rows(matches);
  match_rows.read_column("n_parties", &Match::n_parties)
      .read_column("transfer_ns", &Match::transfer_ns)
      .read_column("net_bytes", &Match::net_bytes);
  match_rows.read_column("channels", &Match::channels)
      .read_column("algo", &Match::algo)
      .read_column("proto", &Match::proto);
  match_rows.read_column("data_ns", &Match::data_ns)
      .read_column("nvlink_bytes", &Match::nvlink_bytes)
      .read_column("nic_bytes", &Match::nic_bytes)
      .read_column("limit", &Match::limit);
  match_rows.read_column("first_drag", &Match::first_drag).read_column("n_drags", &Match::n_drags);
  Rows<Drag> drag_rows(drags);
  drag_rows.read_column("channels", &Drag::channels)
      .read_column("extra_ns", &Drag::extra_ns)
      .read_column("sender", &Drag::sender);
  sim::Program program{action_rows.finish(), task_rows.finish(), match_rows.finish(), drag_rows.finish(), {}};
  for (const auto& [link, factor] : slow_links) {
    program.slow_links.push_back({link, factor});
  }
  return program;
}

sim::Topology to_topology(const nb::dict& links_of_ranks, std::vector<double> capacities) {
  using sim::RankLinks;
  Rows<RankLinks> rows(links_of_ranks);
  rows.read_column("nvlink", &RankLinks::nvlink)
      .read_column("nic", &RankLinks::nic)
      .read_column("uplink", &RankLinks::uplink);
  return {rows.finish(), std::move(capacities)};
}

// The simulator uses the solver directly. This binding lets tests compare it with another solver.
void define_flow_solver(nb::module_& module) {
  using sim::FlowSolver;
  nb::class_<FlowSolver>(module, "FlowSolver")
      .def(nb::init<size_t>())
      .def("set_capacity", &FlowSolver::set_capacity)
      .def("start",
           [](FlowSolver& self, const std::vector<std::pair<int32_t, double>>& path, double bytes, double max_rate) {
             const int32_t id = self.create();
             sim::Flow& flow = self.flow(id);
             for (const auto& [link, weight] : path) {
               flow.path.push_back({link, sim::kNone, weight});
             }
             flow.bytes = bytes;
             flow.max_rate = max_rate;
             self.start(id);
             return id;
           })
      .def("advance", &FlowSolver::advance)
      .def("rate", [](FlowSolver& self, int32_t id) { return self.flow(id).rate; })
      .def_prop_ro("now_ns", &FlowSolver::now_ns);
}

std::vector<sim::MemberSpec> to_member_specs(const nb::dict& columns, const std::vector<Text>& comm_names) {
  using sim::MemberSpec;
  Rows<MemberSpec> rows(columns);
  rows.read_column("comm_id", &MemberSpec::comm_id)
      .read_column("context", &MemberSpec::context)
      .read_column("is_profiled", &MemberSpec::is_profiled);
  rows.read_column("world_rank", &MemberSpec::world_rank)
      .read_column("rank", &MemberSpec::rank)
      .read_column("net_channels", &MemberSpec::net_channels);
  std::vector<MemberSpec> specs =
      rows.read_column("send_peer", &MemberSpec::send_peer).read_column("recv_peer", &MemberSpec::recv_peer).finish();
  for (size_t i = 0; i < specs.size(); ++i) {
    specs[i].comm_name = intern_string(comm_names.at(i));
  }
  return specs;
}

void define_values(nb::module_& module) {
  using sim::Clock;
  nb::class_<Clock>(module, "Clock").def(nb::init<int64_t, double>(), "offset_ns"_a, "drift"_a).def("at", &Clock::at);
  nb::class_<sim::RankClocks>(module, "RankClocks")
      .def(nb::init<Clock, Clock>(), "host"_a, "gpu"_a)
      .def_ro("host", &sim::RankClocks::host);
  nb::class_<sim::Pace>(module, "Pace")
      .def(nb::init<int64_t, int64_t, int64_t, double, uint64_t, int32_t, bool>(), "call_ns"_a, "launch_ns"_a,
           "gap_ns"_a, "jitter"_a, "seed"_a, "run_ahead"_a, "is_quiet"_a = false);
  using Totals = Simulator::Totals;
  nb::class_<Totals>(module, "Totals")
      .def_ro("n_ops", &Totals::n_ops)
      .def_ro("n_channels", &Totals::n_channels)
      .def_ro("n_overruns", &Totals::n_overruns)
      .def_ro("first_call_ns", &Totals::first_call_ns)
      .def_ro("last_end_ns", &Totals::last_end_ns)
      .def_ro("last_work_ns", &Totals::last_work_ns)
      .def_ro("exposed_ns", &Totals::exposed_ns);
  using sim::TransferTimes;
  nb::class_<TransferTimes>(module, "TransferTimes")
      .def_ro("limited_by_link_ns", &TransferTimes::limited_by_link_ns)
      .def_ro("delayed_by_link_ns", &TransferTimes::delayed_by_link_ns)
      .def_ro("limited_as_if_alone_ns", &TransferTimes::limited_as_if_alone_ns)
      .def_ro("latency_ns", &TransferTimes::latency_ns);
}

}  // namespace

void define_simulator(nb::module_& module) {
  define_values(module);
  define_flow_solver(module);
  nb::class_<Simulator>(module, "Simulator")
      .def(
          "__init__",
          [](Simulator* self, const host::Plugin& plugin, const sim::Pace& pace, std::vector<sim::RankClocks> clocks,
             const nb::dict& specs, const std::vector<Text>& comm_names, const nb::dict& links_of_ranks,
             std::vector<double> capacities, int64_t nccl_version) {
            const auto release = nccl_version < 0 ? std::nullopt : std::optional(sim::Release(nccl_version));
            new (self) Simulator(plugin, pace, std::move(clocks), to_member_specs(specs, comm_names),
                                 to_topology(links_of_ranks, std::move(capacities)), release);
          },
          nb::keep_alive<1, 2>())
      .def("run",
           [](Simulator& self, const nb::dict& actions, const nb::dict& tasks, const nb::dict& matches,
              const nb::dict& drags, const std::map<int32_t, double>& slow_links) {
             return self.run(to_program(actions, tasks, matches, drags, slow_links));
           })
      .def("finish", &Simulator::finish)
      .def("is_stuck", &Simulator::is_stuck)
      .def_prop_ro("any_is_stuck", &Simulator::any_is_stuck)
      .def("blocks_destroy", &Simulator::blocks_destroy)
      .def("last_ns", &Simulator::last_ns)
      .def_prop_ro("totals", &Simulator::totals)
      .def_prop_ro("transfer_times", &Simulator::transfer_times);
}

}  // namespace ncclprof::python
