// Tracks how far a communicator's work has got: the last operation issued, the last finished and the oldest
// unfinished.
//
// The writer adds these to the communicator's counters. A hang can then be diagnosed even if the filters or the
// disk cap have removed the operations themselves from the trace.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "format/fields.h"
#include "plugin/records.h"

namespace ncclprof::plugin {

struct TrackedOp {
  int64_t number;  // It is 0 for a call that is not yet enqueued.
  int64_t seq;
  int64_t count;
  int64_t host_ns;
  int32_t peer;
  uint32_t position;  // Its position within its kernel.
  Shape shape;
  // How many of its channels have started, and how many have ended.
  uint16_t started;
  uint16_t ended;
};

// Adds a shape's function, data type, algorithm and so on to the fields of a record.
void describe(const Shape& shape, format::Fields& fields);

class ProgressTracker {
 public:
  // Notes a new operation. It is followed to its end only if NCCL will report its channels.
  void issued(const TrackedOp& op, bool has_channels);
  void channel_started(int64_t number);
  void channel_ended(int64_t number);
  // Adds the last issued, the last finished and the oldest unfinished operation to the counters.
  void describe(format::Fields& counters) const;
  // Returns whether anything has happened since the last call.
  bool take_changed() { return std::exchange(changed_, false); }

 private:
  // Notes that there is progress, and returns the operation with this number, or null if it is not tracked.
  TrackedOp* find_reported_op(int64_t number);
  void forget_oldest();

  std::optional<TrackedOp> last_issued_;
  std::optional<TrackedOp> last_forgotten_finished_;
  std::deque<TrackedOp> recent_;  // Sorted by number.
  bool changed_ = false;
};

}  // namespace ncclprof::plugin
