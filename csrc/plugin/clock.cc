#include "plugin/clock.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "plugin/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ncclprof::plugin::clock {
namespace {

int64_t read_ns(clockid_t id) {
  timespec time{};
  clock_gettime(id, &time);
  return (time.tv_sec * 1'000'000'000) + time.tv_nsec;
}

bool cycle_counter_is_steady() {
#ifdef __x86_64__
  constexpr unsigned kPowerManagementLeaf = 0x80000007;
  constexpr unsigned kInvariantTsc = 1U << 8U;
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  const bool invariant = __get_cpuid(kPowerManagementLeaf, &a, &b, &c, &d) != 0 && (d & kInvariantTsc) != 0;
  // The kernel removes the counter from this list when it sees that cores disagree.
  const std::string sources = first_line_of("/sys/devices/system/clocksource/clocksource0/available_clocksource");
  return invariant && (sources.empty() || sources.find("tsc") != std::string::npos);
#else
  return true;  // Arm's generic timer is steady by definition.
#endif
}

}  // namespace

int64_t now_ns() { return supplied_ns != nullptr ? *supplied_ns : read_ns(CLOCK_MONOTONIC_RAW); }

int64_t unix_ns() { return read_ns(CLOCK_REALTIME); }

void choose_source() { use_cycle_counter = supplied_ns == nullptr && cycle_counter_is_steady(); }

Converter::Converter() : first_(read()), latest_(first_) {}

// Reads the counter and the clock together. It keeps the quickest of a few tries, since the thread may be
// descheduled during any one.
Converter::Reading Converter::read() {
  Reading best{};
  uint64_t best_width = UINT64_MAX;
  for (int attempt = 0; attempt < 4 && use_cycle_counter; ++attempt) {
    const uint64_t before = cycles();
    const int64_t ns = now_ns();
    const uint64_t width = cycles() - before;
    if (width < best_width) {
      best_width = width;
      best = {before + (width / 2), ns};
    }
  }
  return best;
}

void Converter::calibrate() {
  const Reading now = read();
  // A suspended or migrated machine may restart the counter. The rate found so far still holds.
  if (now.ticks <= latest_.ticks) {
    first_ = now;
  } else {
    ns_per_tick_ = static_cast<double>(now.ns - first_.ns) / static_cast<double>(now.ticks - first_.ticks);
  }
  latest_ = now;
}

int64_t Converter::to_ns(uint64_t ticks) const {
  if (!use_cycle_counter) {
    return static_cast<int64_t>(ticks);
  }
  constexpr double kMaxOffsetNs = 1e18;  // Keeps the conversion to int64_t in range, whatever `ticks` is.
  const double ahead_ns = static_cast<double>(static_cast<int64_t>(ticks - latest_.ticks)) * ns_per_tick_;
  return latest_.ns + static_cast<int64_t>(std::clamp(ahead_ns, -kMaxOffsetNs, kMaxOffsetNs));
}

}  // namespace ncclprof::plugin::clock
