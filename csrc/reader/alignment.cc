#include "reader/alignment.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "format/wire.h"

namespace ncclprof::reader {
namespace {

// The line is extrapolated for up to this long (about 115 days) from its zero, and is level beyond that.
constexpr double kFarthestNs = 1e16;

// Interpolates between two or more values, which stand at 0, 1, 2 and so on. Beyond them it is level.
double interpolate(const double* values, size_t n_values, double at) {
  at = std::fmin(std::fmax(at, 0), static_cast<double>(n_values - 1));
  const size_t left = std::min(static_cast<size_t>(at), n_values - 2);
  return values[left] + ((values[left + 1] - values[left]) * (at - static_cast<double>(left)));
}

}  // namespace

Column offsets_ns(const Alignment& alignment, const int64_t* worker, const int64_t* time_ns, size_t n_rows) {
  const auto [n_workers, zero_ns, offset_ns, slope, wander_ns, n_stretches, stretch_ns] = alignment;
  Column result(n_rows);
  for (size_t row = 0; row < n_rows; ++row) {
    const auto own = static_cast<size_t>(worker[row]);
    if (own >= n_workers) {
      throw std::invalid_argument("a worker's number is out of range");
    }
    const auto since_ns = static_cast<double>(format::minus(time_ns[row], zero_ns[own]));
    const double x = std::clamp(since_ns, -kFarthestNs, kFarthestNs);
    double offset = offset_ns[own] + (slope[own] * x);
    if (n_stretches > 1) {
      offset += interpolate(wander_ns + (own * n_stretches), n_stretches, (x / stretch_ns) - 0.5);
    }
    result[row] = std::llrint(offset);
  }
  return result;
}

}  // namespace ncclprof::reader
