#include "reader/channel_summary.h"

#include <algorithm>

#include "format/wire.h"

namespace ncclprof::reader {

using format::kUnknown;

ChannelSummary summarise_channels(const int32_t* n_channels, size_t n_ops, const ChannelView& channels) {
  ChannelSummary out{Buffer<int64_t>(n_ops), Buffer<int64_t>(n_ops), Buffer<int64_t>(n_ops), Buffer<int64_t>(n_ops),
                     Buffer<int32_t>(n_ops), Buffer<uint8_t>(n_ops), Buffer<uint8_t>(n_ops)};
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
    out.first_start[op] = first_start;
    out.last_start[op] = last_start;
    out.first_end[op] = first_end;
    out.last_end[op] = last_end;
    out.n_timed[op] = n_timed;
    out.has_open[op] = has_open ? 1 : 0;
    out.lowest_channel[op] = lowest_channel;
  }
  return out;
}

}  // namespace ncclprof::reader
