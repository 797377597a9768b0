// The host's clock. Callbacks read cheap ticks, and the writer converts them to nanoseconds.
//
// A tick is one count of the CPU's cycle counter if that counter is steady, and one nanosecond otherwise.
#pragma once

#include <cstdint>

#include "plugin/likely.h"

namespace ncclprof::plugin::clock {

// Both are set before the first context exists, and never change. `supplied_ns` is null unless the clock is supplied by
// a stand-in: a program that calls the plugin in place of NCCL, such as the simulator.
inline bool use_cycle_counter = false;
inline const int64_t* supplied_ns = nullptr;

// Reads CLOCK_MONOTONIC_RAW, which NTP does not adjust, or else the stand-in's clock.
int64_t now_ns();
int64_t unix_ns();
// Decides whether `ticks` may use the cycle counter.
void choose_source();

[[gnu::always_inline]] inline uint64_t cycles() {
#ifdef __x86_64__
  return __builtin_ia32_rdtsc();
#else
  uint64_t value = 0;
  asm volatile("mrs %0, cntvct_el0" : "=r"(value));
  return value;
#endif
}

[[gnu::always_inline]] inline uint64_t ticks() {
  return likely(use_cycle_counter) ? cycles() : static_cast<uint64_t>(now_ns());
}

// Converts ticks to nanoseconds, at the rate measured between its first and its latest calibration.
class Converter {
 public:
  Converter();
  // Measures the ticks against the clock again. Conversion is most accurate for ticks that were read shortly
  // before.
  void calibrate();
  [[nodiscard]] int64_t to_ns(uint64_t ticks) const;

 private:
  struct Reading {
    uint64_t ticks;
    int64_t ns;
  };
  static Reading read();

  Reading first_;
  Reading latest_;
  double ns_per_tick_ = 1;
};

}  // namespace ncclprof::plugin::clock
