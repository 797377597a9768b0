// The writer's state for one context: it encodes the context's records for the trace, and counts them.
//
// Only the writer uses it. It holds each API call back until the call's operation arrives, so that the two become
// one record of the trace. Encoded records wait here until the Stream takes them for its next write.
//
// A context is one rank of one communicator, and the writer is the thread that writes the trace. These terms are also
// used here:
// - A segment is a piece of the trace that can be read alone. It is made of blocks, and an `events` block has one
//   section for each log that has new records.
// - An anchor pairs a time of the GPU's with one of the host's, so that a reader can align the two clocks.
// - The counters say how many records were written or left out, and how far the communicator's work has got.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "format/event_encoder.h"
#include "plugin/context.h"
#include "plugin/progress.h"
#include "plugin/records.h"
#include "plugin/tally.h"

namespace ncclprof::plugin {

class CommLog {
 public:
  // Log number 0 has no context. It holds what belongs to the process as a whole.
  CommLog(uint32_t number, Context* context) : number_(number), context_(context) {}

  // The next three functions each take one record from a callback.
  void call(const IssueRecord& record, int64_t call_ns, int thread);
  // `enqueue_ns` is used only if the operation has no API call.
  void op(const IssueRecord& record, int64_t enqueue_ns, int thread);
  // The handle says whether the channel started or ended. `time` is the GPU's timer if `has_gpu_timer`, and otherwise
  // the host's time in nanoseconds.
  void channel(Handle handle, int64_t time);
  // Offers an anchor: `host_ns` is the host's time when the previous channel record was seen.
  void anchor(int64_t host_ns);
  // Encodes a record that is neither an operation nor a channel. format/events.h lists the values of each kind.
  void detail(format::Detail kind, std::initializer_list<int64_t> values, std::string_view text = {});
  void count(Outcome outcome, Unit unit, int64_t amount = 1) { tally_.at(outcome, unit) += amount; }

  // Encodes a batch of the calls whose operations have not arrived. Returns whether any are left.
  bool release_some_calls();
  // Encodes the best anchor of the current window of time, if there is one. The best is the one that the host saw
  // soonest after the GPU wrote it.
  void release_anchor();
  // Moves the callbacks' counts of dropped records into this log's tally.
  void collect_drops(DropCounts& dropped, Outcome outcome);

  [[nodiscard]] size_t pending_bytes() const { return encoder_.pending_bytes(); }
  // Appends the records that are encoded so far to the payload of an `events` block.
  void take_section(std::string& payload);
  // Counts the records of the last section as written, or as lost.
  void count_write_result(bool written);
  // Forgets what was encoded so far, so that the next segment does not depend on this one.
  void end_segment();

  // Each returns the payload of a block. The result is empty if nothing has changed since the last call, unless
  // `always` is set. The identity describes the context: its communicator, its rank, its GPU, and when it started and
  // closed.
  std::string take_identity(bool always);
  std::string take_counters(bool always);
  // Adds this closed communicator's counts to the process's log. The Stream then stops repeating them.
  void retire_into(CommLog& process_log) {
    process_log.tally_ += tally_;
    retired_ = true;
  }
  [[nodiscard]] bool is_retired() const { return retired_; }

  // Checks whether NCCL has finalized the context.
  void notice_close();
  // Confirms a close that was noticed. Call it once the records that preceded the close have been written.
  void drained() { closed_ns_ = noticed_close_ns_; }
  [[nodiscard]] bool is_closing() const { return noticed_close_ns_ != closed_ns_; }
  // Returns whether the communicator is closed and its final counters have been taken.
  [[nodiscard]] bool is_finished() const { return reported_close_; }
  [[nodiscard]] bool has_new_drops() const { return has_new_drops_; }
  [[nodiscard]] bool is_closed() const { return closed_ns_ != format::kUnknown; }
  // Returns the host time of the latest operation.
  [[nodiscard]] int64_t latest_ns() const { return latest_ns_; }
  [[nodiscard]] uint32_t number() const { return number_; }
  [[nodiscard]] Context* context() const { return context_; }
  // Returns an operation's full number, of which its handle holds only the low 32 bits.
  [[nodiscard]] int64_t op_number(Handle op) const { return unwrap(op.number(), last_op_); }
  [[nodiscard]] bool has_seen(Handle op) const { return op_number(op) <= last_op_; }
  [[nodiscard]] bool has_gpu_timer() const { return context_ != nullptr && abi::has_gpu_timer(context_->abi); }

 private:
  // An API call that waits for its operation. Once it is `taken`, it stays only until it reaches the queue's front.
  struct PendingCall {
    int64_t number;
    int64_t call_ns;
    IssueRecord record;
    bool taken;
  };
  struct Anchor {
    int64_t host_ns;
    int64_t gpu_time;
  };
  // The packed Shape, the CUDA stream, the data type of the API call, and the region that the program has labelled.
  using ShapeKey = std::tuple<uint64_t, uint64_t, Name, uint32_t>;

  uint32_t shape_index(const Shape& shape, uint64_t stream, Name api_dtype, Label label);
  std::optional<PendingCall> take_call(int64_t number);
  void encoded(Unit unit) { ++pending_counts_[static_cast<size_t>(unit)]; }

  uint32_t number_;
  Context* context_;
  int thread_ = -1;  // The id of the first thread that issued work.
  int64_t noticed_close_ns_ = format::kUnknown;
  int64_t closed_ns_ = format::kUnknown;

  format::EventEncoder encoder_;
  std::map<ShapeKey, uint32_t> shapes_;
  int64_t step_ = format::kUnknown;  // The training step of the segment's latest operation.
  std::deque<PendingCall> calls_;
  int64_t last_op_ = 0;
  int64_t last_call_ = 0;
  int64_t last_call_ns_ = 0;
  int64_t latest_ns_ = format::kUnknown;
  ProgressTracker progress_;

  int64_t last_channel_time_ = 0;
  std::optional<Anchor> best_anchor_;
  int64_t anchor_window_end_ns_ = 0;
  int64_t anchor_window_ns_ = 0;
  bool segment_has_anchor_ = false;

  Tally tally_;
  // Records that are encoded, but not yet known to be written.
  std::array<int64_t, kUnits> pending_counts_{};
  // Those of them that cancel a call, which was encoded alone before the filters left its operation out.
  int64_t pending_cancels_ = 0;
  // Operations up to this number may have lost a record.
  int64_t doubtful_op_ = 0;
  // These three hold what `take_identity` and `take_counters` last saw, so that they can tell what has changed.
  std::string reported_identity_;
  int64_t reported_left_out_ = 0;
  bool reported_close_ = false;
  bool has_new_drops_ = false;
  bool retired_ = false;
};

}  // namespace ncclprof::plugin
