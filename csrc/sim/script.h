// A Script lists, in order of time, what one rank's device and network do during one stage of a kernel.
//
// The Scheduler gives only the start and the end of each task. A script fills in the details between them: each
// channel's start and end, and the steps of each network transfer.
//
// sim/program.h explains tasks and stages, host/rings.h explains works, and host/proxy_events.h explains the steps and
// marks of a transfer.
#pragma once

#include <cstdint>
#include <vector>

#include "host/proxy_events.h"
#include "host/rings.h"
#include "sim/timeline.h"

namespace ncclprof::sim {

// One thing that happens at one time.
struct ScriptEntry {
  enum Kind : uint8_t {
    kEnqueue,    // NCCL enqueues the kernel.
    kAppend,     // The proxy thread takes the stage on.
    kStarted,    // Some channels start.
    kCompleted,  // A channel ends.
    kMark,       // A step of a transfer reaches a mark.
  };

  int64_t time_ns;
  uint64_t subject;  // A set of channels. For kMark, a transfer's index. For kAppend, 1 if the proxy polls channels.
  // Keeps entries with equal times in the order in which they were added.
  uint32_t order;
  Kind kind;
  uint8_t step;
  host::Transfer::Mark mark;
};

class Script {
 public:
  struct Stage {
    const Timeline* timeline;
    void* const* handles;  // The plugin's handles, indexed by task.
    // The stage's tasks are those from `first` up to, but not including, `end`.
    int32_t first;
    int32_t end;
    int64_t append_ns;  // When the proxy thread takes the stage on.
  };

  void clear();
  // Adds an entry, unless its time is kNever.
  void add(int64_t time_ns, ScriptEntry::Kind kind, uint64_t subject = 0, int step = 0, host::Transfer::Mark mark = {});
  void add_works(const Stage& stage, bool self_has_channels);
  // Adds one transfer for each task, channel and direction in which this rank's data crosses the network.
  void add_transfers(const Stage& stage, const MemberSpec& spec, int pid);
  void sort();

  // Returns the next entry, or null after the last.
  [[nodiscard]] const ScriptEntry* next() const { return cursor_ < entries_.size() ? &entries_[cursor_] : nullptr; }
  void advance() { ++cursor_; }
  std::vector<host::Transfer>& transfers() { return transfers_; }

 private:
  void add_transfer(const Stage& stage, int32_t task, int32_t world_rank, abi::Event event);

  std::vector<ScriptEntry> entries_;
  size_t cursor_ = 0;
  std::vector<host::Transfer> transfers_;
};

// Returns the channels on which the device counts a task as work.
host::Channels counted_channels(const Program& program, int32_t task, bool self_has_channels);
// Returns the channels on which a task may be part of the previous task's work.
host::Channels shared_channels(const Program& program, int32_t task, bool self_has_channels);

}  // namespace ncclprof::sim
