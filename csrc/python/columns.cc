// The part of nccl_prof._format that gives Python the loops over plain columns. The headers in csrc/reader/ describe
// each loop.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "format/wire.h"
#include "python/arrays.h"
#include "reader/alignment.h"
#include "reader/groups.h"
#include "reader/histogram.h"
#include "reader/replay.h"

namespace nb = nanobind;

namespace ncclprof::python {
namespace {

using AnyArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

// Reads a column in its own type, which saves a copy.
reader::KeyColumn key_column(const AnyArray& key) {
  if (key.dtype() == nb::dtype<int64_t>()) {
    return static_cast<const int64_t*>(key.data());
  }
  if (key.dtype() == nb::dtype<int32_t>()) {
    return static_cast<const int32_t*>(key.data());
  }
  if (key.dtype() == nb::dtype<uint8_t>() || key.dtype() == nb::dtype<bool>()) {
    return static_cast<const uint8_t*>(key.data());
  }
  throw std::invalid_argument("a key must be int64, int32, uint8 or bool");
}

nb::object factorize(const std::vector<AnyArray>& keys) {
  const size_t n_rows = keys.at(0).size();
  std::vector<reader::KeyColumn> columns;
  for (const AnyArray& key : keys) {
    require_length(key, n_rows);
    columns.push_back(key_column(key));
  }
  reader::Column numbers = reader::factorize(columns, n_rows);
  return to_array(numbers);
}

template <reader::Column (*Statistic)(const int64_t*, const reader::Grouping&)>
nb::object by_group(const InputArray<int64_t>& values, const InputArray<int64_t>& group, size_t min_groups) {
  require_length(values, group.size());
  reader::Column result = Statistic(values.data(), {group.data(), group.size(), min_groups});
  return to_array(result);
}

template <reader::Column (*Statistic)(const reader::Grouping&)>
nb::object of_groups(const InputArray<int64_t>& group, size_t min_groups) {
  reader::Column result = Statistic({group.data(), group.size(), min_groups});
  return to_array(result);
}

nb::dict make_histogram(const InputArray<int64_t>& values, const InputArray<int64_t>& group) {
  require_length(values, group.size());
  reader::Histogram histogram = reader::make_histogram(values.data(), {group.data(), group.size(), 0});
  nb::dict result;
  result["group"] = to_array(histogram.group);
  result["middle"] = to_array(histogram.middle);
  result["count"] = to_array(histogram.count);
  result["total"] = to_array(histogram.total);
  result["least"] = to_array(histogram.least);
  result["most"] = to_array(histogram.most);
  return result;
}

nb::object ordinals(const InputArray<int64_t>& group, const std::optional<InputArray<int64_t>>& within) {
  require_length(within.value_or(group), group.size());
  reader::Column result = reader::ordinals({group.data(), group.size(), 0}, within ? within->data() : nullptr);
  return to_array(result);
}

nb::object running_max(const InputArray<int64_t>& values, const InputArray<int64_t>& within) {
  require_length(within, values.size());
  reader::Column result = reader::running_max(values.data(), within.data(), values.size());
  return to_array(result);
}

nb::object offsets_ns(const InputArray<int64_t>& worker, const InputArray<int64_t>& time_ns,
                      const InputArray<int64_t>& zero_ns, const InputArray<double>& offset_ns,
                      const InputArray<double>& slope,
                      const nb::ndarray<const double, nb::ndim<2>, nb::c_contig, nb::device::cpu>& wander_ns,
                      double stretch_ns) {
  const size_t n_workers = wander_ns.shape(0);
  require_length(time_ns, worker.size());
  require_length(zero_ns, n_workers);
  require_length(offset_ns, n_workers);
  require_length(slope, n_workers);
  const reader::Alignment alignment{n_workers,        zero_ns.data(),     offset_ns.data(), slope.data(),
                                    wander_ns.data(), wander_ns.shape(1), stretch_ns};
  reader::Column result = reader::offsets_ns(alignment, worker.data(), time_ns.data(), worker.size());
  return to_array(result);
}

nb::object replay(const InputArray<int64_t>& start_ns, const InputArray<int64_t>& compute_event,
                  const InputArray<int64_t>& compute_slack_ns, const InputArray<int64_t>& gap_event,
                  const InputArray<int64_t>& gap_slack_ns, const InputArray<int64_t>& first_link,
                  const InputArray<int64_t>& collective, const InputArray<bool>& waits,
                  const InputArray<int64_t>& events) {
  const size_t n_kernels = start_ns.size();
  for (const auto* column : {&compute_event, &compute_slack_ns, &gap_event, &gap_slack_ns}) {
    require_length(*column, n_kernels);
  }
  require_length(first_link, n_kernels + 1);
  require_length(events, 2 * n_kernels);
  require_length(collective, waits.size());
  const reader::ReplayKernels kernels{n_kernels,
                                      start_ns.data(),
                                      {compute_event.data(), compute_slack_ns.data()},
                                      {gap_event.data(), gap_slack_ns.data()},
                                      first_link.data()};
  reader::Column saved_ns =
      reader::replay(kernels, {collective.size(), collective.data(), waits.data()}, events.data());
  return to_array(saved_ns);
}

// Copies runs of rows, one after another, from several columns of one type into `out`.
void copy_runs(const std::vector<AnyArray>& columns, const InputArray<int64_t>& source,
               const InputArray<int64_t>& first, const InputArray<int64_t>& length,
               const nb::ndarray<nb::c_contig, nb::device::cpu>& out) {
  require_length(first, source.size());
  require_length(length, source.size());
  const size_t item_bytes = out.itemsize();
  if (std::any_of(columns.begin(), columns.end(), [&](const auto& each) { return each.dtype() != out.dtype(); })) {
    throw std::invalid_argument("the columns differ in type");
  }
  size_t n_copied = 0;
  for (size_t run = 0; run < source.size();) {
    const int64_t number = source(run);
    const int64_t start = first(run);
    int64_t end = format::plus(start, length(run));
    // Runs that follow one another are copied at once.
    for (++run; run < source.size() && source(run) == number && first(run) == end; ++run) {
      end = format::plus(end, length(run));
    }
    const auto& column = columns.at(static_cast<size_t>(number));
    const auto n_rows = static_cast<size_t>(format::minus(end, start));
    if (start < 0 || end < start || static_cast<size_t>(end) > column.size() || n_rows > out.size() - n_copied) {
      throw std::invalid_argument("a run does not fit its column");
    }
    std::copy_n(static_cast<const char*>(column.data()) + (static_cast<size_t>(start) * item_bytes),
                n_rows * item_bytes, static_cast<char*>(out.data()) + (n_copied * item_bytes));
    n_copied += n_rows;
  }
}

// Does `out[places] = column[rows]`, with no copy in between.
void copy_rows(const InputArray<int64_t>& column, const InputArray<int64_t>& rows,
               const nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& out,
               const InputArray<int64_t>& places) {
  require_length(places, rows.size());
  const auto from = column.view();
  const auto to = out.view();
  for (size_t i = 0, n_rows = rows.size(); i < n_rows; ++i) {
    const auto row = static_cast<size_t>(rows.data()[i]);
    const auto place = static_cast<size_t>(places.data()[i]);
    if (row >= from.shape(0) || place >= to.shape(0)) {
      throw std::invalid_argument("a row does not fit its column");
    }
    to(place) = from(row);
  }
}

}  // namespace

void define_columns(nb::module_& module) {
  module.def("factorize", factorize);
  module.def("group_max", by_group<reader::group_max>);
  module.def("group_min", by_group<reader::group_min>);
  module.def("group_sum", by_group<reader::group_sum>);
  module.def("group_count", of_groups<reader::group_count>);
  module.def("first_rows", of_groups<reader::first_rows>);
  module.def("lower_median", by_group<reader::lower_median>);
  module.def("make_histogram", make_histogram);
  module.def("ordinals", ordinals, nb::arg("group"), nb::arg("within").none());
  module.def("running_max", running_max);
  module.def("replay", replay, nb::arg("start_ns"), nb::arg("compute_event"), nb::arg("compute_slack_ns"),
             nb::arg("gap_event"), nb::arg("gap_slack_ns"), nb::arg("first_link"), nb::arg("collective"),
             nb::arg("waits"), nb::arg("events"));
  module.def("offsets_ns", offsets_ns);
  module.def("copy_runs", copy_runs);
  module.def("copy_rows", copy_rows);
}

}  // namespace ncclprof::python
