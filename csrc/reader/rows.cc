#include "reader/rows.h"

namespace ncclprof::reader {
namespace {

using format::minus;
using format::OpRecord;
using format::Records;

template <class Record>
void sort_by_number(std::vector<Record>& records) {
  const auto by_number = [](const Record& a, const Record& b) { return a.number < b.number; };
  if (!std::is_sorted(records.begin(), records.end(), by_number)) {
    std::stable_sort(records.begin(), records.end(), by_number);
  }
}

// Finds the operations of one channel after another. Each is nearly always close to the last one.
class OpFinder {
 public:
  explicit OpFinder(const std::vector<OpRecord>& ops) : ops_(ops) {}

  size_t find(int64_t number) {
    const size_t guess = last_ < ops_.size() ? last_ + static_cast<size_t>(minus(number, ops_[last_].number)) : 0;
    return last_ = guess < ops_.size() && ops_[guess].number == number ? guess : find_by_number(ops_, number);
  }

 private:
  const std::vector<OpRecord>& ops_;
  size_t last_ = 0;
};

}  // namespace

void sort_and_cancel(format::EventDecoder& decoder) {
  Records& records = decoder.records;
  sort_by_number(records.ops);
  sort_by_number(records.calls);
  if (records.cancelled_calls.empty()) {
    return;
  }
  std::vector<bool> is_cancelled(records.calls.size() + 1);
  for (const int64_t number : records.cancelled_calls) {
    const size_t call = find_by_number(records.calls, number);
    is_cancelled[call] = true;
    decoder.totals.recovered_calls += call == records.calls.size() ? 1 : 0;
  }
  remove_by_index(records.calls, [&](size_t call) { return is_cancelled[call]; });
  records.cancelled_calls.clear();
}

ChannelRuns channel_runs(const Records& records) {
  ChannelRuns runs;
  runs.reserve(records.ops.size());
  OpFinder finder(records.ops);
  const format::ChannelRecord* const channels = records.channels.data();
  const auto n_records = static_cast<uint32_t>(records.channels.size());
  for (uint32_t record = 0; record < n_records;) {
    const uint32_t first = record;
    const int64_t number = channels[first].op;
    while (record < n_records && channels[record].op == number) {
      ++record;
    }
    runs.emplace_back() = {static_cast<uint32_t>(finder.find(number)), first, record};
  }
  return runs;
}

}  // namespace ncclprof::reader
