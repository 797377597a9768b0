// Turns the records that a decoder holds for one worker into columns, and releases those that are finished with.
//
// A worker is one rank of the job, and a member is its place in one communicator. Python looks at the columns of
// many members at once, and decides how many of each one's rows are finished. The rest stay in the decoder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "format/stream_decoder.h"
#include "reader/buffer.h"
#include "reader/clock_fit.h"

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
  MemberColumns members;
};

class WorkerRecords {
 public:
  explicit WorkerRecords(std::shared_ptr<format::StreamDecoder> decoder) : decoder_(std::move(decoder)) {}

  // Says which of the process's contexts are this worker's members. Throws Malformed if a number is out of range.
  void set_members(const std::vector<uint32_t>& contexts);
  [[nodiscard]] size_t n_members() const { return members_.size(); }

  // Adds upper bounds on the rows that `append_to` would add.
  void count_rows(size_t& n_ops, size_t& n_channels) const;
  // Fits the clock again, and appends all that is held.
  void append_to(Columns& columns);
  // Forgets the first rows that `append_to` gave for a member. With `is_final`, no more records will come.
  void release(size_t member, size_t n_rows, bool is_final);

  [[nodiscard]] const std::optional<ClockFit>& clock() const { return clock_; }

 private:
  std::shared_ptr<format::StreamDecoder> decoder_;
  std::vector<format::DecodedContext*> members_;
  std::optional<ClockFit> clock_;
};

// Forgets each context's old operations. It keeps all that may be unfinished, and `n_kept` before those.
void keep_latest(format::DecodedStream& stream, size_t n_kept);

}  // namespace ncclprof::reader
