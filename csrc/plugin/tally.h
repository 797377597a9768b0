// Counts the records that were written, and those that were left out for each reason.
#pragma once

#include <array>
#include <cstdint>

#include "format/fields.h"
#include "plugin/context.h"

namespace ncclprof::plugin {

// What happened to a record. kSampled means that sampling left it out, and kUnmatched that its context or its parent
// was not found. The order matches the counters' keys in format/fields.h.
enum class Outcome : uint8_t { kWritten, kBufferFull, kWriteFailed, kSampled, kTooSmall, kUnmatched, kPaused };
constexpr size_t kOutcomes = 7;

class Tally {
 public:
  int64_t& at(Outcome outcome, Unit unit) {
    return counts_[(static_cast<size_t>(outcome) * kUnits) + static_cast<size_t>(unit)];
  }

  Tally& operator+=(const Tally& other) {
    for (size_t i = 0; i < counts_.size(); ++i) {
      counts_[i] += other.counts_[i];
    }
    return *this;
  }

  // Returns the number of records that were not written, for any reason.
  [[nodiscard]] int64_t left_out() const {
    int64_t sum = 0;
    for (size_t i = kUnits; i < counts_.size(); ++i) {
      sum += counts_[i];
    }
    return sum;
  }

  // Adds each count that is not zero under its key. The keys are consecutive, but those for kPaused are a separate run.
  void describe(format::Fields& fields) const {
    constexpr auto kFirst = static_cast<size_t>(format::Key::kWrittenOps);
    constexpr auto kFirstPaused = static_cast<size_t>(format::Key::kPausedOps);
    constexpr size_t kBeforePaused = static_cast<size_t>(Outcome::kPaused) * kUnits;
    static_assert(kFirst + kBeforePaused - 1 == static_cast<size_t>(format::Key::kUnmatchedOthers));
    for (size_t i = 0; i < counts_.size(); ++i) {
      const size_t key = i < kBeforePaused ? kFirst + i : kFirstPaused + i - kBeforePaused;
      fields.unless_zero(static_cast<format::Key>(key), counts_[i]);
    }
  }

 private:
  std::array<int64_t, kOutcomes * kUnits> counts_{};
};

}  // namespace ncclprof::plugin
