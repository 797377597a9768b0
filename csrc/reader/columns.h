// Turns the records that a decoder holds for one member into columns. A member is one rank of one communicator.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "format/stream_decoder.h"
#include "reader/buffer.h"
#include "reader/channel_summary.h"
#include "reader/clock_fit.h"
#include "reader/rows.h"

namespace ncclprof::reader {

// Has a row for each call that was carried out, by member and then in the order of enqueueing. A call that NCCL
// has not enqueued has the `number` and `kernel` of the operation before it.
struct OpColumns {
  Buffer<int64_t> number;
  Buffer<int64_t> kernel;  // The number of the first operation in its kernel.
  Buffer<int64_t> seq;
  Buffer<int64_t> count;
  Buffer<int64_t> step;
  Buffer<int64_t> user_tag;
  Buffer<int64_t> host_ns;    // The time of the API call if `is_call_time`, and else soon after the launch.
  Buffer<int64_t> offset_ns;  // What to add to its channels' times to get host time.
  Buffer<int64_t> slack_ns;   // How much too small that offset may be.
  Buffer<int32_t> shape;
  Buffer<int32_t> call_shape;  // The shape of its call if that has a record of its own, and else -1.
  Buffer<int32_t> peer;
  Buffer<int32_t> n_channels;
  Buffer<uint8_t> is_call_time;
  Buffer<uint8_t> is_enqueued;

  template <class Visit>
  void for_each_column(Visit visit) {
    const auto visit_all = [&](auto&... columns) { (visit(columns), ...); };
    visit_all(number, kernel, seq, count, step, user_tag, host_ns, offset_ns, slack_ns, shape, call_shape, peer,
              n_channels, is_call_time, is_enqueued);
  }
  void resize(size_t n_rows) {
    for_each_column([&](auto& column) { column.resize(n_rows); });
  }
};

// Has a row for each channel, in the order of the operations. Times are nanoseconds on the channels' own clock.
struct ChannelColumns {
  Buffer<int64_t> start;
  Buffer<int64_t> end;  // kUnknown while it is open.
  Buffer<uint8_t> channel;
  Buffer<uint8_t> is_invalid;  // No clock could have given its times.
};

// Has a row for each member. format::RecordTotals describes `doubtful_op` and `skipped_op`.
struct MemberColumns {
  std::vector<int64_t> n_ops;
  std::vector<int64_t> last_write_ns;
  std::vector<int64_t> closed_ns;
  std::vector<int64_t> doubtful_op;
  std::vector<int64_t> skipped_op;
  std::vector<int64_t> released_op;  // The number of the last operation that was released.
  std::vector<uint8_t> has_exited;
  std::vector<uint8_t> is_partly_read;       // The decoder stopped in a block that has more of its records.
  std::vector<uint8_t> has_kernel_channels;  // The plugin asked NCCL for them.
  std::vector<uint8_t> reports_channels;     // NCCL has reported some.
  std::vector<uint8_t> uses_gpu_clock;
  std::vector<uint8_t> is_placed;  // Its times can be converted to host time.
  std::vector<uint8_t> is_steady;  // That conversion is good enough to compare them with its calls.
};

struct Columns {
  OpColumns ops;
  ChannelColumns channels;
  ChannelSummary summary;  // This takes every channel to be trusted.
  MemberColumns members;
};

// Appends all that is held for a member, whose records must be sorted. `fit` is that of its GPU's clock.
void append_member(const format::DecodedContext& context, const ChannelRuns& runs, const std::optional<ClockFit>& fit,
                   Columns& out);

}  // namespace ncclprof::reader
