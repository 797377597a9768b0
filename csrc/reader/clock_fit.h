// Fits a GPU's timer to its host's clock.
//
// An anchor is a record which says that the timer had reached some value by some host time. The thread that polls
// the GPU is always a little late, so the true offset between the two clocks lies just under the lowest anchors.
// The fit follows their lower convex hull. That makes it an upper bound: work that it places before a call really
// did precede that call. The corners of the hull are called knots, and the fit is a straight line between them.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "format/event_decoder.h"

namespace ncclprof::reader {

// No job lasts two years, so a time this far from the rest is garbage.
constexpr int64_t kFarthestTicks = int64_t{uint64_t{1} << 56U};

struct Point {
  double x;
  double y;
};

// The part of a fit between two knots, or beyond the first or the last. Many operations in a row fall on one piece.
struct ClockPiece {
  double from_ns;
  double until_ns;
  Point knot;  // The piece passes through this point.
  double slope;
  double slope_error;  // How wrong the slope may be. It is 0 between two knots.
  int64_t host_zero;

  [[nodiscard]] bool covers(int64_t gpu_ns) const {
    return from_ns <= static_cast<double>(gpu_ns) && static_cast<double>(gpu_ns) < until_ns;
  }
  // Returns what to add to a GPU time to get host time.
  [[nodiscard]] int64_t offset_at(int64_t gpu_ns) const {
    return format::plus(std::llrint(knot.y + (slope * (static_cast<double>(gpu_ns) - knot.x))), host_zero);
  }
  // Returns how much too early the fit may be. That is 0 except before its first anchor and after its last.
  [[nodiscard]] int64_t slack_ns(int64_t gpu_ns) const {
    return static_cast<int64_t>(std::abs(static_cast<double>(gpu_ns) - knot.x) * slope_error);
  }
};

// Converts a GPU's timer to host time, with an offset that is interpolated between knots.
// The default one changes nothing, which suits times that are on the host's clock already.
struct ClockFit {
  int64_t gpu_zero = 0;  // This and `host_zero` are the times of one anchor, from which the others are counted.
  int64_t host_zero = 0;
  double tick_ns = 1;
  std::optional<double> drift;       // The host's gain on the GPU, as a fraction.
  std::vector<Point> knots{{0, 0}};  // The offset at some GPU times, which count from gpu_zero.
  bool is_steady = true;             // False if no clock could behave so, as under a test's made-up times.

  // `ticks` must be within kFarthestTicks of 0.
  [[nodiscard]] int64_t elapsed_ns(int64_t ticks) const {
    return tick_ns == 1 ? ticks : std::llrint(static_cast<double>(ticks) * tick_ns);
  }
  // Returns the straight piece of the fit that covers a GPU time.
  [[nodiscard]] ClockPiece piece_at(int64_t gpu_ns) const;
};

// Returns nothing if there is no usable anchor.
std::optional<ClockFit> fit_clock(std::vector<format::Anchor> anchors);

}  // namespace ncclprof::reader
