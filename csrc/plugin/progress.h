// Where a communicator stands, whatever the filters and the disk cap leave of its operations.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "format/fields.h"
#include "plugin/records.h"

namespace ncclprof::plugin {

struct Tracked {
  int64_t number;  // 0 for a call that is not yet enqueued.
  int64_t seq;
  int64_t count;
  int64_t host_ns;
  int32_t peer;
  uint32_t position;
  Shape shape;
  uint16_t started;
  uint16_t ended;
};

void describe(const Shape& shape, format::Fields& fields);

class Progress {
 public:
  void issued(const Tracked& op, bool has_channels);
  void channel_started(int64_t number);
  void channel_ended(int64_t number);
  void describe(format::Fields& counters) const;
  // Whether anything has happened since the last time this was asked.
  bool take_moved() { return std::exchange(moved_, false); }

 private:
  // The operation that a channel reports on, if it is tracked.
  Tracked* advance(int64_t number);
  void forget_oldest();

  std::optional<Tracked> last_issued_;
  std::optional<Tracked> last_forgotten_finished_;
  std::deque<Tracked> recent_;  // By number.
  bool moved_ = false;
};

}  // namespace ncclprof::plugin
