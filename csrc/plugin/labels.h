// The labels that a program sets through nccl_prof.h: its step, its region, and whether recording is paused.
//
// They apply to the whole process. All three fit in one 64-bit word, so a callback copies them with one load.
// Region names are stored in a table, and the word holds only a region's number.
//
// A step is one iteration of the program, such as a training step. A region is a named part of the program, and regions
// can nest. Recording is paused "from outside" while the trace's folder has a file named `pause`.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "format/wire.h"

namespace ncclprof::plugin {

// From the highest bit down: the step plus one (47 bits), the region (15), paused by the program (1), and paused
// from outside (1).
class Label {
 public:
  static constexpr uint64_t kPausedOutside = 1;
  static constexpr uint64_t kPausedInside = 2;
  static constexpr unsigned kRegionShift = 2;
  static constexpr unsigned kStepShift = 17;
  static constexpr uint64_t kRegionMask = (uint64_t{1} << kStepShift) - (uint64_t{1} << kRegionShift);

  Label() = default;
  explicit Label(uint64_t bits) : bits_(bits) {}

  [[nodiscard]] bool is_paused() const { return (bits_ & (kPausedOutside | kPausedInside)) != 0; }
  [[nodiscard]] uint32_t region() const { return static_cast<uint32_t>((bits_ & kRegionMask) >> kRegionShift); }
  [[nodiscard]] int64_t step() const {
    return bits_ >> kStepShift == 0 ? format::kUnknown : static_cast<int64_t>(bits_ >> kStepShift) - 1;
  }

 private:
  uint64_t bits_;
};

namespace labels {

alignas(64) inline std::atomic<uint64_t> word;

[[gnu::always_inline]] inline Label current() { return Label(word.load(std::memory_order_relaxed)); }

// Returns a region's full name, such as "backward/attention". Region 0 has the empty name.
std::string path_of(uint32_t region);
// Sets or clears one of the two pause bits. `by` is Label::kPausedOutside or Label::kPausedInside.
void set_paused(uint64_t by, bool paused);
// Resets the lock, which may be held by a thread that does not exist in the child.
void after_fork_in_child();

}  // namespace labels
}  // namespace ncclprof::plugin
