#include "reader/clock_fit.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace ncclprof::reader {
namespace {

using format::Anchor;
using Points = std::vector<Point>;  // In all of these, x rises strictly.

// NVIDIA's timer counts nanoseconds from 1970. Only a timer that started later can be slower.
constexpr int64_t kUnixLikeTicks = 100'000'000'000'000'000;
// Two crystals differ by less than this, beyond what the fit has found.
constexpr double kDriftSlack = 100e-6;
// Drift wanders with temperature, so the hull is pinned to the best anchor in each period of this length.
constexpr double kPinPeriodNs = 10e9;
// Over a shorter span, polling lag hides any drift.
constexpr double kMinDriftSpanNs = 1e9;
// Over a shorter span, polling lag hides even the length of a tick.
constexpr double kMinRateSpanNs = 500'000;
// This range is not symmetric, because a poller that falls behind makes the GPU look slow.
constexpr double kMinBelievableSlope = -0.1;
constexpr double kMaxBelievableSlope = 1.0;
// A measured tick outside this range is taken for noise. One that is near a usual length is taken to be that.
constexpr double kMinTickNs = 1.5;
constexpr double kMaxTickNs = 100;
constexpr std::array<double, 2> kUsualTicksNs = {10, 40};
constexpr double kTickTolerance = 0.05;

double slope_between(const Point& left, const Point& right) { return (right.y - left.y) / (right.x - left.x); }

// Returns the corners of the lower convex hull. It must also pass through the pinned points.
Points lower_hull(const Points& points, const std::vector<bool>& is_pinned = {}) {
  Points hull;
  hull.reserve(points.size());
  size_t n_fixed = 1;
  for (size_t i = 0; i < points.size(); ++i) {
    while (hull.size() > n_fixed &&
           slope_between(hull[hull.size() - 2], hull.back()) > slope_between(hull.back(), points[i])) {
      hull.pop_back();
    }
    hull.push_back(points[i]);
    n_fixed = !is_pinned.empty() && is_pinned[i] ? hull.size() : n_fixed;
  }
  return hull;
}

// Returns the slope of the line that lies under all the points and is closest to them.
double middle_slope(const Points& points) {
  if (points.size() < 2) {
    return 0;
  }
  double total_x = 0;
  for (const Point& point : points) {
    total_x += point.x;
  }
  const double mean_x = total_x / static_cast<double>(points.size());
  const Points hull = lower_hull(points);
  const auto right = std::find_if(hull.begin() + 1, hull.end() - 1, [&](const Point& p) { return p.x >= mean_x; });
  return slope_between(*std::prev(right), *right);
}

// Returns the length of a tick of the GPU's timer: 1 ns for NVIDIA, and 10 ns for AMD.
double measure_tick_ns(const Points& host_by_ticks, int64_t gpu_zero) {
  const auto [first, last] = std::minmax_element(host_by_ticks.begin(), host_by_ticks.end(),
                                                 [](const Point& a, const Point& b) { return a.y < b.y; });
  if (gpu_zero > kUnixLikeTicks || last->y - first->y < kMinRateSpanNs) {
    return 1;
  }
  const double rate = middle_slope(host_by_ticks);
  for (const double usual : kUsualTicksNs) {
    if (std::abs((rate / usual) - 1) < kTickTolerance) {
      return usual;
    }
  }
  return kMinTickNs < rate && rate < kMaxTickNs ? rate : 1;
}

// Lowers each anchor to what its neighbours allow, at any believable drift.
void lower_late_anchors(Points& points, double slope) {
  const double rising = std::max(slope, 0.0) + kDriftSlack;
  const double falling = std::min(slope, 0.0) - kDriftSlack;
  std::vector<double> from_left;
  from_left.reserve(points.size());
  double lowest = INFINITY;
  for (const Point& point : points) {
    lowest = std::min(lowest, point.y - (rising * point.x));
    from_left.push_back(lowest + (rising * point.x));
  }
  lowest = INFINITY;
  for (size_t i = points.size(); i-- > 0;) {
    lowest = std::min(lowest, points[i].y - (falling * points[i].x));
    points[i].y = std::min(from_left[i], lowest + (falling * points[i].x));
  }
}

// Marks the least delayed anchor in each period.
std::vector<bool> best_of_each_period(const Points& points, double slope) {
  const auto period = [&](size_t i) { return std::floor(points[i].x / kPinPeriodNs); };
  const auto delay = [&](size_t i) { return points[i].y - (slope * points[i].x); };
  std::vector<bool> is_best(points.size());
  size_t best = 0;
  for (size_t i = 1; i < points.size(); ++i) {
    if (period(i) != period(best)) {
      is_best[best] = true;
      best = i;
    } else if (delay(i) < delay(best)) {
      best = i;
    }
  }
  is_best[best] = true;
  return is_best;
}

}  // namespace

