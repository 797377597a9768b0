// The loop behind time_operations in nccl_prof/reader/timing/channel_times.py, which times operations by their
// channels. docs/reference/tables.md describes the results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reader/buffer.h"

namespace ncclprof::reader {

// Points to a value for each operation. OpColumns and ChannelSummary describe all but the last two.
struct UntimedOps {
  const int64_t* count;
  const int32_t* n_channels;
  const int64_t* offset_ns;
  const int64_t* first_start;
  const int64_t* first_end;
  const int64_t* last_end;
  const int32_t* n_timed;
  const int32_t* shape;
  const bool* is_done;
};

// Points to a value for each shape, which is what many operations have in common.
struct ShapeSizes {
  size_t n_shapes;
  const int64_t* element_bytes;  // This is 0 for an unknown data type.
  const bool* is_per_rank;       // The count is one rank's share, as in an AllGather.
};

// Describes a member, which is one rank of one communicator.
struct MemberTiming {
  int64_t n_ranks;
  int64_t to_timeline_ns;  // What to add to its host's clock.
  bool is_placed;          // Its channels' times can be converted to host time. Otherwise only durations are known.
};

struct OpTimes {
  explicit OpTimes(size_t n_ops)
      : bytes(n_ops),
        start_ns(n_ops),
        duration_ns(n_ops),
        channel_offset_ns(n_ops),
        n_channels_left_out(n_ops),
        end_spread_ns(n_ops) {}

  Buffer<int64_t> bytes;  // These four may be kUnknown.
  Buffer<int64_t> start_ns;
  Buffer<int64_t> duration_ns;
  Buffer<int64_t> channel_offset_ns;
  Buffer<int32_t> n_channels_left_out;
  Buffer<int32_t> end_spread_ns;
};

// Fills in one member's rows, from `first` up to `end`. Throws std::invalid_argument for a shape that is out of range.
void time_operations(UntimedOps ops, ShapeSizes shapes, MemberTiming member, size_t first, size_t end, OpTimes& out);

}  // namespace ncclprof::reader
