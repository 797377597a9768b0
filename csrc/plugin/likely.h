#pragma once

namespace ncclprof::plugin {

// Keeps the usual path of a callback in a straight line.
[[gnu::always_inline]] inline bool likely(bool condition) {
  return __builtin_expect(static_cast<long>(condition), 1) != 0;
}

}  // namespace ncclprof::plugin