ClockPiece ClockFit::piece_at(int64_t gpu_ns) const {
  const auto right = std::upper_bound(knots.begin(), knots.end(), static_cast<double>(gpu_ns),
                                      [](double at, const Point& knot) { return at < knot.x; });
  if (right == knots.begin()) {
    return {-HUGE_VAL, right->x, *right, drift.value_or(0), kDriftSlack, host_zero};
  }
  const Point& left = *std::prev(right);
  if (right == knots.end()) {
    return {left.x, INFINITY, left, drift.value_or(0), kDriftSlack, host_zero};
  }
  return {left.x, right->x, left, slope_between(left, *right), 0, host_zero};
}

std::optional<ClockFit> fit_clock(std::vector<Anchor> anchors) {
  const auto is_garbage = [](const Anchor& anchor) {
    return anchor.host_ns <= -format::kMaxSaneValue || anchor.host_ns >= format::kMaxSaneValue;
  };
  anchors.erase(std::remove_if(anchors.begin(), anchors.end(), is_garbage), anchors.end());
  if (anchors.empty()) {
    return std::nullopt;
  }
  std::sort(anchors.begin(), anchors.end(), [](const Anchor& a, const Anchor& b) {
    return std::tie(a.gpu_time, a.host_ns) < std::tie(b.gpu_time, b.host_ns);
  });
  ClockFit fit;
  fit.gpu_zero = anchors[anchors.size() / 2].gpu_time;
  fit.host_zero = anchors[anchors.size() / 2].host_ns;

  // Of anchors with the same GPU time, only the earliest matters.
  Points points;
  points.reserve(anchors.size());
  for (const Anchor& anchor : anchors) {
    const double ticks = anchor.gpu_time < fit.gpu_zero
                             ? -static_cast<double>(static_cast<uint64_t>(format::minus(fit.gpu_zero, anchor.gpu_time)))
                             : static_cast<double>(static_cast<uint64_t>(format::minus(anchor.gpu_time, fit.gpu_zero)));
    const auto since_ns = static_cast<double>(anchor.host_ns - fit.host_zero);
    const bool is_near = std::max(std::abs(ticks), std::abs(since_ns)) < static_cast<double>(kFarthestTicks);
    if (is_near && (points.empty() || points.back().x < ticks)) {
      points.push_back({ticks, since_ns});
    }
  }
  fit.tick_ns = measure_tick_ns(points, fit.gpu_zero);
  // From here on, x is GPU time in nanoseconds, and y is the offset from it to host time.
  for (Point& point : points) {
    point.x *= fit.tick_ns;
    point.y -= point.x;
  }
  const double slope = middle_slope(points);
  lower_late_anchors(points, slope);
  fit.knots = lower_hull(points, best_of_each_period(points, slope));
  fit.knots.shrink_to_fit();
  fit.is_steady = kMinBelievableSlope < slope && slope < kMaxBelievableSlope;
  if (fit.is_steady && points.back().x - points.front().x >= kMinDriftSpanNs) {
    fit.drift = slope;
  }
  return fit;
}

}  // namespace ncclprof::reader
