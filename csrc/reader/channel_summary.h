// Reduces the channels of each operation to its first and last times.
//
// A channel is trusted unless its times are impossible, or NCCL reported those of another operation and they could not
// be repaired. nccl_prof/reader/timing/screening.py decides that.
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
  Buffer<int32_t> n_timed;   // Trusted channels that have ended.
  Buffer<uint8_t> has_open;  // 1 if any channel, trusted or not, has no end time.
  Buffer<uint8_t> lowest_channel;

  template <class Visit>
  void for_each_column(Visit visit) {
    const auto visit_all = [&](auto&... columns) { (visit(columns), ...); };
    visit_all(first_start, last_start, first_end, last_end, n_timed, has_open, lowest_channel);
  }
};

struct ChannelView {
  const int64_t* start;
  const int64_t* end;
  const uint8_t* channel;
  const bool* is_trusted;  // The others add nothing to the times. If this is null, all are trusted.
};

// Appends a row for each operation. Their channels follow one another in `channels`.
void append_summaries(const int32_t* n_channels, size_t n_ops, ChannelView channels, ChannelSummary& out);

// Points to the times of a ChannelSummary, and to what tells its operations' kernels apart.
struct KernelTimes {
  const int64_t* kernel;  // The operations of one kernel are next to each other, and have the same value here.
  const int64_t* first_start;
  const int64_t* last_start;
  const int64_t* first_end;
  const int64_t* last_end;
};

// Tells whether the rows from `first` up to `end`, which are one rank's on one communicator, look like kernels that
// ran one after another: all of a kernel's channels started after the previous kernel, and before any of its own ended.
// Rows with no channel are left out.
bool ran_in_order(const KernelTimes& times, size_t first, size_t end);

}  // namespace ncclprof::reader
