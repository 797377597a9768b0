// Puts the records that a decoder holds for one rank of one communicator in order, as rows.
//
// Each call that was carried out has one row. Making columns and releasing records must agree on those rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "format/event_decoder.h"

namespace ncclprof::reader {

// Clamps a value from a file to the range in which sums cannot overflow.
inline int64_t sane(int64_t value) { return std::clamp(value, -format::kMaxSaneValue, format::kMaxSaneValue); }

// Returns the index of the record with this number, or the vector's size.
template <class Record>
size_t find_by_number(const std::vector<Record>& sorted, int64_t number) {
  const auto found = std::lower_bound(sorted.begin(), sorted.end(), number,
                                      [](const Record& record, int64_t wanted) { return record.number < wanted; });
  return found != sorted.end() && found->number == number ? static_cast<size_t>(found - sorted.begin()) : sorted.size();
}

template <class T, class IsRemoved>
void remove_by_index(std::vector<T>& values, IsRemoved is_removed) {
  auto end = values.begin();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_removed(i)) {
      *end++ = values[i];
    }
  }
  values = std::vector<T>(values.begin(), end);  // A new vector, so that the old one's memory is given back.
}

// Sorts the operations and the calls, which two threads may have written out of order, and drops cancelled calls.
// The functions below need that to have been done.
void sort_and_cancel(format::EventDecoder& decoder);

// Describes some channel records that are next to each other, and that belong to one operation.
struct ChannelRun {
  uint32_t op;  // The operation's index among the records, or their count if it is missing.
  uint32_t first;
  uint32_t end;
};
using ChannelRuns = std::vector<ChannelRun>;

// Splits the channel records into runs, in their order, and finds each run's operation.
ChannelRuns channel_runs(const format::Records& records);

// Calls `visit(op, call)` for each row. Either may be null.
//
// The plugin usually writes a call and its operation as one record. If the operation is slow to come, it writes the
// call alone, and the operation later refers to it by number. A call that nothing refers to is placed by its time.
template <class Visit>
void for_each_row(const format::Records& records, Visit visit) {
  const std::vector<format::CallRecord>& calls = records.calls;
  const auto call_of = [&](const format::OpRecord& op) {
    return op.link == format::CallLink::kNumber ? find_by_number(calls, op.call_number) : calls.size();
  };
  std::vector<bool> is_linked(calls.size() + 1);
  for (size_t op = 0; op < records.ops.size() && !calls.empty(); ++op) {
    is_linked[call_of(records.ops[op])] = true;
  }
  size_t next_call = 0;
  const auto visit_calls_until = [&](int64_t time_ns) {
    for (; next_call < calls.size() && (is_linked[next_call] || sane(calls[next_call].call_ns) <= time_ns);
         ++next_call) {
      if (!is_linked[next_call]) {
        visit(static_cast<const format::OpRecord*>(nullptr), &calls[next_call]);
      }
    }
  };
  for (const format::OpRecord& op : records.ops) {
    const size_t index = call_of(op);
    const format::CallRecord* call = index < calls.size() ? &calls[index] : nullptr;
    visit_calls_until(sane(call != nullptr ? call->call_ns : op.host_ns));
    visit(&op, call);
  }
  visit_calls_until(INT64_MAX);
}

}  // namespace ncclprof::reader
