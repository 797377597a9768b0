#include "reader/worker_records.h"

#include <algorithm>
#include <utility>

#include "format/fields.h"

namespace ncclprof::reader {
namespace {

using format::CallLink;
using format::CallRecord;
using format::ChannelRecord;
using format::DecodedContext;
using format::find_number;
using format::Key;
using format::kMaxSaneValue;
using format::kUnknown;
using format::minus;
using format::OpRecord;
using format::Records;

constexpr int64_t kFirstAbiWithGpuTimer = 4;
constexpr uint64_t kKernelChannelEvents = 1U << 6U;  // A bit of the mask of events that the plugin asked for.
// The clock is fitted to the anchors of this much time before the latest, and to at least this many of them.
constexpr int64_t kAnchorHistoryNs = 30'000'000'000;
constexpr size_t kMinAnchorsKept = 64;

int64_t sane(int64_t value) { return std::clamp(value, -kMaxSaneValue, kMaxSaneValue); }

template <class Record>
void sort_by_number(std::vector<Record>& records) {
  const auto by_number = [](const Record& a, const Record& b) { return a.number < b.number; };
  if (!std::is_sorted(records.begin(), records.end(), by_number)) {
    std::stable_sort(records.begin(), records.end(), by_number);
  }
}

// Returns the index of the record with this number, or the vector's size.
template <class Record>
size_t find_by_number(const std::vector<Record>& sorted, int64_t number) {
  const auto found = std::lower_bound(sorted.begin(), sorted.end(), number,
                                      [](const Record& record, int64_t wanted) { return record.number < wanted; });
  return found != sorted.end() && found->number == number ? static_cast<size_t>(found - sorted.begin()) : sorted.size();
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

// Operations that two threads issued may have been written out of order.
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

// Calls `visit(op, call)` for each row. Either may be null.
//
// The plugin usually writes a call and its operation as one record. If the operation is slow to come, it writes the
// call alone, and the operation later refers to it by number. A call that nothing refers to is placed by its time.
template <class Visit>
void for_each_row(const Records& records, Visit visit) {
  const std::vector<CallRecord>& calls = records.calls;
  const auto call_of = [&](const OpRecord& op) {
    return op.link == CallLink::kNumber ? find_by_number(calls, op.call_number) : calls.size();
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
        visit(static_cast<const OpRecord*>(nullptr), &calls[next_call]);
      }
    }
  };
  for (const OpRecord& op : records.ops) {
    const size_t index = call_of(op);
    const CallRecord* call = index < calls.size() ? &calls[index] : nullptr;
    visit_calls_until(sane(call != nullptr ? call->call_ns : op.host_ns));
    visit(&op, call);
  }
  visit_calls_until(INT64_MAX);
}

// Appends the member's rows but for their channels, and returns the row of each operation record.
std::vector<size_t> append_ops(const format::EventDecoder& decoder, OpColumns& out) {
  std::vector<size_t> row_of_op;
  row_of_op.reserve(decoder.records.ops.size());
  size_t row = out.number.size();
  out.resize(row + decoder.records.ops.size() + decoder.records.calls.size());
  int64_t number = decoder.totals.released_op;
  int64_t kernel = decoder.totals.released_op;
  for_each_row(decoder.records, [&](const OpRecord* op, const CallRecord* call) {
    if (op != nullptr) {
      number = std::clamp<int64_t>(op->number, 0, kMaxSaneValue);
      kernel = std::max(kernel, number - std::max(op->position, 0));
      row_of_op.push_back(row);
      out.seq[row] = op->seq;
      out.count[row] = op->count;
      out.user_tag[row] = op->user_tag;
      out.shape[row] = op->shape;
      out.call_shape[row] = call != nullptr ? call->shape : -1;
      out.peer[row] = op->peer;
      out.step[row] = call != nullptr ? call->step : op->step;
      out.host_ns[row] = sane(call != nullptr ? call->call_ns : op->host_ns);
      out.is_call_time[row] = call != nullptr || op->link == CallLink::kInline ? 1 : 0;
    } else if (call != nullptr) {
      out.seq[row] = call->seq;
      out.count[row] = call->count;
      out.user_tag[row] = call->user_tag == kUnknown ? 0 : call->user_tag;
      out.shape[row] = call->shape;
      out.call_shape[row] = -1;
      out.peer[row] = static_cast<int32_t>(std::clamp<int64_t>(call->root, -1, INT32_MAX));
      out.step[row] = call->step;
      out.host_ns[row] = sane(call->call_ns);
      out.is_call_time[row] = 1;
    }
    out.number[row] = number;
    out.n_channels[row] = 0;
    out.kernel[row] = kernel;
    out.is_enqueued[row++] = op != nullptr ? 1 : 0;
  });
  out.resize(row);
  return row_of_op;
}

// Appends the channels in the order of their operations, by a counting sort. Those of no operation are left out.
void append_channels(const Records& records, const std::vector<size_t>& row_of_op, Columns& out) {
  const size_t n_ops = records.ops.size();
  const size_t n_records = records.channels.size();
  std::vector<size_t> next(n_ops + 1);
  std::vector<uint32_t> op_of_record(n_records);
  OpFinder finder(records.ops);
  for (size_t record = 0; record < n_records;) {
    const int64_t number = records.channels[record].op;
    const size_t op = finder.find(number);
    const size_t first = record;
    for (; record < n_records && records.channels[record].op == number; ++record) {
      op_of_record[record] = static_cast<uint32_t>(op);
    }
    next[op] += record - first;
  }
  ChannelColumns& channels = out.channels;
  size_t n_rows = channels.start.size();
  for (size_t op = 0; op < n_ops; ++op) {
    out.ops.n_channels[row_of_op[op]] = static_cast<int32_t>(next[op]);
    n_rows += std::exchange(next[op], n_rows);
  }
  channels.start.resize(n_rows);
  channels.end.resize(n_rows);
  channels.channel.resize(n_rows);
  channels.is_invalid.resize(n_rows, 0);
  // A store of a byte could change any vector, so the compiler would otherwise load these again for each row.
  int64_t* const start = channels.start.data();
  int64_t* const end = channels.end.data();
  uint8_t* const channel = channels.channel.data();
  size_t* const next_row = next.data();
  const uint32_t* op = op_of_record.data();
  for (const ChannelRecord& record : records.channels) {
    if (const uint32_t own = *op++; own < n_ops) {
      const size_t row = next_row[own]++;
      start[row] = record.start;
      end[row] = record.end;
      channel[row] = record.channel;
    }
  }
}

// Converts the channels from `first` on to nanoseconds. An impossible pair is marked, and gets a harmless time.
void convert_ticks(const ClockFit& clock, int64_t limit, size_t first, ChannelColumns& channels) {
  int64_t harmless = kUnknown;
  std::vector<size_t> invalid_rows;
  int64_t* const starts = channels.start.data();
  int64_t* const ends = channels.end.data();
  const int64_t zero = clock.gpu_zero;
  for (size_t row = first, n_rows = channels.start.size(); row < n_rows; ++row) {
    const int64_t start = minus(starts[row], zero);
    const int64_t end = minus(ends[row], zero);
    const bool is_open = ends[row] == kUnknown;
    if (start <= -limit || start >= limit || (!is_open && (end < start || end >= limit))) {
      invalid_rows.push_back(row);
      continue;
    }
    starts[row] = clock.elapsed_ns(start);
    ends[row] = is_open ? kUnknown : clock.elapsed_ns(end);
    harmless = harmless == kUnknown ? starts[row] : harmless;
  }
  for (const size_t row : invalid_rows) {
    starts[row] = ends[row] = harmless == kUnknown ? 0 : harmless;
    channels.is_invalid[row] = 1;
  }
}

// One offset for all of an operation's channels keeps its durations the GPU's own.
void set_offsets(const ClockFit& clock, size_t first_op, size_t first_channel, Columns& out) {
  const int64_t* starts = out.channels.start.data() + first_channel;
  ClockPiece piece = clock.piece_at(0);
  for (size_t row = first_op, n_rows = out.ops.number.size(); row < n_rows; ++row) {
    const int32_t n_channels = out.ops.n_channels[row];
    int64_t latest = n_channels > 0 ? *starts : 0;
    for (const int64_t* const after = starts + n_channels; starts < after; ++starts) {
      latest = std::max(latest, *starts);
    }
    if (!piece.covers(latest)) {
      piece = clock.piece_at(latest);
    }
    out.ops.offset_ns[row] = piece.offset_at(latest);
    out.ops.slack_ns[row] = piece.slack_ns(latest);
  }
}

void append_member(DecodedContext& context, const std::optional<ClockFit>& fit, Columns& out) {
  format::EventDecoder& decoder = context.decoder;
  const size_t first_op = out.ops.number.size();
  const size_t first_channel = out.channels.start.size();
  sort_and_cancel(decoder);
  append_channels(decoder.records, append_ops(decoder, out.ops), out);

  const auto mask = static_cast<uint64_t>(std::max<int64_t>(find_number(context.identity, Key::kMask, 0), 0));
  const bool has_kernel_channels = (mask & kKernelChannelEvents) != 0;
  const bool reports_channels = decoder.totals.first_channels > 0;
  const bool uses_gpu_clock =
      (has_kernel_channels || reports_channels) && find_number(context.identity, Key::kAbi, 0) >= kFirstAbiWithGpuTimer;
  // With no anchor the durations still hold, but there is no telling when they were.
  ClockFit clock = uses_gpu_clock ? fit.value_or(ClockFit()) : ClockFit();
  if (uses_gpu_clock && !fit && first_channel < out.channels.start.size()) {
    clock.gpu_zero = out.channels.start[first_channel];
  }
  const int64_t limit = uses_gpu_clock ? kFarthestTicks / static_cast<int64_t>(clock.tick_ns) : kMaxSaneValue;
  convert_ticks(clock, limit, first_channel, out.channels);
  set_offsets(clock, first_op, first_channel, out);

  MemberColumns& members = out.members;
  const bool is_placed = fit || !uses_gpu_clock;
  const int64_t closed_ns = find_number(context.identity, Key::kClosedNs);
  members.n_ops.push_back(static_cast<int64_t>(out.ops.number.size() - first_op));
  members.closed_ns.push_back(sane(closed_ns) == closed_ns ? closed_ns : kUnknown);
  members.doubtful_op.push_back(decoder.totals.doubtful_op);
  members.skipped_op.push_back(decoder.totals.skipped_op);
  members.released_op.push_back(decoder.totals.released_op);
  members.is_partly_read.push_back(context.is_partly_read ? 1 : 0);
  members.has_kernel_channels.push_back(has_kernel_channels ? 1 : 0);
  members.reports_channels.push_back(reports_channels ? 1 : 0);
  members.uses_gpu_clock.push_back(uses_gpu_clock ? 1 : 0);
  members.is_placed.push_back(is_placed ? 1 : 0);
  members.is_steady.push_back(is_placed && clock.is_steady ? 1 : 0);
}

void release_channels(format::EventDecoder& decoder, size_t n_ops, bool is_final) {
  Records& records = decoder.records;
  OpFinder finder(records.ops);
  // The channels of a run of operations that are released need no search.
  const bool is_gapless =
      n_ops > 0 && minus(records.ops[n_ops - 1].number, records.ops[0].number) == static_cast<int64_t>(n_ops - 1);
  const int64_t first_released = is_gapless ? records.ops[0].number : INT64_MAX;
  const int64_t last_released = is_gapless ? records.ops[n_ops - 1].number : INT64_MIN;
  remove_by_index(records.channels, [&](size_t row) {
    const int64_t number = records.channels[row].op;
    if (first_released <= number && number <= last_released) {
      return true;
    }
    if (const size_t op = finder.find(number); op < records.ops.size()) {
      return op < n_ops;
    }
    // Its operation may yet come, unless a later one has been released.
    const bool is_orphan = is_final || number <= decoder.totals.released_op;
    decoder.totals.orphan_channels += is_orphan && decoder.totals.first_channels > 0 ? 1 : 0;
    return is_orphan;
  });
  decoder.index_open_channels();
}

// `needed_ns` is the host time of the earliest operation that is still held.
void release_anchors(std::vector<format::Anchor>& anchors, int64_t needed_ns) {
  if (anchors.size() > kMinAnchorsKept) {
    const int64_t oldest_ns = std::min(sane(anchors.back().host_ns), needed_ns) - kAnchorHistoryNs;
    const auto first_kept = std::find_if(anchors.begin(), anchors.end() - kMinAnchorsKept,
                                         [&](const format::Anchor& anchor) { return anchor.host_ns >= oldest_ns; });
    anchors.erase(anchors.begin(), first_kept);
  }
}

void release_rows(format::EventDecoder& decoder, size_t n_rows, bool is_final) {
  Records& records = decoder.records;
  if (n_rows == 0 && !is_final) {
    return;
  }
  size_t row = 0;
  size_t n_ops = 0;
  std::vector<bool> is_call_released(records.calls.size());
  for_each_row(records, [&](const OpRecord* op, const CallRecord* call) {
    if (row++ >= n_rows) {
      return;
    }
    if (call != nullptr) {
      is_call_released[static_cast<size_t>(call - records.calls.data())] = true;
    }
    if (op != nullptr) {
      ++n_ops;
      decoder.totals.released_op = std::clamp<int64_t>(op->number, 0, kMaxSaneValue);
      decoder.totals.recovered_calls += op->link == CallLink::kNumber && call == nullptr ? 1 : 0;
    }
  });
  release_channels(decoder, n_ops, is_final);
  remove_by_index(records.calls, [&](size_t call) { return is_call_released[call]; });
  records.ops = std::vector<OpRecord>(records.ops.begin() + static_cast<ptrdiff_t>(n_ops), records.ops.end());
  release_anchors(records.anchors, records.ops.empty() ? kMaxSaneValue : sane(records.ops.front().host_ns));
}

}  // namespace

