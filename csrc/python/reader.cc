// The part of nccl_prof._format that gives Python the loops in csrc/reader/ that work on a decoder's records. The
// headers there describe each.
//
// A worker is one rank of the job, and a member is one worker in one communicator.

#include <malloc.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "python/arrays.h"
#include "reader/channel_summary.h"
#include "reader/clock_fit.h"
#include "reader/op_times.h"
#include "reader/release.h"
#include "reader/tail.h"
#include "reader/worker_records.h"

namespace nb = nanobind;

namespace ncclprof::python {
namespace {

using reader::ClockFit;
using reader::WorkerRecords;

template <class... Vectors>
void reserve(size_t size, Vectors&... vectors) {
  (vectors.reserve(size), ...);
}

nb::dict to_dict(reader::OpColumns& ops) {
  nb::dict result;
  result["number"] = to_array(ops.number);
  result["kernel"] = to_array(ops.kernel);
  result["seq"] = to_array(ops.seq);
  result["count"] = to_array(ops.count);
  result["step"] = to_array(ops.step);
  result["user_tag"] = to_array(ops.user_tag);
  result["host_ns"] = to_array(ops.host_ns);
  result["offset_ns"] = to_array(ops.offset_ns);
  result["slack_ns"] = to_array(ops.slack_ns);
  result["shape"] = to_array(ops.shape);
  result["call_shape"] = to_array(ops.call_shape);
  result["peer"] = to_array(ops.peer);
  result["n_channels"] = to_array(ops.n_channels);
  result["is_call_time"] = to_array<bool>(ops.is_call_time);
  result["is_enqueued"] = to_array<bool>(ops.is_enqueued);
  return result;
}

nb::dict to_dict(reader::ChannelColumns& channels) {
  nb::dict result;
  result["start"] = to_array(channels.start);
  result["end"] = to_array(channels.end);
  result["channel"] = to_array(channels.channel);
  result["is_invalid"] = to_array<bool>(channels.is_invalid);
  return result;
}

nb::dict to_dict(reader::ChannelSummary& summary) {
  nb::dict result;
  result["first_start"] = to_array(summary.first_start);
  result["last_start"] = to_array(summary.last_start);
  result["first_end"] = to_array(summary.first_end);
  result["last_end"] = to_array(summary.last_end);
  result["n_timed"] = to_array(summary.n_timed);
  result["has_open"] = to_array<bool>(summary.has_open);
  result["lowest_channel"] = to_array(summary.lowest_channel);
  return result;
}

nb::dict to_dict(reader::MemberColumns& members) {
  nb::dict result;
  result["n_ops"] = to_array(members.n_ops);
  result["last_write_ns"] = to_array(members.last_write_ns);
  result["closed_ns"] = to_array(members.closed_ns);
  result["doubtful_op"] = to_array(members.doubtful_op);
  result["skipped_op"] = to_array(members.skipped_op);
  result["released_op"] = to_array(members.released_op);
  result["has_exited"] = to_array<bool>(members.has_exited);
  result["is_partly_read"] = to_array<bool>(members.is_partly_read);
  result["has_kernel_channels"] = to_array<bool>(members.has_kernel_channels);
  result["reports_channels"] = to_array<bool>(members.reports_channels);
  result["uses_gpu_clock"] = to_array<bool>(members.uses_gpu_clock);
  result["is_placed"] = to_array<bool>(members.is_placed);
  result["is_steady"] = to_array<bool>(members.is_steady);
  return result;
}

// Returns all that these workers' decoders hold, as the four tables of reader::Columns. Each is a dict of arrays.
nb::tuple collect(const std::vector<WorkerRecords*>& workers) {
  size_t n_ops = 0;
  size_t n_channels = 0;
  for (const WorkerRecords* worker : workers) {
    worker->count_rows(n_ops, n_channels);
  }
  reader::Columns columns;
  auto& [ops, channels, summary, members] = columns;
  const auto reserve_ops = [&](auto& column) { column.reserve(n_ops); };
  ops.for_each_column(reserve_ops);
  summary.for_each_column(reserve_ops);
  reserve(n_channels, channels.start, channels.end, channels.channel, channels.is_invalid);
  for (WorkerRecords* worker : workers) {
    worker->append_to(columns);
  }
  return nb::make_tuple(to_dict(ops), to_dict(channels), to_dict(summary), to_dict(members));
}

// Forgets the first `n_rows` rows of each member. Both arrays have the members in the order that `collect` gave.
void release(const std::vector<WorkerRecords*>& workers, const InputArray<int64_t>& n_rows,
             const InputArray<bool>& is_final) {
  size_t next = 0;
  for (WorkerRecords* worker : workers) {
    if (next + worker->n_members() > std::min(n_rows.size(), is_final.size())) {
      throw std::invalid_argument("each member needs a value");
    }
    for (size_t member = 0; member < worker->n_members(); ++member, ++next) {
      worker->release(member, static_cast<size_t>(n_rows(next)), is_final(next));
    }
  }
}

nb::dict summarise_channels(const InputArray<int32_t>& n_channels, const InputArray<int64_t>& start,
                            const InputArray<int64_t>& end, const InputArray<uint8_t>& channel,
                            const InputArray<bool>& is_trusted) {
  size_t n_rows = 0;
  for (size_t op = 0; op < n_channels.size(); ++op) {
    n_rows += static_cast<uint32_t>(n_channels.data()[op]);
  }
  if (n_rows > std::min({start.size(), end.size(), channel.size(), is_trusted.size()})) {
    throw std::invalid_argument("the operations have more channels than were given");
  }
  const reader::ChannelView view{start.data(), end.data(), channel.data(), is_trusted.data()};
  reader::ChannelSummary summary;
  reader::append_summaries(n_channels.data(), n_channels.size(), view, summary);
  return to_dict(summary);
}

std::optional<ClockFit> fit_clock(const InputArray<int64_t>& host_ns, const InputArray<int64_t>& gpu_time) {
  std::vector<format::Anchor> anchors;
  for (size_t row = 0; row < std::min(host_ns.size(), gpu_time.size()); ++row) {
    anchors.push_back({host_ns(row), gpu_time(row)});
  }
  return reader::fit_clock(std::move(anchors));
}

// Converts values of the GPU's timer to host time. Those that are garbage become kUnknown.
nb::object to_host_ns(const ClockFit& clock, const InputArray<int64_t>& gpu_time) {
  const int64_t limit = reader::kFarthestTicks / static_cast<int64_t>(clock.tick_ns);
  std::vector<int64_t> host_ns(gpu_time.size(), format::kUnknown);
  for (size_t row = 0; row < host_ns.size(); ++row) {
    if (const int64_t ticks = format::minus(gpu_time(row), clock.gpu_zero); -limit < ticks && ticks < limit) {
      const int64_t gpu_ns = clock.elapsed_ns(ticks);
      host_ns[row] = format::plus(gpu_ns, clock.piece_at(gpu_ns).offset_at(gpu_ns));
    }
  }
  return to_array(host_ns);
}

// Returns a column of a table, which is a Python object with an array for each. The table keeps the array alive.
template <class T>
const T* column_of(nb::handle table, const char* name) {
  const auto column = nb::cast<InputArray<T>>(table.attr(name), false);
  require_length(column, nb::len(table));
  return column.data();
}

// Calls `visit(member, first, end)` with the rows of each member, which follow one another.
template <class Visit>
void for_each_member(nb::handle members, size_t n_rows, Visit visit) {
  const auto* const n_ops = column_of<int64_t>(members, "n_ops");
  for (size_t member = 0, first = 0, n_members = nb::len(members); member < n_members; ++member) {
    const size_t end = first + std::min(static_cast<size_t>(n_ops[member]), n_rows - first);
    visit(member, std::exchange(first, end), end);
  }
}

// Returns a flag for each member. The arguments are tables from nccl_prof/reader/timing/records.py.
nb::object ran_in_order(nb::handle members, nb::handle ops, nb::handle summary) {
  const auto times = [&](const char* name) { return column_of<int64_t>(summary, name); };
  const reader::KernelTimes kernels{column_of<int64_t>(ops, "kernel"), times("first_start"), times("last_start"),
                                    times("first_end"), times("last_end")};
  std::vector<uint8_t> result;
  for_each_member(members, std::min(nb::len(ops), nb::len(summary)), [&](size_t /*member*/, size_t first, size_t end) {
    result.push_back(reader::ran_in_order(kernels, first, end) ? 1 : 0);
  });
  return to_array<bool>(result);
}

nb::dict time_operations(nb::handle members, nb::handle ops, nb::handle summary, const InputArray<bool>& is_done,
                         const InputArray<int64_t>& element_bytes, const InputArray<bool>& is_per_rank,
                         const InputArray<int64_t>& n_ranks, const InputArray<int64_t>& to_timeline_ns) {
  require_length(is_done, nb::len(ops));
  require_length(is_done, nb::len(summary));
  require_length(is_per_rank, element_bytes.size());
  require_length(n_ranks, nb::len(members));
  require_length(to_timeline_ns, nb::len(members));
  const auto times = [&](const char* name) { return column_of<int64_t>(summary, name); };
  const reader::UntimedOps untimed{column_of<int64_t>(ops, "count"),
                                   column_of<int32_t>(ops, "n_channels"),
                                   column_of<int64_t>(ops, "offset_ns"),
                                   times("first_start"),
                                   times("first_end"),
                                   times("last_end"),
                                   column_of<int32_t>(summary, "n_timed"),
                                   column_of<int32_t>(ops, "shape"),
                                   is_done.data()};
  const reader::ShapeSizes shapes{element_bytes.size(), element_bytes.data(), is_per_rank.data()};
  const auto* const is_placed = column_of<bool>(members, "is_placed");
  reader::OpTimes out(is_done.size());
  for_each_member(members, is_done.size(), [&](size_t member, size_t first, size_t end) {
    const reader::MemberTiming own{n_ranks(member), to_timeline_ns(member), is_placed[member]};
    reader::time_operations(untimed, shapes, own, first, end, out);
  });
  nb::dict result;
  result["bytes"] = to_array(out.bytes);
  result["start_ns"] = to_array(out.start_ns);
  result["duration_ns"] = to_array(out.duration_ns);
  result["channel_offset_ns"] = to_array(out.channel_offset_ns);
  result["n_channels_left_out"] = to_array(out.n_channels_left_out);
  result["end_spread_ns"] = to_array(out.end_spread_ns);
  return result;
}

// Makes malloc keep freed memory. By default it gives each large array back to the system, and the next batch of
// operations then faults the pages in again.
void keep_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestReusedBytes = 32U << 20U;
  constexpr int kMaxIdleBytes = 128U << 20U;
  mallopt(M_MMAP_THRESHOLD, kLargestReusedBytes);  // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, kMaxIdleBytes);        // NOLINT(concurrency-mt-unsafe)
#endif
}

// Gives the free pages between malloc's blocks back to the system.
void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

void define_reader(nb::module_& module) {
  nb::class_<ClockFit>(module, "ClockFit")
      .def_ro("tick_ns", &ClockFit::tick_ns)
      .def_ro("drift", &ClockFit::drift)
      .def("to_host_ns", to_host_ns);
  nb::class_<WorkerRecords>(module, "WorkerRecords")
      .def(nb::init<std::shared_ptr<format::StreamDecoder>>())
      .def("set_members", &WorkerRecords::set_members)
      .def_prop_ro("clock", &WorkerRecords::clock, nb::rv_policy::copy);
  module.def("ran_in_order", ran_in_order);
  module.def("time_operations", time_operations);
  module.def("keep_freed_memory", keep_freed_memory);
  module.def("release_freed_memory", release_freed_memory);
  module.def("fit_clock", fit_clock);
  module.def("earliest_needed_ns",
             [](format::StreamDecoder& decoder) { return reader::earliest_needed_ns(decoder.stream()); });
  module.def("keep_latest",
             [](format::StreamDecoder& decoder, size_t n_kept) { reader::keep_latest(decoder.stream(), n_kept); });
  module.def("collect", collect);
  module.def("release", release);
  module.def("summarise_channels", summarise_channels);
}

}  // namespace ncclprof::python
