#include "reader/tail.h"

#include <algorithm>
#include <string_view>

#include "format/fields.h"

namespace ncclprof::reader {
namespace {

using format::Key;

// A mark is an operation that a `counters` block names, such as the last one issued. This returns the time of its call,
// or `otherwise` if there is no such mark.
int64_t time_of_mark(std::string_view counters, Key mark, int64_t otherwise) {
  int64_t time_ns = otherwise;
  try {
    format::read_fields(
        counters, [](Key /*key*/, int64_t /*value*/) {},
        [&](Key key, std::string_view fields) {
          time_ns = key == mark ? format::find_number(fields, Key::kHostNs, otherwise) : time_ns;
        });
  } catch (const format::Malformed&) {
    return otherwise;
  }
  return time_ns;
}

}  // namespace

int64_t earliest_needed_ns(const format::DecodedStream& stream) {
  int64_t needed_ns = INT64_MAX;
  int64_t last_call_ns = INT64_MIN;
  bool has_calls = false;
  for (const auto& [number, context] : stream.contexts) {
    const format::Records& records = context.decoder.records;
    has_calls = has_calls || !records.ops.empty() || !records.calls.empty();
    last_call_ns = std::max(last_call_ns, time_of_mark(context.counters, Key::kLastIssued, INT64_MIN));
    // A communicator's kernels run in order, so once a later one has started, the earlier ones have finished.
    const bool has_moved_on = !records.ops.empty() && std::any_of(records.channels.rbegin(), records.channels.rend(),
                                                                  [&](const format::ChannelRecord& channel) {
                                                                    return channel.op >= records.ops.front().number;
                                                                  });
    if (!has_moved_on) {
      needed_ns = std::min(needed_ns, time_of_mark(context.counters, Key::kOldestUnfinished, INT64_MAX));
    }
  }
  return has_calls ? needed_ns : std::min(needed_ns, last_call_ns);
}

}  // namespace ncclprof::reader
