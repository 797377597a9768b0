// The fixed-size records that callbacks pass to the writer. Host times are in the ticks of plugin/clock.h.
#pragma once

#include <cstdint>

#include "plugin/handle.h"
#include "plugin/labels.h"
#include "plugin/names.h"

namespace ncclprof::plugin {

// The properties that many operations share. The trace stores each distinct shape once in each of its segments (the
// pieces that can be read alone), and operations refer to it.
struct Shape {
  Name func;
  Name dtype;
  Name algo;
  Name proto;
  Name variant;
  uint8_t n_channels;
  uint8_t n_warps;
  uint8_t flags;  // Bits of format::ShapeFlag.
};

// A record of work being issued: an API call (Kind::kCall) or an enqueued operation (Kind::kOp).
struct IssueRecord {
  Handle handle;
  Handle parent;
  // An operation that has an API call leaves this 0, and takes its time from the call.
  uint64_t ticks;
  uint64_t count;
  // An operation's sequence number, or a call's CUDA stream.
  uint64_t seq_or_stream;
  uint64_t user_tag;
  int32_t peer;
  // An operation's position within its kernel, or a call's number among the calls of its function.
  uint32_t position;
  Shape shape;
  Label label;
};

// A channel's start or end. For Kind::kAnchor, it is the host's time when the previous record was seen.
struct ChannelRecord {
  Handle handle;
  uint64_t time;
};

// The start, a change of state or the stop of an optional event. The meaning of some fields depends on its kind.
struct DetailRecord {
  static constexpr uint8_t kStart = 254;
  static constexpr uint8_t kStop = 255;

  Handle handle;
  Handle parent;
  uint64_t time;
  uint64_t value;   // A size in bytes, a CUDA stream, or a count of appended proxy operations.
  int32_t peer;     // A transfer's peer, or a request's queue pair or socket.
  int32_t steps;    // A transfer's number of steps, or a request's opcode.
  int32_t origin;   // The pid of another process that owns the transfer, or a request's network device.
  uint8_t state;    // kStart, kStop, or the abi::State that NCCL reported.
  uint8_t subtype;  // 1 if a transfer sends; a request's kind of network; or a phase's number.
  uint8_t channel;
  Name name;  // A phase's name.
};

static_assert(sizeof(IssueRecord) == 72 && sizeof(ChannelRecord) == 16 && sizeof(DetailRecord) == 48);

}  // namespace ncclprof::plugin
