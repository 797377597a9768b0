#include "reader/columns.h"

#include <algorithm>
#include <utility>

#include "format/fields.h"
#include "reader/vectorized.h"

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

// Appends the member's operations, without their channels. Returns the row of each operation record.
Buffer<size_t> append_ops(const format::EventDecoder& decoder, OpColumns& out) {
  Buffer<size_t> row_of_op(decoder.records.ops.size());
  size_t row = out.number.size();
  out.resize(row + decoder.records.ops.size() + decoder.records.calls.size());
  int64_t number = decoder.totals.released_op;
  int64_t kernel = decoder.totals.released_op;
  for_each_row(decoder.records, [&](const OpRecord* op, const CallRecord* call) {
    if (op != nullptr) {
      number = std::clamp<int64_t>(op->number, 0, kMaxSaneValue);
      kernel = std::max(kernel, number - std::max(op->position, 0));
      row_of_op[static_cast<size_t>(op - decoder.records.ops.data())] = row;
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
void append_channels(const Records& records, const ChannelRuns& runs, const Buffer<size_t>& row_of_op, Columns& out) {
  const size_t n_ops = records.ops.size();
  std::vector<size_t> next(n_ops + 1);
  for (const ChannelRun& run : runs) {
    next[run.op] += run.end - run.first;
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
  const ChannelRecord* const all = records.channels.data();
  for (const auto [op, first, after] : runs) {
    if (op < n_ops) {
      size_t row = next[op];
      next[op] += after - first;
      for (const ChannelRecord* record = all + first; record < all + after; ++record, ++row) {
        start[row] = record->start;
        end[row] = record->end;
        channel[row] = record->channel;
      }
    }
  }
}

// Tells whether a channel ends before it starts, or has a time beyond `limit`.
bool is_impossible(int64_t start, int64_t end, int64_t limit) {
  // With no branch, a loop over this can be vectorized.
  // NOLINTNEXTLINE(readability-implicit-bool-conversion,bugprone-signed-bitwise,hicpp-signed-bitwise)
  return (start <= -limit) | (end < start) | (end >= limit);
}

// Moves times to another zero, unless some pair of a start and an end is impossible. Returns whether it did.
NCCL_PROF_VECTORIZED bool shift_if_all_possible(int64_t* starts, int64_t* ends, size_t n_rows, int64_t zero,
                                                int64_t limit) {
  int64_t n_impossible = 0;
  for (size_t row = 0; row < n_rows; ++row) {
    const int64_t start = minus(starts[row], zero);
    n_impossible += is_impossible(start, ends[row] == kUnknown ? start : minus(ends[row], zero), limit) ? 1 : 0;
  }
  for (size_t row = 0; n_impossible == 0 && row < n_rows; ++row) {
    starts[row] = minus(starts[row], zero);
    ends[row] = minus(ends[row], ends[row] == kUnknown ? 0 : zero);
  }
  return n_impossible == 0;
}

// Converts the channels from `first` on to nanoseconds. An impossible pair is marked, and gets a harmless time.
void convert_ticks(const ClockFit& clock, int64_t limit, size_t first, ChannelColumns& channels) {
  int64_t harmless = kUnknown;
  std::vector<size_t> invalid_rows;
  int64_t* const starts = channels.start.data();
  int64_t* const ends = channels.end.data();
  const int64_t zero = clock.gpu_zero;
  const size_t n_rows = channels.start.size();
  if (clock.tick_ns == 1 && shift_if_all_possible(starts + first, ends + first, n_rows - first, zero, limit)) {
    return;
  }
  for (size_t row = first; row < n_rows; ++row) {
    const int64_t start = minus(starts[row], zero);
    const int64_t end = minus(ends[row], zero);
    const bool is_open = ends[row] == kUnknown;
    if (is_impossible(start, is_open ? start : end, limit)) {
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

// Sets each operation's offset from GPU time to host time. All its channels share one offset, so that durations stay
// exactly as the GPU measured them.
void set_offsets(const ClockFit& clock, size_t first_op, Columns& out) {
  ClockPiece piece = clock.piece_at(0);
  for (size_t row = first_op, n_rows = out.ops.number.size(); row < n_rows; ++row) {
    const int64_t latest = out.ops.n_channels[row] > 0 ? out.summary.last_start[row] : 0;
    if (!piece.covers(latest)) {
      piece = clock.piece_at(latest);
    }
    out.ops.offset_ns[row] = piece.offset_at(latest);
    out.ops.slack_ns[row] = piece.slack_ns(latest);
  }
}

}  // namespace

void append_member(const DecodedContext& context, const ChannelRuns& runs, const std::optional<ClockFit>& fit,
                   Columns& out) {
  const format::EventDecoder& decoder = context.decoder;
  const size_t first_op = out.ops.number.size();
  const size_t first_channel = out.channels.start.size();
  append_channels(decoder.records, runs, append_ops(decoder, out.ops), out);

  const auto mask = static_cast<uint64_t>(std::max<int64_t>(find_number(context.identity, Key::kMask, 0), 0));
  const bool has_kernel_channels = (mask & kKernelChannelEvents) != 0;
  const bool reports_channels = decoder.totals.first_channels > 0;
  const bool uses_gpu_clock =
      (has_kernel_channels || reports_channels) && find_number(context.identity, Key::kAbi, 0) >= kFirstAbiWithGpuTimer;
  // With no fit of the GPU's clock, the durations are still right, but the starts cannot be put in host time.
  ClockFit clock = uses_gpu_clock ? fit.value_or(ClockFit()) : ClockFit();
  if (uses_gpu_clock && !fit && first_channel < out.channels.start.size()) {
    clock.gpu_zero = out.channels.start[first_channel];
  }
  const int64_t limit = uses_gpu_clock ? kFarthestTicks / static_cast<int64_t>(clock.tick_ns) : kMaxSaneValue;
  convert_ticks(clock, limit, first_channel, out.channels);
  const ChannelColumns& channels = out.channels;
  const ChannelView own{channels.start.data() + first_channel, channels.end.data() + first_channel,
                        channels.channel.data() + first_channel, nullptr};
  append_summaries(out.ops.n_channels.data() + first_op, out.ops.number.size() - first_op, own, out.summary);
  set_offsets(clock, first_op, out);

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

}  // namespace ncclprof::reader
