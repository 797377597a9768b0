#include "reader/release.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace ncclprof::reader {
namespace {

using format::CallLink;
using format::CallRecord;
using format::ChannelRecord;
using format::kMaxSaneValue;
using format::kUnknown;
using format::OpRecord;
using format::Records;

// The clock is fitted to the anchors of this much time before the latest, and to at least this many of them.
constexpr int64_t kAnchorHistoryNs = 30'000'000'000;
constexpr size_t kMinAnchorsKept = 64;

// Forgets the channels of the first `n_ops` operations, and the orphans, whose operation will never come.
void release_channels(format::EventDecoder& decoder, const ChannelRuns& runs, size_t n_ops, bool is_final) {
  std::vector<ChannelRecord>& channels = decoder.records.channels;
  if ((runs.empty() ? 0 : runs.back().end) != channels.size()) {
    throw std::invalid_argument("records were decoded after they were collected");
  }
  std::vector<ChannelRecord> kept;
  for (const auto [op, first, end] : runs) {
    // A missing operation may yet come, unless a later one has been released.
    const bool is_missing = op == decoder.records.ops.size();
    if (is_missing && (is_final || channels[first].op <= decoder.totals.released_op)) {
      decoder.totals.orphan_channels += decoder.totals.first_channels > 0 ? end - first : 0;
    } else if (op >= n_ops) {
      kept.insert(kept.end(), channels.begin() + first, channels.begin() + end);
    }
  }
  channels = std::move(kept);
  decoder.index_open_channels();
}

// Forgets the anchors (see reader/clock_fit.h) that the clock's fit no longer needs. `needed_ns` is the host time of
// the earliest operation that is still held.
void release_anchors(std::vector<format::Anchor>& anchors, int64_t needed_ns) {
  if (anchors.size() > kMinAnchorsKept) {
    const int64_t oldest_ns = std::min(sane(anchors.back().host_ns), needed_ns) - kAnchorHistoryNs;
    const auto first_kept = std::find_if(anchors.begin(), anchors.end() - kMinAnchorsKept,
                                         [&](const format::Anchor& anchor) { return anchor.host_ns >= oldest_ns; });
    anchors.erase(anchors.begin(), first_kept);
  }
}

}  // namespace

void release_rows(format::EventDecoder& decoder, const ChannelRuns& runs, size_t n_rows, bool is_final) {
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
  release_channels(decoder, runs, n_ops, is_final);
  remove_by_index(records.calls, [&](size_t call) { return is_call_released[call]; });
  records.ops = std::vector<OpRecord>(records.ops.begin() + static_cast<ptrdiff_t>(n_ops), records.ops.end());
  release_anchors(records.anchors, records.ops.empty() ? kMaxSaneValue : sane(records.ops.front().host_ns));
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
    release_rows(decoder, channel_runs(records), first - std::min(first, n_kept), false);
  }
}

}  // namespace ncclprof::reader
