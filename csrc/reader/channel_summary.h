// Reduces the channels of each operation to its first and last times.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reader/buffer.h"

namespace ncclprof::reader {

// Has a row for each operation, which sums up its channels.
struct ChannelSummary {
  Buffer<int64_t> first_start;  // The "first" columns are INT64_MAX if there is none, and the "last" kUnknown.
  Buffer<int64_t> last_start;
  Buffer<int64_t> first_end;
  Buffer<int64_t> last_end;
  Buffer<int32_t> n_timed;  // Trusted channels that have ended.
  Buffer<uint8_t> has_open;
  Buffer<uint8_t> lowest_channel;
};

struct ChannelView {
  const int64_t* start;
  const int64_t* end;
  const uint8_t* channel;
  const bool* is_trusted;  // The others add nothing to the times. If this is null, all are trusted.
};

ChannelSummary summarise_channels(const int32_t* n_channels, size_t n_ops, const ChannelView& channels);

}  // namespace ncclprof::reader
