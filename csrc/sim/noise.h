// The simulator's random delays.
//
// Each delay is a hash of the seed, the step and the thing that it delays. None depends on the order of the draws,
// so a fault leaves the rest of a run as it was.
//
// The sizes were measured on real NCCL. docs/reference/simulation.md compares them with the recordings.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "sim/program.h"

namespace ncclprof::sim {

class Noise {
 public:
  Noise(const Pace& pace, uint64_t step)
      : key_(mix(mix(pace.seed) + step)), scale_(pace.jitter), sizes_(pace.is_quiet ? kQuiet : kTraining) {}

  // Returns how long a host takes to notice that its GPU has finished. It is longer if the host was descheduled.
  [[nodiscard]] int64_t wake_ns(int32_t action) const {
    const double tail =
        uniform(kTail, action) < kDescheduledShare ? exponential(kTailSize, action) * kMeanDescheduledNs : 0;
    return scaled((uniform(kWake, action) * kMaxWakeNs) + tail);
  }

  [[nodiscard]] int64_t compute_ns(int32_t action, int64_t usual_ns) const {
    return varied(usual_ns, sizes_.compute_deviation * near_normal(kCompute, action));
  }

  // Returns how much longer than the least time a GPU takes to go from one kernel to the next.
  [[nodiscard]] int64_t extra_gap_ns(int32_t action) const {
    // A negative index keeps this draw apart from that of the action's compute.
    const double share = 1 + (kExtraGapDeviation * near_normal(kCompute, -1 - int64_t{action}));
    return scaled(sizes_.mean_extra_gap_ns * std::max(share, 0.0));
  }

  [[nodiscard]] int64_t transfer_ns(int32_t match, int64_t usual_ns) const {
    return varied(usual_ns, kTransferDeviation * near_normal(kTransfer, match));
  }

  // Returns how much earlier than the last rank this rank ends.
  [[nodiscard]] int64_t early_ns(int32_t task, int64_t transfer_ns) const {
    return before_end(uniform(kEarly, task), sizes_.max_early_ns, kMaxEarlyShare, transfer_ns);
  }

  // Returns how much earlier than its rank a channel ends.
  [[nodiscard]] int64_t stagger_ns(int32_t task, uint8_t channel, int64_t transfer_ns) const {
    return before_end(uniform(kStagger, (int64_t{task} * 256) + channel), kMaxStaggerNs, kMaxStaggerShare, transfer_ns);
  }

  // Returns the time from when the GPU reports a channel's start or end until the polling thread sees it.
  [[nodiscard]] int64_t poll_lag_ns(int64_t poll) const {
    return kMinPollLagNs + scaled(exponential(kLag, poll) * kMeanExtraPollLagNs);
  }
  // Returns whether the poller spent that lag between reading a channel's start and reading its end. NCCL can then
  // report an end with no start. The share is a guess: no recording shows how often this happens.
  [[nodiscard]] bool lags_between_reads(int64_t poll) const {
    return scale_ > 0 && bits(kLag, poll) % kPollsPerLagBetweenReads == 0;
  }

 private:
  // The sizes that depend on the kind of job.
  struct Sizes {
    double compute_deviation;  // As a share of the usual time.
    double mean_extra_gap_ns;
    double max_early_ns;
  };
  // These are from eight ranks that run training steps.
  static constexpr Sizes kTraining{0.01, 6000, 26'000};
  // These are from the recording examples/tapes/2.32.7-v7-healthy-4threads, in which four ranks only repeat one
  // collective.
  static constexpr Sizes kQuiet{0.003, 0, 16'000};

  // A host wakes after a uniform delay of up to kMaxWakeNs. A small share of wakes add an exponential delay to that.
  static constexpr double kMaxWakeNs = 70'000;
  static constexpr double kDescheduledShare = 0.01;
  static constexpr double kMeanDescheduledNs = 80'000;
  // These are standard deviations, as shares of the usual time.
  static constexpr double kExtraGapDeviation = 0.45;
  static constexpr double kTransferDeviation = 0.01;
  // An early end is limited both in nanoseconds and as a share of the transfer's time.
  static constexpr double kMaxEarlyShare = 0.3;
  static constexpr double kMaxStaggerNs = 2000;
  static constexpr double kMaxStaggerShare = 0.04;
  static constexpr int64_t kMinPollLagNs = 1000;
  static constexpr double kMeanExtraPollLagNs = 3000;
  static constexpr uint64_t kPollsPerLagBetweenReads = 8;

  // Each purpose draws from a separate series of numbers.
  enum Purpose : uint8_t { kWake, kTail, kTailSize, kCompute, kTransfer, kEarly, kStagger, kLag };

  // The finalizer of SplitMix64.
  static uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ (value >> 27U)) * 0x94D049BB133111EBULL;
    return value ^ (value >> 31U);
  }

  [[nodiscard]] uint64_t bits(Purpose purpose, int64_t index) const {
    return mix(key_ + (((static_cast<uint64_t>(index) << 3U) + purpose + 1) * 0x9E3779B97F4A7C15ULL));
  }

  [[nodiscard]] double uniform(Purpose purpose, int64_t index) const {
    return static_cast<double>(static_cast<int64_t>(bits(purpose, index) >> 11U)) * 0x1p-53;
  }

  [[nodiscard]] double exponential(Purpose purpose, int64_t index) const {
    return -std::log1p(-uniform(purpose, index));
  }

  // Draws a bounded number that is nearly normal, with mean 0 and variance 1, from the sum of four uniform numbers.
  [[nodiscard]] double near_normal(Purpose purpose, int64_t index) const {
    const uint64_t drawn = bits(purpose, index);
    const uint64_t sum = (drawn & 0xFFFFU) + ((drawn >> 16U) & 0xFFFFU) + ((drawn >> 32U) & 0xFFFFU) + (drawn >> 48U);
    return ((static_cast<double>(sum) / 0xFFFF) - 2) * std::sqrt(3.0);
  }

  [[nodiscard]] int64_t scaled(double time_ns) const { return static_cast<int64_t>(time_ns * scale_); }

  // Returns a time that is changed by a share of itself, but never to less than half.
  [[nodiscard]] int64_t varied(int64_t usual_ns, double share) const {
    return usual_ns + std::max(scaled(static_cast<double>(usual_ns) * share), -usual_ns / 2);
  }

  // Returns how much earlier something ends: `draw`, from 0 to 1, times the lower of the two limits.
  [[nodiscard]] int64_t before_end(double draw, double max_ns, double max_share, int64_t transfer_ns) const {
    const double limit_ns = max_share * static_cast<double>(transfer_ns);
    return static_cast<int64_t>(draw * std::min(scale_ * max_ns, std::min(scale_, 1.0) * limit_ns));
  }

  uint64_t key_;
  double scale_;
  Sizes sizes_;
};

}  // namespace ncclprof::sim
