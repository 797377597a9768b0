// Host time. Callbacks read cheap ticks, and the writer turns them into nanoseconds.
#pragma once

#include <cstdint>

#include "plugin/likely.h"

namespace ncclprof::plugin::clock {

// Both are set before the first context exists, and not again.
inline bool use_cycle_counter = false;
inline const int64_t* supplied_ns = nullptr;

// CLOCK_MONOTONIC_RAW, which NTP does not steer, or the stand-in's clock.
int64_t now_ns();
int64_t unix_ns();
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

class Converter {
 public:
  Converter();
  // Ties the ticks to the clock afresh. Conversion is best for ticks read shortly before.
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
