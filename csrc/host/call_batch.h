// A recorded series of profiler calls that can be played into a plugin many times, as fast as the plugin takes
// them.
//
// The plugin returns new handles on each play. The recorded calls therefore name events by slot number, and a play
// stores each event's current handle in its slot.
#pragma once

#include <cstdint>
#include <vector>

#include "abi/caller.h"
#include "host/plugin.h"

namespace ncclprof::host {

class CallBatch {
 public:
  // An event's `parent` or `group` is a slot number if it is below this value, and slot 0 stands for null. Any other
  // value is passed to the plugin unchanged.
  static constexpr uintptr_t kFirstLiteral = uintptr_t{1} << 32U;

  // Sets the handle of an event that started before this batch, so that the batch can use it as a parent.
  void set_handle(uint32_t slot, void* handle);
  // Each of these appends one call. `line` is the call's line number in the tape, the file that it was read from.
  void add_start(int64_t line, uint32_t slot, void* context, const abi::Event& event);
  void add_state(int64_t line, uint32_t slot, const abi::StateChange& change);
  void add_stop(int64_t line, uint32_t slot);

  // Makes all the calls, with the offsets added to sequence numbers and GPU times. Before each call it stores the
  // call's line in `*line`, which shows where a plugin crashed or hung.
  void play(const Plugin& plugin, uint64_t seq_offset, uint64_t timer_offset, volatile int64_t* line);

 private:
  enum class Kind : uint8_t { kStart, kState, kStop };
  struct Entry {
    Kind kind;
    uint32_t slot;
    int64_t line;
    void* context;
    abi::Event event;
    abi::StateChange change;
  };

  // Grows the tables that are indexed by slot, unless `slot` is a literal value.
  void make_room(uintptr_t slot);
  // Returns the current handle in the slot that `parent` names, or `parent` itself if it is a literal value.
  void* resolve(void* parent) const;

  std::vector<Entry> entries_;
  std::vector<void*> handles_;
  // By slot: 1 if NCCL would not have raised the event, because its parent was null.
  std::vector<uint8_t> is_silent_;
};

}  // namespace ncclprof::host
