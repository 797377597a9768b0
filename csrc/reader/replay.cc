#include "reader/replay.h"

#include <algorithm>

#include "format/wire.h"

namespace ncclprof::reader {

Column replay(const ReplayKernels& kernels, const ReplayLinks& links, const int64_t* events) {
  const Grouping collectives{links.collective, links.size, 0};
  const size_t n_collectives = group_count(collectives).size();
  // These are the latest starts so far in each collective, as recorded and as replayed.
  Column recorded_ns(n_collectives, kLowest);
  Column replayed_ns(n_collectives, kLowest);
  Column saved_ns(2 * kernels.size, 0);
  for (size_t place = 0; place < saved_ns.size(); ++place) {
    const auto event = static_cast<size_t>(events[place]);
    int64_t& saved = saved_ns.at(event);
    const size_t kernel = event / 2;
    const auto first = static_cast<size_t>(kernels.first_link[kernel]);
    const size_t last = std::min(static_cast<size_t>(kernels.first_link[kernel + 1]), links.size);
    const int64_t start_ns = kernels.start_ns[kernel];
    if (event % 2 == 0) {
      const auto allowed_by = [&](const ReplayCause& cause) {
        const int64_t before = cause.event[kernel];
        return format::plus(before < 0 ? 0 : saved_ns.at(static_cast<size_t>(before)), cause.slack_ns[kernel]);
      };
      saved = std::min(allowed_by(kernels.compute), allowed_by(kernels.gap));
      saved_ns[event + 1] = saved;
      for (size_t link = first; link < last; ++link) {
        const size_t collective = collectives[link];
        recorded_ns[collective] = std::max(recorded_ns[collective], start_ns);
        replayed_ns[collective] = std::max(replayed_ns[collective], format::minus(start_ns, saved));
      }
      continue;
    }
    int64_t was_ready_ns = start_ns;
    int64_t is_ready_ns = format::minus(start_ns, saved_ns[event - 1]);
    for (size_t link = first; link < last; ++link) {
      if (links.waits[link]) {
        was_ready_ns = std::max(was_ready_ns, recorded_ns[collectives[link]]);
        is_ready_ns = std::max(is_ready_ns, replayed_ns[collectives[link]]);
      }
    }
    saved = format::minus(was_ready_ns, is_ready_ns);
  }
  return saved_ns;
}

}  // namespace ncclprof::reader