void WorkerRecords::set_members(const std::vector<uint32_t>& contexts) {
  members_.clear();
  for (const uint32_t number : contexts) {
    members_.push_back(&decoder_->context(number));
  }
}

void WorkerRecords::count_rows(size_t& n_ops, size_t& n_channels) const {
  for (const DecodedContext* context : members_) {
    n_ops += context->decoder.records.ops.size() + context->decoder.records.calls.size();
    n_channels += context->decoder.records.channels.size();
  }
}

void WorkerRecords::append_to(Columns& columns) {
  std::vector<format::Anchor> anchors;
  for (const DecodedContext* context : members_) {
    const std::vector<format::Anchor>& own = context->decoder.records.anchors;
    anchors.insert(anchors.end(), own.begin(), own.end());
  }
  clock_ = fit_clock(std::move(anchors));
  const format::DecodedStream& stream = decoder_->stream();
  for (DecodedContext* context : members_) {
    append_member(*context, clock_, columns);
    columns.members.last_write_ns.push_back(sane(stream.last_write_ns));
    columns.members.has_exited.push_back(find_number(stream.heartbeat, Key::kExited, 0) > 0 ? 1 : 0);
  }
}

void WorkerRecords::release(size_t member, size_t n_rows, bool is_final) {
  release_rows(members_.at(member)->decoder, n_rows, is_final);
}

void keep_latest(format::DecodedStream& stream, size_t n_kept) {
  for (auto& [number, context] : stream.contexts) {
    format::EventDecoder& decoder = context.decoder;
    sort_and_cancel(decoder);
    const Records& records = decoder.records;
    int64_t last_started = 0;
    int64_t first_open = INT64_MAX;
    for (const ChannelRecord& channel : records.channels) {
      last_started = std::max(last_started, channel.op);
      first_open = std::min(first_open, channel.end == kUnknown ? channel.op : INT64_MAX);
    }
    size_t first = find_by_number(records.ops, std::min(last_started, first_open));
    if (first < records.ops.size()) {
      first -= std::min(first, static_cast<size_t>(std::max(records.ops[first].position, 0)));  // Its kernel's first.
    } else if (!records.channels.empty()) {
      continue;
    }
    release_rows(decoder, first - std::min(first, n_kept), false);
  }
}

}  // namespace ncclprof::reader
