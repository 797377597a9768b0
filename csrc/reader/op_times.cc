#include "reader/op_times.h"

#include <algorithm>
#include <stdexcept>

#include "format/wire.h"

namespace ncclprof::reader {
namespace {

using format::kUnknown;
using format::minus;
using format::plus;

// Returns an operation's size as nccl-tests counts it.
int64_t size_of(int64_t count, const ShapeSizes& shapes, size_t shape, int64_t n_ranks) {
  if (shape >= shapes.n_shapes) {
    throw std::invalid_argument("a shape's number is out of range");
  }
  const int64_t unit_bytes = shapes.element_bytes[shape] * (shapes.is_per_rank[shape] ? n_ranks : 1);
  int64_t bytes = 0;
  const bool is_known = unit_bytes > 0 && count >= 0 && !__builtin_mul_overflow(count, unit_bytes, &bytes);
  return is_known && bytes < format::kMaxSaneValue ? bytes : kUnknown;
}

}  // namespace

void time_operations(UntimedOps ops, ShapeSizes shapes, MemberTiming member, size_t first, size_t end, OpTimes& out) {
  for (size_t row = first; row < end; ++row) {
    const int32_t n_timed = ops.n_timed[row];
    const bool began = ops.first_start[row] != INT64_MAX;
    const bool is_timed = ops.is_done[row] && n_timed > 0;
    const int64_t offset_ns = plus(ops.offset_ns[row], member.to_timeline_ns);
    const int64_t spread_ns = n_timed > 1 ? minus(ops.last_end[row], ops.first_end[row]) : 0;
    out.bytes[row] = size_of(ops.count[row], shapes, static_cast<size_t>(ops.shape[row]), member.n_ranks);
    out.start_ns[row] = began && member.is_placed ? plus(ops.first_start[row], offset_ns) : kUnknown;
    out.duration_ns[row] = is_timed ? minus(ops.last_end[row], ops.first_start[row]) : kUnknown;
    out.channel_offset_ns[row] = member.is_placed ? offset_ns : kUnknown;
    // The open channels of an operation that is still running are not left out.
    out.n_channels_left_out[row] = is_timed || !began ? ops.n_channels[row] - n_timed : 0;
    out.end_spread_ns[row] = static_cast<int32_t>(std::min<int64_t>(spread_ns, INT32_MAX));
  }
}

}  // namespace ncclprof::reader
