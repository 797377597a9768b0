#include "reader/channel_summary.h"

#include <algorithm>

#include "format/wire.h"

namespace ncclprof::reader {

using format::kUnknown;  // This is INT64_MIN, so `std::max` prefers any known time to it.

void append_summaries(const int32_t* n_channels, size_t n_ops, ChannelView channels, ChannelSummary& out) {
  const size_t n_earlier = out.first_start.size();
  out.for_each_column([&](auto& column) { column.resize(n_earlier + n_ops); });
  size_t row = 0;
  for (size_t op = 0; op < n_ops; ++op) {
    int64_t first_start = INT64_MAX;
    int64_t last_start = kUnknown;
    int64_t first_end = INT64_MAX;
    int64_t last_end = kUnknown;
    int32_t n_timed = 0;
    bool has_open = false;
    uint8_t lowest_channel = UINT8_MAX;
    for (const size_t after = row + static_cast<size_t>(n_channels[op]); row < after; ++row) {
      const int64_t end = channels.end[row];
      has_open = has_open || end == kUnknown;
      lowest_channel = std::min(lowest_channel, channels.channel[row]);
      if (channels.is_trusted == nullptr || channels.is_trusted[row]) {
        first_start = std::min(first_start, channels.start[row]);
        last_start = std::max(last_start, channels.start[row]);
        first_end = end == kUnknown ? first_end : std::min(first_end, end);
        last_end = std::max(last_end, end);
        n_timed += end == kUnknown ? 0 : 1;
      }
    }
    out.first_start[n_earlier + op] = first_start;
    out.last_start[n_earlier + op] = last_start;
    out.first_end[n_earlier + op] = first_end;
    out.last_end[n_earlier + op] = last_end;
    out.n_timed[n_earlier + op] = n_timed;
    out.has_open[n_earlier + op] = has_open ? 1 : 0;
    out.lowest_channel[n_earlier + op] = lowest_channel;
  }
}

bool ran_in_order(const KernelTimes& times, size_t first, size_t end) {
  int64_t earliest_start = INT64_MIN;  // The next kernel may not start before this.
  for (size_t row = first; row < end;) {
    int64_t first_start = INT64_MAX;
    int64_t last_start = kUnknown;
    int64_t first_end = INT64_MAX;
    int64_t last_end = kUnknown;
    for (const int64_t kernel = times.kernel[row]; row < end && times.kernel[row] == kernel; ++row) {
      first_start = std::min(first_start, times.first_start[row]);
      last_start = std::max(last_start, times.last_start[row]);
      first_end = std::min(first_end, times.first_end[row]);
      last_end = std::max(last_end, times.last_end[row]);
    }
    if (first_start < earliest_start || first_end < last_start) {
      return false;
    }
    earliest_start = last_start == kUnknown ? earliest_start : std::max(last_end, format::plus(last_start, 1));
  }
  return true;
}

}  // namespace ncclprof::reader
